"""The agent whose answers are in the cases."""

from typing import Final

from evalmill.context import Context
from evalmill.execute.agent import Agent
from evalmill.records import Failure, Task, Trace

RECORDED: Final = "recorded"


class RecordedAgent(Agent):
    """Hands over each case's own `output`."""

    name = RECORDED
    kind = RECORDED
    sees = ()

    def __init__(self) -> None:
        self.identity = {"agent": RECORDED}

    async def answer(self, task: Task, ctx: Context) -> str | Trace:
        if task.output is None:  # Whatever made the file lost this one, so it is no wrong answer.
            return Trace(
                failure=Failure("execute", "no_output", "The file has no recorded output for this case.")
            )
        return task.output
