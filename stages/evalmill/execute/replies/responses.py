"""A response of OpenAI's Responses API."""

from collections.abc import Iterator

from evalmill.cost import catalog
from evalmill.execute.replies.data import Data, as_text, first, objects
from evalmill.execute.replies.messages import content_of
from evalmill.execute.replies.toolcalls import as_id, parsed
from evalmill.execute.replies.turn import TurnReply, finish_reason_of
from evalmill.execute.replies.usage import read_call
from evalmill.models.responses_reply import answering_messages
from evalmill.records import Call, ToolCall, Usage

_FILE_SEARCH_USD = 0.0025  # For each search. litellm has it as a constant, and not in its table.


def read_response(reply: Data, model: str, containers: set[str]) -> tuple[TurnReply, list[ToolCall]]:
    """Return what a response holds, and the functions that it asks us to call."""
    call = read_call(reply.get("usage"), None, reply.get("model") or model)
    fees = _hosted_fees(objects(reply["output"]), model, containers)
    answer = TurnReply(calls=[*fees, call], shows_tool_calls=True)
    functions: list[ToolCall] = []
    texts: list[str] = []
    answering = set(map(id, answering_messages(items := objects(reply["output"]))))
    for item in items:
        kind = str(item.get("type"))
        if kind == "function_call":
            arguments, call_id = parsed(item.get("arguments")), as_id(item.get("call_id"))
            functions.append(ToolCall(str(item.get("name")), arguments, id=call_id))
        elif kind.endswith("_call"):
            answer.tool_calls.append(_hosted_call(kind, item))
        elif kind == "message":
            refusals = [str(part["refusal"]) for part in objects(item.get("content")) if part.get("refusal")]
            answer.finish_reason = "content_filter" if refusals else answer.finish_reason
            text = content_of(item) + "".join(refusals)
            if id(item) in answering:
                texts.append(text)
            else:
                answer.steps.append({"role": "assistant", "content": text})
    answer.output = "\n\n".join(texts)
    if reply.get("status") == "incomplete":
        answer.finish_reason = finish_reason_of(reply.get("incomplete_details")) or "length"
    return answer, functions


def _hosted_fees(items: list[Data], model: str, containers: set[str]) -> Iterator[Call]:
    """Yield OpenAI's fees for the tools in a response. `containers` are those paid for already."""
    for item in items:
        match item.get("type"):
            case "code_interpreter_call" if (container := str(item.get("container_id"))) not in containers:
                containers.add(container)
                fee = catalog.lookup("openai/container").get("code_interpreter_cost_per_session")
            case "web_search_call":
                fees = catalog.describe("openai", model).get("search_context_cost_per_query") or {}
                fee = fees.get("search_context_size_medium")
            case "file_search_call":
                fee = _FILE_SEARCH_USD
            case "image_generation_call":
                fee = None
            case _:
                continue
        yield Call(model=item["type"].removesuffix("_call"), usage=Usage(0, 0, 0, 0, 0, fee))


def _hosted_call(kind: str, item: Data) -> ToolCall:
    arguments = {"input": item.get("code"), "queries": item.get("queries"), "action": item.get("action")}
    error = item.get("error") or ("The tool failed." if item.get("status") == "failed" else None)
    return ToolCall(
        as_text(item.get("name") or kind.removesuffix("_call")),
        parsed(item.get("arguments"))
        or {name: value for name, value in arguments.items() if value is not None},
        first(item, "outputs", "results", "output"),
        as_text(error) if error else None,
        as_id(item.get("id")),
    )
