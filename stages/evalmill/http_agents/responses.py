"""The `openai-responses` adapter, which also runs configs written for the Assistants API."""

from functools import partial
from typing import Any

from evalmill.errors import AgentFault, Fault, UsageError
from evalmill.execute.replies.data import Data, as_text, first, objects
from evalmill.execute.replies.responses import read_response
from evalmill.execute.replies.toolcalls import in_chat_form
from evalmill.execute.replies.turn import TurnReply
from evalmill.http_agents.adapter import HttpAdapter
from evalmill.http_agents.failures import BadReply
from evalmill.http_agents.http_turn import TurnClient
from evalmill.http_agents.options import AdapterOptions
from evalmill.http_agents.turn import TurnRequest
from evalmill.models.responses_request import function_tool, input_items

_RESULTS = {"code_interpreter": "code_interpreter_call.outputs", "file_search": "file_search_call.results"}
_OURS = ("model", "input", "stream", "background", "previous_response_id", "conversation")

ASSISTANTS_ARE_GONE = """OpenAI has shut the Assistants API down, and its assistants can no longer be read. \
evalmill runs this config on the Responses API, once it says what the assistant was. Add {missing} to it \
(in an eval.yaml, under adapter_options):

model: MODEL_NAME
instructions: The assistant's instructions
tools: [code_interpreter]  # Or file_search, with vector_store_ids: [vs_...], or function definitions"""


class Responses(HttpAdapter):
    """Talks to OpenAI's Responses API, and runs the functions that the model calls."""

    def __init__(self, url: str, options: AdapterOptions) -> None:
        super().__init__(url, options)
        self.model = options.named_model.name.removeprefix("openai/")
        if not self.model:
            raise UsageError("The openai-responses adapter needs a model. Give --model openai/NAME.")
        for name in options.params.keys() & _OURS:
            raise UsageError(f"The parameter {name!r} cannot be set, since evalmill sets it. Remove it.")
        self._target = self.at(f"{self.path.removesuffix('/responses')}/responses")
        self._tools = [_tool(given, options) for given in options.tools]
        stated = {
            "instructions": options.instructions or options.system_prompt,
            "max_output_tokens": options.max_tokens,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "include": [_RESULTS[tool["type"]] for tool in self._tools if tool["type"] in _RESULTS] or None,
        }
        self._common = {name: value for name, value in stated.items() if value is not None} | options.params
        self._keeps_threads = options.params.get("store") is not False
        self.has_side_effects = any(tool["type"] == "mcp" for tool in self._tools)

    def admit(self, turn: TurnRequest) -> None:
        self._tools_for(turn, [])
        named, ours = turn.context.get("assistant_id"), self.options.assistant_id
        if named and ours and named != ours:
            raise UsageError(
                f"It names the assistant {named}, but the config describes {ours}. Give the case its own "
                "`assistant_id`, `model`, `instructions` and `tools` under `adapter_config`."
            )

    async def take(self, turn: TurnRequest, client: TurnClient) -> TurnReply:
        """Take one turn. Each response is remembered, so that a resume goes on from the last."""
        ctx, session = client.meter.ctx, turn.session or {"input": input_items(turn.history)}
        body = {"model": self.model, **self._common}
        if tools := self._tools_for(turn, ctx.tools.schemas if ctx.tools else []):
            body["tools"] = tools
        news, limit = input_items(turn.messages[-1:]), ctx.settings.max_turns
        containers = ctx.scratch.setdefault("containers", set())
        for number in range(1, limit + 1):
            sent = body | session | {"input": [*session.get("input", ()), *news]}
            reply, _ = await client.meter.once(("response", number), partial(self._respond, sent, client))
            answer, functions = read_response(reply, self.model, containers)
            session = self._session_after(sent, reply)
            if not functions or answer.finish_reason:
                answer.session = session
                return answer
            answer.steps.append(
                {"role": "assistant", "content": answer.output, "tool_calls": [*map(in_chat_form, functions)]}
            )
            client.meter.note(answer)
            if number < limit:
                calls = await ctx.tools.call_all(functions)
                results = [{"role": "tool", "tool_call_id": call.id, "content": call.text} for call in calls]
                ctx.record(*results)
                news = input_items(results)
                body.pop("tool_choice", None)  # A forced call would be forced for ever.
        raise AgentFault(
            "turn_limit", f"The model was still calling tools after {limit} turns (--max-turns)."
        )

    async def _respond(self, body: Data, client: TurnClient) -> Any:
        reply = await client.post(self._target, body)
        error = first(reply, "error")
        if error or first(reply, "status") not in (None, "completed", "incomplete"):
            raise Fault("provider_error", f"The response did not complete: {as_text(error or reply)}")
        if not isinstance(first(reply, "output"), list):
            raise BadReply("The reply is not a response: it has no `output`.", reply)
        return reply

    def _session_after(self, sent: Data, reply: Data) -> Data:
        if self._keeps_threads and reply.get("id") and reply.get("store") is not False:
            return {"previous_response_id": reply["id"]}
        return {"input": [*sent["input"], *reply["output"]]}

    def _tools_for(self, turn: TurnRequest, runnable: list[Data]) -> list[Data]:
        """Return the request's tools. A case may declare functions, but no tool that OpenAI would run."""
        declared = [given | {"type": "function"} for given in objects(turn.context.get("tools"))]
        tools = [*self._tools, *(_tool(given, self.options) for given in [*declared, *runnable])]
        return [*{tool.get("name") or place: tool for place, tool in enumerate(tools)}.values()]


def assistant(url: str, options: AdapterOptions) -> Responses:
    has = {
        "`model`": options.named_model.name,
        "`instructions`": (options.instructions, options.system_prompt) != (None, None),
    }
    if missing := [name for name, is_given in has.items() if not is_given]:
        raise UsageError(ASSISTANTS_ARE_GONE.format(missing=f"{', '.join(missing)} and any `tools`"))
    return Responses(url, options)


def _tool(given: str | Data, options: AdapterOptions) -> Data:
    """Convert a tool of Assistants, of chat completions or of an EvalView case to the Responses API's form."""
    tool: Data = {"type": given} if isinstance(given, str) else {"type": "function"} | given
    resources = options.tool_resources
    if tool["type"] == "code_interpreter":
        files = resources.get("code_interpreter", {}).get("file_ids")
        return {"container": {"type": "auto"} | ({"file_ids": files} if files else {})} | tool
    if tool["type"] in ("file_search", "retrieval"):
        stores = options.vector_store_ids or resources.get("file_search", {}).get("vector_store_ids")
        nested = tool.pop("file_search", None) or {}
        tool = {"vector_store_ids": stores} | nested | tool | {"type": "file_search"}
        if not tool["vector_store_ids"]:
            raise UsageError("The file_search tool needs `vector_store_ids: [vs_...]` beside `tools`.")
    if tool["type"] != "function":
        return tool
    if not isinstance((function := function_tool(tool))["name"], str):
        raise UsageError(f"A function under `tools` has no name: {as_text(given)[:200]}")
    return function
