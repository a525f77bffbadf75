"""A grid of cells, from a CSV file or a sheet: its header, and the rows below it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from evalmill.errors import UsageError
from evalmill.setup.cases.roles import FILE_NAME, INPUT_NAMES, ROLE_NAMES, Roles, listed, normal

Cells = list[str]
Line = tuple[int, Cells]

HEAD = 50
"""How many rows are searched for the header."""


class NoHeader(UsageError):
    pass


@dataclass(frozen=True)
class Header:
    names: list[str]
    """Empty for a column that has none."""
    number: int
    """The last row that is not a case."""
    cells: Cells | None
    """The header as the file has it, if it does."""


def find_header(head: Sequence[Line], roles: Roles, name: str) -> Header:
    filled = [(number, cells) for number, cells in head if any(map(str.strip, cells))]
    if not filled:
        return Header([], 0, None)
    if roles.settings.columns:
        return _given(filled[0], ",".join(roles.settings.columns).split(","), name)
    if is_positional(roles):
        return _positional(filled[0], roles, name)
    candidates = [line for line in filled if roles.has_input([cell.strip() for cell in line[1]])]
    # A title may read "Prompt" too.
    best = min(candidates, key=lambda line: _width(line[1]) == 1, default=None)
    if best and _only_titles_above(best, head) and ("input" in roles.paths or not _is_sentence(best[1][0])):
        return Header(_names(best[1], f"{name}, header"), *best)
    wanted = f"--field input={roles.paths['input']}" if "input" in roles.paths else "an input"
    raise NoHeader(
        f"{name}: found no header with {wanted}; the first row is {listed(filled[0][1])}. If that is the "
        "header, name the column with --field input=NAME. If the file has none, give positions, as in "
        "--field input=1 --field expected=2, or names, as in --columns input,expected."
    )


def is_positional(roles: Roles) -> bool:
    return bool(roles.input_paths) and all(path.isdecimal() for path in roles.input_paths)


def _only_titles_above(header: Line, head: Sequence[Line]) -> bool:
    above = [cells for number, cells in head if number < header[0] and not "".join(cells).startswith("#")]
    widest = _width(header[1]) - 1
    if above and not _width(above[-1]):  # set apart by a blank row
        widest = max(widest, 2)
    return all(_width(cells) <= widest for cells in above) or (len(above) < 4 and _is_header(header[1]))


def _is_sentence(cell: str) -> bool:
    """A case in the first row may hold the word "input" too, but it rarely starts with a name."""
    return len(cell.split()) > 6 or (len(cell.split()) > 2 and cell.rstrip().endswith(("?", ".")))


def _width(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_header(cells: Cells) -> bool:
    known = {normal(cell) for cell in cells if len(cell) < 40} & ROLE_NAMES
    return len(known) > 1 and not known.isdisjoint(INPUT_NAMES) and not _is_sentence(cells[0])


def _given(first: Line, names: list[str], name: str) -> Header:
    number, cells = first
    if [normal(cell) for cell in cells if cell] == list(map(normal, names)):
        return Header(_names(names, "--columns"), number, cells)
    if _is_header(cells):
        raise UsageError(f"{name} has a header of its own ({listed(cells)}). Remove it, or --columns.")
    if len(cells) < len(names):
        raise NoHeader(f"{name} has {len(cells)} columns, but --columns names {len(names)}. Correct either.")
    return Header(_names(names, "--columns"), number - 1, None)


def _positional(first: Line, roles: Roles, name: str) -> Header:
    number, cells = first
    names = [str(position) for position in range(1, len(cells) + 1)]
    for path in {*roles.input_paths, *roles.paths.values()} - {FILE_NAME}:
        if path.isdecimal() and path not in names:
            raise NoHeader(f"{name} has no column {path}: its columns count from 1 to {len(names)}.")
    if _is_header(cells):
        return Header(names, number, cells)
    pandas_header = len(cells) > 1 and cells == [str(index) for index in range(len(cells))]
    if pandas_header or any(normal(cells[int(path) - 1]) in INPUT_NAMES for path in roles.input_paths):
        raise UsageError(
            f"{name}: the first row ({listed(cells)}) may be a header, but positions are for files without "
            "one. If it is, remove it or use its names. If it is a case, name the columns with --columns."
        )
    return Header(names, number - 1, None)


def _names(cells: Cells, place: str) -> list[str]:
    names = [cell.strip("\ufeff \t\n\xa0") for cell in cells]
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise UsageError(f"{place}: two columns are named {name!r}. Rename one.")
        seen.add(name)
    return names


def records(
    lines: Iterable[Line], header: Header, check_width: Callable[[int, Cells], None] | None = None
) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows below the header, less blank ones and copies of the header, as where files were joined."""
    keys = [name or f"column {position}" for position, name in enumerate(header.names, 1)]
    unnamed = [key for key, name in zip(keys, header.names, strict=True) if not name]
    width, start, copy = len(keys), header.number, header.cells or [""]
    for number, cells in lines:
        if number <= start or not cells:
            continue
        first = cells[0]
        if not first.strip() and not any(map(str.strip, cells)):
            continue
        if (first == copy[0] or first[:1] == "\ufeff") and [first.lstrip("\ufeff"), *cells[1:]] == copy:
            continue
        row = dict(zip(keys, cells))  # noqa: B905, since the keyword doubles its cost
        if len(cells) != width:
            if check_width:
                check_width(number, cells)
            row |= dict.fromkeys(keys[len(cells) :], "")
            row |= {f"column {n}": cell for n, cell in enumerate(cells[width:], width + 1) if cell.strip()}
        for key in unnamed:
            if not row[key]:
                del row[key]
        yield number, row
