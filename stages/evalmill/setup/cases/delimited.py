"""CSV and TSV, whichever separator they were saved with."""

import csv
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from evalmill.errors import UsageError
from evalmill.setup.cases.files import lines_of, open_text
from evalmill.setup.cases.roles import Roles, listed
from evalmill.setup.cases.rows import MAX_CASE_SIZE, MB, TOO_LARGE, Rows
from evalmill.setup.cases.tables import HEAD, Cells, Header, Line, NoHeader, find_header, records

Dialect = dict[str, Any]


def read_delimited(path: Path, roles: Roles) -> Iterator[Rows]:
    yield Rows(str(path), "line", _rows(path, roles), path, cells=True)


def _rows(path: Path, roles: Roles) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CASE_SIZE))
    with open_text(path, roles.settings.encoding) as file:
        lines = lines_of(file, path)
        sample = _sample(lines)
        separators = ",;\t|" if ".csv" in map(str.lower, path.suffixes) else "\t,;|"
        if sample and (declared := re.fullmatch(r'"?sep=(.)"?\W*', sample[0], re.I)):
            separators, sample[0] = declared[1], "\n"
        dialect, header = _layout(sample, separators, roles, str(path))
        parsed = _parse(chain(sample, lines), dialect, str(path))
        yield from records(parsed, header, partial(_check_width, path, len(header.names), roles.recorded))


def _check_width(path: Path, width: int, recorded: bool, number: int, cells: Cells) -> None:
    """People leave out empty cells at a row's end. A program that records answers does not."""
    place = f"{path}, line {number}"
    if any(map(str.strip, cells[width:])):
        raise UsageError(
            f"{place}: {len(cells)} cells, where the table has {width} columns. Put double quotes around "
            "text that holds the separator."
        )
    if len(cells) == 1 or (recorded and len(cells) < width):
        raise UsageError(
            f"{place}: only {len(cells)} of {width} cells ({listed(cells)}). Remove the line if it is a note "
            "or was cut off, or put double quotes around text that spans lines."
        )


def _sample(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        if (size := size + len(line)) > MB // 4 and len(sample) > 2:
            break
    return sample


def _layout(sample: list[str], separators: str, roles: Roles, name: str) -> tuple[Dialect, Header]:
    """The separator is the one under which a header appears, or without one, the rows line up."""
    found, errors = [], []
    for separator in separators:
        dialect: Dialect = {"delimiter": separator}
        if separator == "\t" and _has_bare_quotes(sample):
            dialect |= {"quoting": csv.QUOTE_NONE}
        head = _head(sample, dialect)
        try:
            header = find_header(head, roles, name)
        except NoHeader as error:
            errors.append((_columns(head), error))
            continue
        if header.cells and len(header.cells) > 1 and all(cell[:1] == " " for cell in header.cells[1:]):
            dialect |= {"skipinitialspace": True}
            header = find_header(_head(sample, dialect), roles, name)
        found.append((len(header.cells) if header.cells else _columns(head), dialect, header))
    if not found:
        raise max(errors, key=lambda error: error[0])[1]
    return next((one for one in found if one[0] > 1), found[0])[1:]


def _head(sample: list[str], dialect: Dialect) -> list[Line]:
    return list(islice(_parse(sample, dialect, "", strict=False), HEAD))


def _columns(head: list[Line]) -> int:
    widths = {len(cells) for _, cells in head if any(cells)}
    return widths.pop() if len(widths) == 1 else 0


def _has_bare_quotes(sample: list[str]) -> bool:
    """Many TSV files quote nothing, so that a cell may start with a quotation mark of its own."""
    try:
        list(csv.reader(sample, delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" in str(error)
    return False


def _parse(lines: Iterable[str], dialect: Dialect, name: str, *, strict: bool = True) -> Iterator[Line]:
    reader = csv.reader(lines, strict=strict, **dialect)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise UsageError(f"{name}, line {number}: {TOO_LARGE}") from None
        raise UsageError(
            f"{name}, line {number}: a quoted cell does not end where it should ({error}). Put quotes around "
            'the whole cell, and write each quote inside it twice: "say ""hi""".'
        ) from None
