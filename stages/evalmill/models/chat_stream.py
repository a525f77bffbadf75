"""Joins the chunks of a streamed chat completion."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from evalmill._util.jsonio import dumps
from evalmill.models.assembler import Assembler
from evalmill.models.replies import read_usage, states_error
from evalmill.records import text_of

Json = dict[str, Any]

_TEXTS = frozenset(("content", "reasoning", "reasoning_content", "refusal"))
_BLOCKS = ("reasoning_details", "thinking_blocks")
_BLOCK_TEXTS = ("text", "summary", "thinking")


class ChatAssembler(Assembler):
    """Makes a chat completion of its chunks."""

    def __init__(self, secrets: Iterable[str]) -> None:
        super().__init__(secrets)
        self._completion: Json = {}
        self._choice: Json = {}
        self._message: Json = {"role": "assistant", "content": None}
        self._pieces: defaultdict[str, list[Any]] = defaultdict(list)
        self._logprobs: list[Any] = []
        self._counted = -1
        """How many pieces had come when the usage did. Some servers send a running count."""

    def add(self, event: Any) -> None:
        choices = event.get("choices")
        choice = choices[0] if choices else {}
        for name, piece in (choice.get("delta") or choice.get("message") or {}).items():
            if piece and name != "role":
                self._pieces[name].append(piece)
                if not self.is_writing and (name in _TEXTS or name in _BLOCKS or name == "tool_calls"):
                    self.wrote()
        if logprobs := choice.get("logprobs"):
            self._logprobs += logprobs.get("content") or ()
        if "error" in choice and states_error(choice):
            raise self.failed(choice["error"])
        if (
            self._choice
            or choice.get("finish_reason")
            or event.get("usage")
            or not self._completion.get("model")
        ):
            self._add_totals(event, choice)

    def _add_totals(self, event: Json, choice: Json) -> None:
        self._completion |= {name: value for name, value in event.items() if value}
        if choice.get("finish_reason"):
            self._choice = (
                self._choice | choice if choice["finish_reason"] != "stop" else choice | self._choice
            )
        # Moonshot puts it in the choice, and Groq under a key of its own.
        if usage := event.get("usage") or choice.get("usage") or (event.get("x_groq") or {}).get("usage"):
            self._completion["usage"], self._counted = usage, sum(map(len, self._pieces.values()))

    def whole(self) -> Any:
        is_counted = self._counted == sum(map(len, self._pieces.values()))
        if not (self._choice and (self.is_over or is_counted)):
            return None
        message = self._message | {name: _joined(name, pieces) for name, pieces in self._pieces.items()}
        choice = self._choice | {"message": message, "logprobs": {"content": self._logprobs}}
        choice.pop("delta", None)
        if not is_counted:
            self._completion.pop("usage", None)
        completion = self._completion | {"choices": [choice]}
        self.has_usage = read_usage(completion).input_tokens is not None
        return completion


def _joined(name: str, pieces: list[Any]) -> Any:
    if name in _TEXTS:
        return "".join([each if type(each) is str else text_of({"content": each}) for each in pieces])
    if name == "tool_calls":
        return _tool_calls(part for piece in pieces for part in piece)
    return _blocks(part for piece in pieces for part in piece) if name in _BLOCKS else pieces[-1]


def _tool_calls(parts: Iterable[Json]) -> list[Json]:
    calls: list[tuple[Json, list[str], list[str]]] = []
    at: dict[Any, tuple[Json, list[str], list[str]]] = {}
    for part in parts:
        index, function = part.get("index"), part.get("function") or {}
        name, given = function.get("name"), function.get("arguments")
        if known := at.get(index):  # Some servers give all calls one index, or none.
            is_another = part.get("id") not in (None, "", known[0].get("id"))
            known = (
                None
                if name and known[1] and (is_another or (index is None and not part.get("id")))
                else known
            )
        if not known:
            calls.append(known := ({"type": "function"}, [], []))
            at[index] = known
        call, names, arguments = known
        call |= {key: value for key, value in part.items() if value and key != "index" and key not in call}
        if name and [name] != names:  # Some repeat it in each chunk.
            names.append(name)
        if given is not None:
            arguments.append(given if isinstance(given, str) else dumps(given).decode())
    return [
        call | {"function": {"name": "".join(names), "arguments": "".join(arguments)}}
        for call, names, arguments in calls
    ]


def _blocks(parts: Iterable[Json]) -> list[Json]:
    """Blocks of reasoning as they must be sent back. A block's text comes in pieces, and a signature ends it."""
    blocks: list[tuple[Json, defaultdict[str, list[str]]]] = []
    for part in parts:
        last = blocks[-1][0] if blocks else {"data": True}
        is_closed = last.get("signature") or last.get("data")
        if is_closed or any(part.get(key) != last.get(key) for key in ("type", "index")):
            blocks.append(({}, defaultdict(list)))
        block, texts = blocks[-1]
        for key, value in part.items():
            if key not in _BLOCK_TEXTS:
                block[key] = value or block.get(key, value)
            # litellm's proxy repeats the whole text with the signature.
            elif not (part.get("signature") and value and value == "".join(texts[key])):
                texts[key].append(value or "")
    return [block | {key: "".join(text) for key, text in texts.items()} for block, texts in blocks]
