"""Readers of YAML and TOML case files."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalmill._util.input_files import open_text, quote_line
from evalmill._util.input_limits import MAX_FILE_DEPTH, TOO_DEEP
from evalmill._util.jsonio import plain
from evalmill._util.spelt import read_float
from evalmill._util.yamlio import DOCUMENT_TOO_LARGE, MAX_DOCUMENT_SIZE, open_yaml
from evalmill.errors import UsageError
from evalmill.setup.cases.documents import cases_in
from evalmill.setup.cases.roles import Roles
from evalmill.setup.cases.rows import Rows
from evalmill.setup.cases.values import json_data

_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?m)(?:^|[{{,])[ \t\[]*+(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{MAX_FILE_DEPTH}}}")


def read_toml(path: Path, roles: Roles) -> Iterator[Rows]:
    with open_text(path, roles.settings.encoding) as file:
        text = file.read(MAX_DOCUMENT_SIZE + 1)
    if len(text) > MAX_DOCUMENT_SIZE:
        raise UsageError(f"{path} {DOCUMENT_TOO_LARGE}")
    if _DEEP_KEY.search(text):  # tomllib is quadratic in a key's parts
        raise UsageError(f"{path}: {TOO_DEEP}")
    try:
        document = json_data(plain(tomllib.loads(text, parse_float=read_float)))  # times in TOML's own form
    except (RecursionError, UsageError) as error:
        raise UsageError(f"{path}: {error if isinstance(error, UsageError) else TOO_DEEP}") from None
    except ValueError as error:
        line = re.search(r"at line (\d+)", str(error))
        near = f" in {quote_line(path, roles.settings.encoding, int(line[1]))}" if line else ""
        raise UsageError(f"{path}: invalid TOML: {error}{near}. Correct it; text needs quotes.") from None
    cases = cases_in(document, path, roles)
    is_one_case = bool(cases) and cases[0] is document
    yield Rows(str(path), "case", enumerate(cases, 0 if is_one_case else 1), path)


def read_yaml(path: Path, roles: Roles) -> Iterator[Rows]:
    yield Rows(str(path), "line", _yaml_cases(path, roles), path)


def _yaml_cases(path: Path, roles: Roles) -> Iterator[tuple[int, Any]]:
    with open_yaml(path, roles.settings.encoding) as reader:
        for line, value, is_item in reader.documents(split_lists=not roles.rows):
            for case in [value] if is_item else cases_in(value, path, roles):
                yield reader.line_of(case) or line, case
