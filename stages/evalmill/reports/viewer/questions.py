"""What a request may ask. A value here is a number, one of a fixed set of names, or text that is quoted."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from evalmill.aggregate.figures import NO_GROUP
from evalmill.aggregate.sql import literal

PAGE_ROWS = 50

Measure = Literal["score", "latency_s", "cost_usd", "output_tokens"]
Label = Literal["status", "task_id", "variant", "category"]
_Search = Annotated[str, Meta(max_length=500)]
_Page = Annotated[int, Meta(ge=1, le=2**31)]


class Question(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class OfRun(Question, frozen=True):
    run: str


class OfGroup(OfRun, frozen=True):
    variant: str | None = None
    category: str | None = None

    def conditions(self) -> list[str]:
        group = {"variant": self.variant, f"coalesce(category, {literal(NO_GROUP)})": self.category}
        return ["true", *_equal(group)]


class OfRows(OfGroup, frozen=True):
    status: Literal["passed", "failed", "error"] | None = None
    cause: str | None = None
    search: _Search = ""
    measure: Measure = "score"
    least: float | None = None
    below: float | None = None
    sort: Label | Measure = "status"
    descending: bool = False
    page: _Page = 1

    def conditions(self) -> list[str]:
        """All but the search."""
        ends = {">=": self.least, "<": self.below}
        return [
            *super().conditions(),
            *_equal({"status": self.status, "error_kind": self.cause}),
            *(f"{self.measure} {sign} {double(end)}" for sign, end in ends.items() if end is not None),
        ]


class OfTask(OfRun, frozen=True):
    variant: str
    task: str
    repeat: int | None = None


class OfPair(Question, frozen=True):
    a: str
    a_variant: str
    b: str
    b_variant: str


class OfChanges(OfPair, frozen=True):
    change: Literal["only_a", "only_b", "tools"] | None = None
    search: _Search = ""
    page: _Page = 1


def double(value: float) -> str:
    """A bare number would be read as a decimal, and may round to another double."""
    return f"'{float(value)!r}'::DOUBLE"


def paging(total: int, page: int) -> dict[str, int]:
    """A page past the end is the last one."""
    pages = max(1, -(-total // PAGE_ROWS))
    page = min(page, pages)
    return {"total": total, "page": page, "pages": pages, "start": (page - 1) * PAGE_ROWS}


def _equal(wanted: dict[str, str | None]) -> list[str]:
    return [f"{column} = {literal(value)}" for column, value in wanted.items() if value is not None]
