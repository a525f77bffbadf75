"""Users and tools that a model plays."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from evalmill._util.code_fingerprint import source_fingerprint
from evalmill._util.hooks import Hook, name_of, resolve
from evalmill._util.jsonio import encode, well_formed
from evalmill.config.models import ModelLike
from evalmill.context import Context
from evalmill.errors import Fault, UsageError
from evalmill.models import qualify
from evalmill.records import Message, Task, text_of
from evalmill.tools.tool import Tool

_TRIES = 3

_USER_PROMPT = """You play a person who is talking to an assistant. Write only that person's next message.
Stay in character, say no more than such a person would, and invent no facts beyond those given here.

Who you are: {persona}
What you want: {goal}

Once you have what you want, or it is clear that you will not get it, reply with only {stop_word}"""

_TOOL_PROMPT = """You play a software tool. Given the arguments of one call, write only what the tool returns.
Keep it realistic, and consistent with the earlier calls.

Name: {name}
Description: {description}
Parameters: {parameters}
{instructions}"""

_LEAVES = "evalmill.user_leaves"


class SimulatedUser(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A model that answers the agent. A case's own `persona` and `goal` take the place of these."""

    model: str | dict[str, Any]
    persona: str = "An ordinary user."
    goal: str = "What you asked for in your first message."
    stop_words: tuple[str, ...] = ("<END>",)
    max_messages: int = 10
    """The case's input counts as the first."""
    params: dict[str, Any] = {}

    def __post_init__(self) -> None:
        words = [self.stop_words] if isinstance(self.stop_words, str) else self.stop_words
        if not (words and all(map(str.strip, words))) or self.max_messages < 1:
            raise UsageError("A simulated user needs a stop word, and max_messages of at least 1.")
        msgspec.structs.force_setattr(self, "stop_words", tuple(words))
        msgspec.structs.force_setattr(self, "model", _full_name(self.model))

    async def __call__(self, messages: list[Message], ctx: Context) -> str | None:
        """The next message, or None. Words that come with a stop word are passed on, and are the last."""
        if ctx.scratch.get(_LEAVES) or sum(said["role"] == "user" for said in messages) >= self.max_messages:
            return None
        sides = {"user": "assistant", "assistant": "user"}
        mirrored = [
            {"role": sides[said["role"]], "content": text_of(said) or "(no reply)"}
            for said in messages
            if said["role"] in sides
        ]
        opening = [{"role": "user", "content": "Hello. How can I help?"}]
        text = await _ask(
            ctx.as_role("user"), self.model, self._prompt(ctx.task), opening + mirrored, self.params
        )
        rest, ctx.scratch[_LEAVES] = re.subn("|".join(map(_as_word, self.stop_words)), "", text, flags=re.I)
        if not ctx.scratch[_LEAVES]:
            return text
        return rest.strip() if any(map(str.isalnum, rest)) else None

    def _prompt(self, task: Task) -> str:
        given = {"persona": self.persona, "goal": self.goal} | task.context | task.metadata
        return _USER_PROMPT.format(persona=given["persona"], goal=given["goal"], stop_word=self.stop_words[0])


def _full_name(model: str | dict[str, Any]) -> str | dict[str, Any]:
    """A name with its provider. Any other may be that of a model which the run defines."""
    with suppress(UsageError):
        return qualify(model) if isinstance(model, str) else model
    return model


def _as_word(stop_word: str) -> str:
    """A pattern for the stop word, by which `done` is not found in `abandoned`."""
    before, after = (r"\b" if letter.isalnum() else "" for letter in (stop_word[0], stop_word[-1]))
    return f"{before}{re.escape(stop_word)}{after}"


class SimulatedTool(Tool):
    """A tool whose results a model makes up. It sees its own earlier calls in the task."""

    def __init__(
        self,
        model: str | dict[str, Any],
        name: str,
        description: str,
        parameters: dict[str, Any] | None = None,
        *,
        instructions: str = "",
        params: dict[str, Any] | None = None,
    ) -> None:
        schema = parameters or {"type": "object", "properties": {}}
        super().__init__(self._simulate, name=name, description=description, parameters=schema, stateful=True)
        self.model = self._player = _full_name(model)
        self.params = params or {}
        self._prompt = _TOOL_PROMPT.format(
            name=name, description=description, parameters=encode(schema).decode(), instructions=instructions
        ).strip()

    def identity(self) -> Any:
        return [self.model, self._prompt, self.params]

    async def _simulate(self, ctx: Context, **arguments: Any) -> str:
        calls = ctx.scratch.setdefault(f"evalmill.tool.{self.name}", [])
        call = {"role": "user", "content": encode(arguments).decode()}
        text = await _ask(ctx.as_role("tool"), self._player, self._prompt, [*calls, call], self.params)
        calls += [call, {"role": "assistant", "content": text}]
        return text


async def _ask(
    ctx: Context, model: ModelLike, system: str, messages: list[Message], params: dict[str, Any]
) -> str:
    tries = 0
    while tries < _TRIES:
        reply = await ctx.chat(model, messages, system=system, **params)
        if reply.text.strip() and reply.finish_reason not in ("length", "content_filter"):
            return reply.text.strip()
        tries += not reply.from_cache  # Or a resume would fail on the same replies.
    raise Fault(ctx.role, f"The simulated {ctx.role} gave {_TRIES} empty, cut-off or refused replies.")


class ChosenUser:
    """The `user` setting: a SimulatedUser or its options, a list of messages, or a function."""

    def __init__(self, given: Any) -> None:
        user = resolve(given, "user") if isinstance(given, str) else given
        self.model: ModelLike | None = None
        if isinstance(user, dict):
            try:
                user = msgspec.convert(user, SimulatedUser)
            except msgspec.ValidationError as error:
                known = ", ".join(SimulatedUser.__struct_fields__)
                raise UsageError(f"The simulated user cannot be used: {error}. It takes: {known}.") from error
        if isinstance(user, SimulatedUser):
            self.model, self.config = user.model, msgspec.structs.asdict(user)
        elif isinstance(user, list | tuple):
            self.config, user = {"script": [str(line) for line in user]}, _scripted(user)
        else:
            self.config = {"code": name_of(user).rpartition(":")[2], "source": source_fingerprint(user)}
        self._hook = Hook(user, ("messages", "task", "ctx", "environment"), "user")

    async def __call__(self, messages: list[Message], ctx: Context) -> str | None:
        said = await self._hook(messages=messages, task=ctx.task, ctx=ctx, environment=ctx.environment)
        if said is not None and not (isinstance(said, str) and said.strip()):
            raise Fault("user", f"The simulated user returned {said!r:.80}. Return text, or None to end.")
        return said and well_formed(said)


def _scripted(lines: Sequence[Any]) -> Any:
    async def reply(ctx: Context) -> str | None:
        number = ctx.turn - max(1, len(ctx.task.turns))
        return str(lines[number]) if number < len(lines) else None

    return reply
