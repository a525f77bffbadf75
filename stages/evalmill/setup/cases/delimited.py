"""The reader of CSV and TSV files, whichever separator they were saved with."""

import csv
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from evalmill._util.input_files import lines_of, open_text
from evalmill._util.input_limits import MAX_CASE_SIZE, MB, TOO_LARGE
from evalmill.errors import UsageError
from evalmill.setup.cases.names import quote_names
from evalmill.setup.cases.roles import Roles
from evalmill.setup.cases.rows import Rows
from evalmill.setup.cases.tables import HEADER_ROWS, Cells, Header, Line, NoHeader, find_header, records

Dialect = dict[str, Any]

MAX_LEFT_OUT = 1024
"""How many cells a row may leave out at its end. Each is filled in, so a small file could take hours."""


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
        yield from records(
            parsed, header, roles, f"{path}, line", partial(_check_width, len(header.names), roles.recorded)
        )


def _check_width(width: int, recorded: bool, place: str, cells: Cells) -> None:
    """Refuse a row of the wrong width. It may leave out its last cells, unless it is a recorded answer."""
    if any(map(str.strip, cells[width:])):
        raise UsageError(
            f"{place}: {len(cells)} cells, where the table has {width} columns. Put double quotes around "
            "text that holds the separator."
        )
    if len(cells) == 1 or (recorded and len(cells) < width) or width - len(cells) > MAX_LEFT_OUT:
        raise UsageError(
            f"{place}: only {len(cells)} of {width} cells ({quote_names(cells)}). Remove the line if it is a note "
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
    """Choose the dialect under which a header appears or, without one, the rows line up."""
    found, fitting, errors = [], [], []
    for separator in separators:
        if separator != separators[0] and not any(separator in line for line in sample):
            continue
        dialect = _dialect(sample, separator)
        head = _head(sample, dialect)
        widths = [len(cells) for _, cells in head if any(map(str.strip, cells))] or [0]
        try:
            header = find_header(head, roles, name)
        except NoHeader as error:
            errors.append((max(widths, key=widths.count), error))
            continue
        found.append((dialect, header))
        if len(header.cells or ()) > 1 or (not header.cells and min(widths) == max(widths) > 1):
            fitting.append((dialect, header))
    marks = [dialect["delimiter"] for dialect, header in fitting if not header.cells]
    if len(marks) == len(fitting) > 1 and marks[0] == ",":
        raise UsageError(
            f"{name} could be separated by {marks[0]!r} or by {marks[1]!r}. Say which in a first line, such "
            "as sep=; or add a header."
        )
    if not fitting and not (found and found[0][0]["delimiter"] == separators[0]) and errors:
        raise max(errors, key=lambda error: error[0])[1]
    return (fitting or found)[0]


def _dialect(sample: list[str], separator: str) -> Dialect:
    dialect: Dialect = {"delimiter": separator}
    if separator == "\t" and _has_bare_quotes(sample):
        dialect["quoting"] = csv.QUOTE_NONE
    starts = [cell[0] for _, cells in _head(sample, dialect) for cell in cells[1:] if cell]
    return dialect | {"skipinitialspace": starts.count(" ") > len(starts) / 2 and starts[0] == " "}


def _head(sample: list[str], dialect: Dialect) -> list[Line]:
    return list(islice(_parse(sample, dialect, "", strict=False), HEADER_ROWS))


def _has_bare_quotes(sample: list[str]) -> bool:
    """Whether a TSV file quotes nothing, so that a cell's first quotation mark is part of its text."""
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
