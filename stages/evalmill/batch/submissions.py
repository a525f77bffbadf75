"""A file for each batch that may exist at a provider, from before it is sent until its replies are safe."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import pyarrow.compute as pc
from msgspec.structs import replace

from evalmill._util.jsonio import decoder, encode, fingerprint
from evalmill._util.redaction import redact_json
from evalmill.errors import UsageError
from evalmill.models.reservation import is_cut_by
from evalmill.records import Record, Reply, Role
from evalmill.store.checkpoint import Checkpoint
from evalmill.store.entries import Entry, PaidReply
from evalmill.store.writer import Writer
from evalmill_pipeline.checkpoint.columns import integers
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

    def is_answer(self, reply: Reply) -> bool:
        return not (self.is_our_cap and is_cut_by(self.cap, reply))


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

    def discard_key(self, record: RequestRecord) -> int:
        """The key under which a reply that is paid for but is no answer is stored, so that its cost counts."""
        return fingerprint("spare", self.token, record.key)


@dataclass
class BatchStore:
    """What batches keep on disk: a JSON file for each submission, and its replies in the checkpoint."""

    folder: Path
    checkpoint: Checkpoint
    writer: Writer

    def path(self, submission: Submission) -> Path:
        return self.folder / f"{submission.token}.json"

    def read(self) -> list[tuple[Submission, dict[int, RequestRecord]]]:
        """All submissions, oldest first, each with its requests that have no reply yet, by their places."""
        found = sorted(map(_read, self.folder.glob("*.json")), key=lambda one: one.sent_at)
        if not found:
            return []
        # A kill midway through a download leaves some of a batch's replies kept already.
        keys = integers(key for one in found for it in one.records for key in (it.key, one.discard_key(it)))
        parts = (part["key"] for part in self.checkpoint.cache.scan(["key"]))
        kept = {key for part in parts for key in part.filter(pc.is_in(part, keys)).to_pylist()}

        def unanswered(one: Submission) -> dict[int, RequestRecord]:
            places = enumerate(one.records)
            return {place: it for place, it in places if kept.isdisjoint((it.key, one.discard_key(it)))}

        return [(one, unanswered(one)) for one in found]

    def save(self, submission: Submission) -> None:
        self.folder.mkdir(exist_ok=True)
        sync_folder(self.folder.parent)
        with replace_file(self.path(submission)) as file:
            file.write(redact_json(encode(submission)))

    def remove(self, submission: Submission) -> None:
        self.path(submission).unlink(missing_ok=True)

    def keep(self, submission: Submission, record: RequestRecord, reply: Reply, *, is_answer: bool) -> None:
        key = record.key if is_answer else submission.discard_key(record)
        self.checkpoint.put(record.owner, key, Entry(reply=paid_reply(record.role, submission.model, reply)))

    async def sync(self) -> bool:
        """Whether all that was kept would now outlast a power cut."""
        await self.writer.flush()
        return not self.writer.disk_error


def paid_reply(role: Role, model: str, reply: Reply) -> PaidReply:
    return PaidReply(role, model, replace(reply, is_batched=True), 0.0)


def _read(path: Path) -> Submission:
    try:
        return decoder(Submission)(path.read_bytes())
    except ValueError as error:
        raise UsageError(
            f"{path} is the record of a submitted batch, and is damaged ({error}). "
            "Restore it, or delete it to give that batch up and pay for its calls again."
        ) from None
