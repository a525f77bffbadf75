"""The frozen records that flow forward through the stages: Task -> Trace -> Score -> Result.

Tasks, replies and traces are stored in run folders: add fields with defaults, and never rename one.
"""

from typing import Any, Literal

from msgspec import Struct, json

Message = dict[str, Any]
"""A message in OpenAI's chat form. In a trace, an `agent` key names which of several agents it belongs to."""

Role = Literal["agent", "judge", "user", "tool"]
"""On whose behalf a model is called: `user` and `tool` are the simulators."""

Status = Literal["passed", "failed", "error"]


class Record(Struct, frozen=True, omit_defaults=True):
    pass


class Expectation(Record, frozen=True):
    """A condition that one case states: the name of a check, and the arguments to build it with."""

    check: str
    args: dict[str, Any] = {}
    turn: int | None = None
    """The scripted turn it is about, from 0; None for the whole conversation."""


class Turn(Record, frozen=True):
    """One scripted user turn."""

    input: str
    context: dict[str, Any] = {}


class Task(Record, frozen=True):
    """One case."""

    input: str | list[Message]
    expected: str | list[str] | None = None
    """The right answer as text, or several that are each accepted."""
    id: str = ""
    category: str | None = None
    metadata: dict[str, Any] = {}
    output: str | None = None
    """A recorded answer, for the `recorded` agent."""
    repeat: int | None = None
    """Which recorded try this is, where several share an id."""
    tags: tuple[str, ...] = ()
    context: dict[str, Any] = {}
    """Data handed to the agent or its environment along with the input."""
    turns: tuple[Turn, ...] = ()
    """A scripted conversation, first turn included; `input` is then the first turn's."""
    route: dict[str, Any] = {}
    """The case's own `adapter`, `endpoint` and adapter options, where it names them."""
    expectations: tuple[Expectation, ...] = ()
    scoring: dict[str, Any] = {}
    """The case's own rule for combining its expectations' scores."""
    history: tuple[Message, ...] = ()
    """Where an agent is handed a conversation turn by turn: what was said before this turn's `input`."""

    @property
    def messages(self) -> list[Message]:
        if isinstance(self.input, str):
            return [*self.history, {"role": "user", "content": self.input}]
        return [*self.history, *self.input]


class Usage(Record, frozen=True):
    """Tokens and money. None is unknown, never zero."""

    input_tokens: int | None = None
    """Includes the cached and the cache-write tokens."""
    output_tokens: int | None = None
    """Includes the reasoning tokens."""
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    cache_write_tokens: int | None = None
    cost_usd: float | None = None


class Reply(Record, frozen=True):
    """What one model call returned."""

    message: Message
    finish_reason: str | None = None
    """`stop`, `tool_calls`, `length` (cut off), or `content_filter` (refused or filtered)."""
    usage: Usage = Usage()
    latency_s: float = 0.0
    """Of the attempt that succeeded: neither waiting for quota nor failed attempts count."""
    attempts: int = 1

    @property
    def text(self) -> str:
        return text_of(self.message)


class Call(Record, frozen=True):
    """A paid call as the trace shows it. An agent that reports only its totals has one."""

    role: Role = "agent"
    model: str | None = None
    usage: Usage = Usage()
    latency_s: float | None = None
    attempts: int = 1
    finish_reason: str | None = None
    agent: str | None = None
    text: str | None = None
    """The reply, where the trace's messages do not hold it."""
    reported: bool = True
    """The agent made it and says so, rather than making it through evalmill."""


class ToolCall(Record, frozen=True):
    name: str
    arguments: Any = None
    result: Any = None
    error: str | None = None
    id: str | None = None
    latency_s: float | None = None
    agent: str | None = None
    turn: int = 0

    @property
    def text(self) -> str:
        """The outcome, as a model is told it."""
        if self.error is not None:
            return f"Error: {self.error}"
        return self.result if isinstance(self.result, str) else json.encode(self.result).decode()


class Failure(Record, frozen=True):
    stage: str
    kind: str
    message: str
    by_agent: bool = False
    """The agent's own doing, so a verdict (`failed`) rather than an `error`."""
    attempts: int = 0


class Trace(Record, frozen=True):
    """What an agent did for one task."""

    output: str | None = None
    messages: list[Message] = []
    tool_calls: list[ToolCall] = []
    calls: list[Call] = []
    finish_reason: str | None = None
    turn_outputs: list[str] = []
    """The answer to each turn, where there were several."""
    state: Any = None
    """The environment's final state, as JSON data."""
    failure: Failure | None = None
    latency_s: float | None = None
    first_token_s: float | None = None
    started_at: float = 0.0

    @property
    def usage(self) -> Usage:
        """What the agent itself used, simulators aside."""
        return total_usage([call.usage for call in self.calls if call.role == "agent"])


class Score(Record, frozen=True):
    """One check's finding. Both `score` and `passed` are None when the check itself broke."""

    score: float | None = None
    passed: bool | None = None
    reason: str | None = None
    name: str = ""
    metrics: dict[str, Any] = {}
    """Other values that the check measured, kept for queries."""


class Verdict(Record, frozen=True):
    status: Status
    score: float | None = None
    scores: list[Score] = []
    failure: Failure | None = None


class Job(Record, frozen=True):
    """One try of one task by one variant, and the fingerprints that its work is stored under."""

    variant: str
    task: Task
    repeat: int
    position: int
    """The task's place in the order of this run."""
    row_key: int
    """Of variant, task id and repeat."""
    answer_key: int
    """Of the row and all that shapes its answer."""
    result_key: int
    """Of the answer key and all that shapes the rest of the result's row."""


class Result(Record, frozen=True):
    job: Job
    trace: Trace
    verdict: Verdict
    judge_calls: list[Call] = []


def text_of(message: Message) -> str:
    """A message's text, whether its content is text, a list of parts or absent."""
    content = message.get("content")
    if isinstance(content, str):
        return content
    return "".join(part if isinstance(part, str) else part.get("text") or "" for part in content or ())


_UNKNOWN = Usage()


def total_usage(usages: list[Usage]) -> Usage:
    """The sum, field by field. A field that any part does not know is unknown."""
    if len(usages) < 2:
        return usages[0] if usages else _UNKNOWN
    columns = ([getattr(usage, name) for usage in usages] for name in Usage.__struct_fields__)
    return Usage(*(None if None in column else sum(column) for column in columns))
