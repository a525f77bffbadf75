"""Taking an agent through a conversation: the case's scripted turns, and then a simulated user's."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from evalmill.context import Context
from evalmill.errors import Fault
from evalmill.execute.agent import Agent
from evalmill.records import Message, Task, Trace, text_of

User = Callable[[list[Message], Context], Awaitable[str | None]]
"""Given the dialogue so far, the user's next message, or None to end it."""

MAX_TURNS = 1000
"""Stops a user of one's own that never ends a conversation."""


async def converse(agent: Agent, ctx: Context, user: User | None) -> Trace:
    activity, case = ctx.activity, ctx.task
    task: Task | None = _scripted(case, 0, ()) if case.turns else case
    told = Trace()
    while task:
        told = await _take_turn(agent, task, ctx)
        activity.turn_outputs.append(told.output or "")
        dialogue = (*task.messages, {"role": "assistant", "content": told.output or ""})
        if told.failure or told.finish_reason in ("length", "content_filter"):
            break
        if ctx.turn < len(case.turns):
            task = _scripted(case, ctx.turn, dialogue)
        else:
            said = await _hear(user, [*dialogue], ctx) if user else None
            task = None if said is None else replace(case, input=said, history=dialogue)
    return replace(
        told, messages=activity.messages, tool_calls=[], calls=[], turn_outputs=activity.turn_outputs
    )


def _scripted(case: Task, number: int, history: tuple[Message, ...]) -> Task:
    turn = case.turns[number]
    said = turn.input if number else case.input
    return replace(case, input=said, context=case.context | turn.context, history=history)


async def _take_turn(agent: Agent, task: Task, ctx: Context) -> Trace:
    """The trace gets the user's message and the answer once, whether or not the agent's own calls show them."""
    activity, start = ctx.activity, len(ctx.activity.messages)
    asked = task.messages[len(task.history) :]
    try:
        async with ctx:
            told = await agent.answer(task, ctx)
        told = Trace(told) if isinstance(told, str) else told
        if told.messages:
            activity.note_conversation(None, told.messages)
        ctx.record(*told.tool_calls)
        activity.calls += told.calls
    finally:
        if not any(_is_same(message, asked[-1]) for message in activity.messages[start:]):
            activity.messages[start:start] = asked
    answer, last = {"role": "assistant", "content": told.output or ""}, activity.messages[-1]
    if text_of(last) == answer["content"] and last.get("role") == "assistant":
        told = replace(told, finish_reason=told.finish_reason or activity.finish_reason)
    if not _is_same(last, answer):
        activity.messages.append(answer)
    return told


def _is_same(traced: Message, said: Message) -> bool:
    return "agent" not in traced and (traced.get("role"), text_of(traced)) == (said["role"], text_of(said))


async def _hear(user: User, dialogue: list[Message], ctx: Context) -> str | None:
    if ctx.turn >= MAX_TURNS:
        raise Fault("user", f"The simulated user had not ended the conversation after {MAX_TURNS} turns.")
    with ctx.off_the_clock():
        try:
            return await user(dialogue, ctx.as_role("user"))
        except (Exception, SystemExit) as error:
            raise ctx.blame(error, "user", "The simulated user") from error
    raise Fault("user", f"The simulated user had not replied after {ctx.session.settings.timeout:g} s.")
