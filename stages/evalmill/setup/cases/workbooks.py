"""Excel workbooks."""

import datetime
import re
import zipfile
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from evalmill.errors import UsageError, did_you_mean
from evalmill.setup.cases.documents import note_skipped
from evalmill.setup.cases.files import check_expansion, open_seekable
from evalmill.setup.cases.roles import ROLE_NAMES, Roles, key_for, normal
from evalmill.setup.cases.rows import MB, Rows
from evalmill.setup.cases.tables import HEAD, Line, NoHeader, find_header, records

MAX_UNPACKED = 1024 * MB
MAX_CELLS = 25_000_000
"""In the rectangle that a sheet's values span, all of which calamine allocates."""

_FILLED_CELL = re.compile(rb"""<(?:\w+:)?c\s(?:[^<>]*?\s)?r=["']([A-Za-z]+)(\d+)["'][^<>]*(?<!/)>""")


def read_workbook(path: Path, roles: Roles) -> Iterator[Rows]:
    with open_seekable(path) as file:
        try:
            _check_size(file, path)
            file.seek(0)
            yield from _sheets(CalamineWorkbook.from_filelike(file), path, roles)
        except (CalamineError, zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError) as error:
            raise UsageError(
                f"{path} is not a readable xlsx workbook ({error}). Save it again, without a password."
            ) from None


def _sheets(book: CalamineWorkbook, path: Path, roles: Roles) -> Iterator[Rows]:
    """Every visible sheet that has cases, or the one that `rows` names."""
    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    if roles.rows:
        if (chosen := key_for(roles.rows, book.sheet_names)) is None:
            raise UsageError(f"{path} has no sheet {roles.rows!r}. {did_you_mean(roles.rows, names)}")
        names = [chosen]
    skipped, found = {}, False
    for name in names:
        place = f"{path}, sheet {name!r}" if len(sheets) > 1 else str(path)
        lines = _lines(book.get_sheet_by_name(name))
        head = list(islice(lines, HEAD))
        try:
            header = find_header(head, roles, place)
        except NoHeader as error:
            if head and any(normal(cell) in ROLE_NAMES - {"id", "category"} for cell in head[0][1]):
                raise
            skipped[place] = error
            continue
        found = found or bool(head)
        yield Rows(place, "row", records(chain(head, lines), header, f"{place}, row"), path, cells=True)
    for place, reason in skipped.items():
        if not found:
            raise reason
        note_skipped(place)


def _lines(sheet: Any) -> Iterator[Line]:
    if sheet.start is None:
        return
    margin = [""] * sheet.start[1]
    for number, values in enumerate(sheet.iter_rows(), 1):
        cells = [value if type(value) is str else _shown(value) for value in values]
        if any(cells):
            yield number, margin + cells


def _shown(value: Any) -> str:
    """A typed cell much as Excel shows it by default."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e16 else f"{value:.15g}"
    if isinstance(value, datetime.time) and not value.second:
        return value.isoformat("minutes")
    return str(value)


def _check_size(file: IO[bytes], path: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        parts = archive.infolist()
        unpacked = sum(part.file_size for part in parts)
        check_expansion(path, unpacked, sum(part.compress_size for part in parts))
        if unpacked > MAX_UNPACKED:
            raise UsageError(f"{path} unpacks to more than {MAX_UNPACKED // MB} MB. Save it as CSV.")
        for part in parts:
            with archive.open(part) as content:
                columns, rows = _extent(content)
            if columns * rows > MAX_CELLS:
                raise UsageError(
                    f"{path}: a sheet spans {rows:,} rows by {columns:,} columns, more than {MAX_CELLS:,} "
                    "cells. Delete stray cells far from the table, or save it as CSV."
                )


def _extent(xml: IO[bytes]) -> tuple[int, int]:
    letters, rows, rest = {b""}, 0, b""
    while chunk := xml.read(MB):
        cells = _FILLED_CELL.findall(rest + chunk)
        letters.update(column.upper() for column, _ in cells)
        rows = max([rows, *(int(row[:12]) for _, row in cells)])
        rest = chunk[-512:]
    columns = 0
    for letter in max(letters, key=lambda name: (len(name), name))[:8]:
        columns = columns * 26 + letter - ord("A") + 1
    return columns, rows
