"""The reader of Excel workbooks."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import column_index_from_string
from openpyxl.utils.escape import unescape

from evalmill._util.input_files import check_expansion, open_seekable
from evalmill._util.input_limits import MB
from evalmill.errors import UsageError, did_you_mean
from evalmill.setup.cases.documents import note_skipped
from evalmill.setup.cases.names import key_for, normal_name
from evalmill.setup.cases.roles import ROLE_NAMES, Roles
from evalmill.setup.cases.rows import Rows
from evalmill.setup.cases.tables import HEADER_ROWS, Cells, Line, NoHeader, find_header, records
from evalmill.setup.cases.values import datetime_text

Numbered = tuple[int, dict[str, str]]
Merges = dict[int, list[tuple[int, int]]]
"""The column and last row of each merged range, by its first row."""

MAX_UNPACKED = 1024 * MB
MAX_COLUMNS = 1024
_MAX_ROWS = 2**20  # Excel's own

_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"')
_NEVER_COMPUTED = re.compile(
    rb'<c r="(\w+)"(?![^<>]*t="str")[^<>]*><f[^<>]*>[^<>]*</f>(?:<v ?/>|<v></v>)?</c>'
)
_DIGITS_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")


def read_workbook(path: Path, roles: Roles) -> Iterator[Rows]:
    """Every visible sheet that has cases, or the one that `rows` names."""
    with open_seekable(path) as file:
        reader = _load(file, path)
        book = reader.wb
        skipped, found = {}, False
        for sheet in _chosen(book.worksheets, path, roles):
            place = f"{path}, sheet {sheet.title!r}" if len(book.worksheets) > 1 else str(path)
            lines = _lines(sheet, _vertical_merges(reader, sheet.title, place), place)
            head = list(islice(lines, HEADER_ROWS))
            try:
                header = find_header(head, roles, place)
            except NoHeader as error:
                first = next(cells for _, cells in head if any(map(str.strip, cells)))
                if any(normal_name(cell) in ROLE_NAMES - {"id", "category"} for cell in first):
                    raise
                skipped[place] = error
                continue
            if header.names:
                found = True
                rows = records(chain(head, lines), header, roles, f"{place}, row")
                yield Rows(place, "row", _without_errors(rows, roles, place), path, cells=True)
    for place, reason in skipped.items():
        if not found:
            raise reason
        note_skipped(place)


class _FormulaError(str):
    """A formula's #N/A or the like."""


def _without_errors(rows: Iterator[Numbered], roles: Roles, place: str) -> Iterator[Numbered]:
    for number, row in rows:
        for key in [key for key, cell in row.items() if type(cell) is _FormulaError]:
            answers = (roles.locate(role, row)[0] for role in ("expected", "output"))
            if roles.has_input([key]) or key in answers:
                raise UsageError(
                    f"{place}, row {number}: {key!r} holds the error {row[key]}. Correct that cell."
                )
            row[key] = str(row[key])
        yield number, row


@contextmanager
def _reading(place: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which we do not need
            yield
    except UsageError:
        raise
    except Exception as error:  # openpyxl lets through whatever a damaged part makes its parsers raise
        raise UsageError(
            f"{place} is not a readable xlsx workbook ({error}). Save it again, without a password."
        ) from None


def _load(file: IO[bytes], path: Path) -> Any:
    with _reading(str(path)), zipfile.ZipFile(file) as archive:
        unpacked = sum(part.file_size for part in archive.infolist())
        check_expansion(path, unpacked, sum(part.compress_size for part in archive.infolist()))
        if unpacked > MAX_UNPACKED:
            raise UsageError(f"{path} unpacks to more than {MAX_UNPACKED // MB} MB. Save it as CSV.")
        reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
        reader.read()
        return reader


def _chosen(sheets: list[Any], path: Path, roles: Roles) -> list[Any]:
    if not roles.rows:
        return [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    named = {sheet.title: sheet for sheet in sheets}
    if (title := key_for(roles.rows, named)) is None:
        raise UsageError(f"{path} has no sheet {roles.rows!r}. {did_you_mean(roles.rows, named)}")
    return [named[title]]


def _lines(sheet: Any, merged: Merges, place: str) -> Iterator[Line]:
    sheet.reset_dimensions()  # Some programs state them wrongly, and rows beyond would be lost.
    rows = enumerate(sheet.iter_rows(max_row=_MAX_ROWS), 1)
    spanning: dict[int, tuple[int, str]] = {}
    while True:
        with _reading(place):
            batch = [(number, _cells(row, f"{place}, row {number}")) for number, row in islice(rows, 256)]
        if not batch:
            return
        for number, cells in batch:
            for column, last in merged.get(number, ()) if cells else ():
                spanning[column] = last, "".join(cells[column : column + 1])
            for column, (last, text) in spanning.items() if cells else ():
                if text and number <= last:
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = text
            yield number, cells


def _cells(row: tuple[Any, ...], place: str) -> Cells:
    if len(row) > MAX_COLUMNS and any(cell.value is not None for cell in reversed(row[MAX_COLUMNS:])):
        raise UsageError(f"{place}: there is a value beyond column {MAX_COLUMNS}. Delete it.")
    return list(map(_cell_text, row[:MAX_COLUMNS]))


def _vertical_merges(reader: Any, title: str, place: str) -> Merges:
    """Find a sheet's merged ranges, and refuse a formula that has never been computed.

    A streamed sheet tells neither, and a loaded one holds every cell in memory, so both come from its XML.
    """
    merged: Merges = {}
    with _reading(place):
        parts = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
    with _reading(place), reader.archive.open(parts[title]) as xml:
        rest = b""
        while chunk := xml.read(MB):
            text, rest = rest + chunk, chunk[-1024:]
            if b"</f>" in text and (formula := _NEVER_COMPUTED.search(text)):
                raise UsageError(
                    f"{place}, cell {formula[1].decode()}: the formula has never been computed. "
                    "Open the workbook in a spreadsheet program and save it."
                )
            for letters, first, last in _MERGED.findall(text) if b"mergeCell " in text else ():
                column = column_index_from_string(letters.decode()) - 1
                merged.setdefault(int(first), []).append((column, int(last)))
    return merged


def _cell_text(cell: Any) -> str:
    """Return a cell as text. Its format may add zeros or a percent sign, but never rounds."""
    value = cell.value
    if value and cell.data_type == "e":
        return _FormulaError(value)
    if value is None or isinstance(value, str):
        return unescape(value).encode(errors="replace").decode() if value else ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    return datetime_text(value) if isinstance(value, datetime.datetime | datetime.time) else str(value)


def _number(value: float, number_format: str) -> str:
    digits, decimals, percent = "0", "", ""
    if match := _DIGITS_FORMAT.fullmatch(number_format):
        digits, decimals, percent = match.groups("")
    value = value * 100 if percent else value
    text = str(value) if isinstance(value, int) else f"{value:.15g}"
    if "e" in text:
        return text + percent
    whole, _, fraction = text.partition(".")
    fraction = fraction.ljust(len(decimals), "0")
    return whole.zfill(len(digits) + (value < 0)) + (f".{fraction}" if fraction else "") + percent
