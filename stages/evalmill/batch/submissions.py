"""A file for each batch that may exist at a provider, from before it is sent until its replies are safe."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import msgspec

from evalmill._util.jsonio import decoder, encode
from evalmill._util.redaction import redact_json
from evalmill.errors import UsageError
from evalmill.records import Record, Reply, Role
from evalmill_pipeline.checkpoint.files import replace_file, sync_folder


class RequestRecord(Record, frozen=True):
    """All that is needed to read and keep one reply, even if no task asks for it any more."""

    owner: int
    key: int
    role: Role
    most_usd: float
    cap: int | None = None
    is_our_cap: bool = False
    """True if the budget set the cap, so that a reply which it cuts off is no answer."""
    hints: str = ""
    """What the reply's translation needs to know of the request."""


class Submission(msgspec.Struct, kw_only=True):
    """The stored record of one batch."""

    id: str | None = None
    """The provider's id. While it is None, the batch may or may not exist."""
    token: str
    """Our id for the batch. A request's id is this and its place among the records."""
    model: str
    endpoint: str
    anchor: str | None = None
    """What the batch can be found by without its id."""
    sent_at: float = 0.0
    size: int = 0
    records: list[RequestRecord] = msgspec.field(name="slips")


class ReplyStore(Protocol):
    """What batches need of the run's checkpoint."""

    def keep(self, owner: int, key: int, role: Role, model: str, reply: Reply) -> None: ...

    def holds(self, keys: Iterable[int]) -> set[int]: ...

    async def sync(self) -> bool:
        """Whether all that was kept would now outlast a power cut."""


class SubmissionFiles:
    """The folder of submissions, a JSON file for each."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, submission: Submission) -> Path:
        return self._folder / f"{submission.token}.json"

    def read(self) -> list[Submission]:
        """All submissions, oldest first."""
        return sorted(map(_read, self._folder.glob("*.json")), key=lambda found: found.sent_at)

    def save(self, submission: Submission) -> None:
        self._folder.mkdir(exist_ok=True)
        sync_folder(self._folder.parent)
        with replace_file(self.path(submission)) as file:
            file.write(redact_json(encode(submission)))

    def remove(self, submission: Submission) -> None:
        self.path(submission).unlink(missing_ok=True)


def _read(path: Path) -> Submission:
    try:
        return decoder(Submission)(path.read_bytes())
    except ValueError as error:
        raise UsageError(
            f"{path} is the record of a submitted batch, and is damaged ({error}). "
            "Restore it, or delete it to give that batch up and pay for its calls again."
        ) from None
