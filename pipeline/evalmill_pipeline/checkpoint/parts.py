"""A table kept as a folder of Parquet parts, which others may read at any instant.

New rows join the last part, which is replaced whole under the same name until it is full. So no file
ever vanishes under a reader, no row shows twice, and there is nothing to compact afterwards.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from evalmill_pipeline.checkpoint.files import BRIEF_PATIENCE_S, FileInUse, replace_file

FULL_PART_BYTES = 16 << 20

# Earlier row groups keep their bytes and offsets when a part grows, so a reader that took the old footer
# and then reopened the file still reads it rightly. Many tiny groups read slowly, so they are folded at last.
_MAX_ROW_GROUPS = 64

_PART = f"part-{'[0-9]' * 6}.parquet"
_UNREADABLE = (pa.ArrowException, OSError, UnicodeDecodeError)


class Parts:
    """One table's folder. A part may lack the schema's last columns, until `upgrade` adds them."""

    def __init__(
        self,
        folder: Path,
        schema: pa.Schema,
        repetitive: Sequence[str] = (),
        small: bool = False,
        first_columns: int | None = None,
    ) -> None:
        """`repetitive` columns have few distinct values. A dictionary only slows the others down.

        `small` parts suit rows that do not compress, which take twice their size in memory to write again.
        `first_columns` is how many the table had in its first format.
        """
        self.folder = folder
        self.schema = schema
        self.damaged: set[Path] = set()
        """Parts that `verify` could not read, and that `scan` passes over."""
        self._repetitive = [name for name in repetitive if name in schema.names]
        self._least_columns = first_columns or len(schema)
        self._is_small = small
        self._tail_number = 0
        self._tail_groups = 0
        self._tail_bytes = 0

    def paths(self) -> list[Path]:
        return sorted(set(self.folder.glob(_PART)) - self.damaged)

    def verify(self) -> None:
        """Read every page against its checksum. Changes nothing."""
        visible = {path for path in self.folder.glob("[!.]*") if path.is_file()}
        self.damaged |= visible.difference(self.paths())  # Such as a part's copy, which would count twice.
        for path in self.paths():
            try:
                if not all(self._fits(group) for group in _groups(path)):
                    self.damaged.add(path)
            except (PermissionError, MemoryError):
                raise
            except _UNREADABLE:
                self.damaged.add(path)

    def scan(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        return filter(len, (_read(path, columns) for path in self.paths()))

    def salvage(self, quarantine: Path) -> None:
        """Copy each damaged part to `quarantine`, and leave its sound row groups in its place."""
        for path in sorted(self.damaged):
            quarantine.mkdir(parents=True, exist_ok=True)
            (quarantine / f"{self.folder.name}-{path.name}.damaged").write_bytes(path.read_bytes())
            if path.match(_PART):
                self._write(path, groups := self._sound_groups(path), groups[0].schema if groups else None)
            else:
                path.unlink()
        self.damaged.clear()

    def upgrade(self, known: Callable[[pa.Table], Mapping[str, pa.Array]]) -> None:
        """Rewrite each part that lacks columns. They are null, but for those that `known` gives for its rows."""

        def widened(rows: pa.Table) -> pa.Table:
            added = known(rows)
            for field in list(self.schema)[rows.num_columns :]:
                rows = rows.append_column(field, added.get(field.name, pa.nulls(len(rows), field.type)))
            return rows

        for path in self.paths():
            if len(pq.read_schema(path)) < len(self.schema):
                self._write(path, map(widened, _groups(path)))

    def retain(
        self,
        columns: list[str],
        keeps: Callable[[pa.Table], pa.Array],
        on_dropped: Callable[[pa.Table], None] | None = None,
    ) -> None:
        """Drop the rows that `keeps`, given these columns of a part, does not mark."""
        for path in self.paths():
            if (rows := _read(path, columns)) and (mask := keeps(rows)).false_count:
                import pyarrow.compute as pc

                rows = _read(path)
                if on_dropped:
                    on_dropped(rows.filter(pc.invert(mask)))
                self._write(path, [rows.filter(mask)] if mask.true_count else [])
        self.open_for_append()

    def open_for_append(self) -> None:
        """Take up the last part. There is always one, since DuckDB refuses an empty folder."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for draft in [self._draft_path(), *self.folder.glob(".*.tmp")]:
            draft.unlink(missing_ok=True)
        paths = self.paths()
        while len(paths) > 1 and not pq.read_metadata(paths[-1]).num_rows:
            paths.pop().unlink()
        if paths:
            self._tail_number = int(paths[-1].stem.removeprefix("part-"))
            sizes = [group.nbytes for group in _groups(paths[-1])]
            self._tail_groups, self._tail_bytes = len(sizes), sum(sizes)
        else:
            self._write(self._tail_path(), [])

    def append(self, rows: pa.Table) -> None:
        if not rows.num_rows:
            return
        # Where rows come fast, writing the same ones again and again would take most of the time.
        is_busy = rows.nbytes >= FULL_PART_BYTES // 16
        if self._tail_bytes >= (FULL_PART_BYTES // 5 if is_busy or self._is_small else FULL_PART_BYTES):
            self._start_part()
        try:
            self._extend_tail(rows, BRIEF_PATIENCE_S)
        except FileInUse:  # A reader may keep the last part open for as long as it likes.
            if self._tail_path().exists():
                self._start_part()
            self._extend_tail(rows)

    def _start_part(self) -> None:
        self._tail_number, self._tail_groups, self._tail_bytes = self._tail_number + 1, 0, 0

    def _extend_tail(self, rows: pa.Table, patience_s: float | None = None) -> None:
        path = self._tail_path()
        # Read back a group at a time, so that no table's last part has to stay in memory.
        groups: Iterable[pa.Table] = chain(_groups(path) if self._tail_groups else (), [rows])
        is_folded = self._tail_groups >= _MAX_ROW_GROUPS
        self._write(path, [pa.concat_tables(groups)] if is_folded else groups, patience_s=patience_s)
        self._tail_groups = 1 if is_folded else self._tail_groups + 1
        self._tail_bytes += rows.nbytes

    def _fits(self, rows: pa.Table) -> bool:
        return (
            self._least_columns <= rows.num_columns
            and list(rows.schema) == list(self.schema)[: rows.num_columns]
        )

    def _tail_path(self) -> Path:
        return self.folder / f"part-{self._tail_number:06}.parquet"

    def _draft_path(self) -> Path:
        """Beside the folder, since polars reads hidden files too. A linked folder may be on a disk of its own."""
        home = self.folder if self.folder.is_symlink() or os.path.ismount(self.folder) else self.folder.parent
        return home / f".{self.folder.name}.tmp"

    def _write(
        self,
        path: Path,
        groups: Iterable[pa.Table],
        schema: pa.Schema | None = None,
        patience_s: float | None = None,
    ) -> None:
        options = {
            "compression": "zstd",
            "use_dictionary": self._repetitive,
            "write_page_checksum": True,
            "write_statistics": False,  # They would copy long texts into the footer.
        }
        # Not straight to a Python file: each of its many small writes would wait for a busy loop's GIL.
        encoded = pa.BufferOutputStream()
        with pq.ParquetWriter(encoded, schema or self.schema, **options) as writer:
            for group in groups:
                writer.write_table(group)
        with replace_file(path, self._draft_path(), patience_s) as file:
            file.write(encoded.getvalue())

    def _sound_groups(self, path: Path) -> list[pa.Table]:
        groups = []
        with suppress(*_UNREADABLE), pq.ParquetFile(path, page_checksum_verification=True) as part:
            for number in range(part.num_row_groups):
                with suppress(*_UNREADABLE):
                    groups.append(part.read_row_group(number, use_threads=False))
        return [group for group in groups if self._fits(group)]


def _read(path: Path, columns: list[str] | None = None) -> pa.Table:
    with pq.ParquetFile(path, page_checksum_verification=True) as part:
        return part.read(columns, use_threads=False)


def _groups(path: Path) -> Iterator[pa.Table]:
    with pq.ParquetFile(path, page_checksum_verification=True) as part:
        for number in range(part.num_row_groups):
            yield part.read_row_group(number, use_threads=False)
