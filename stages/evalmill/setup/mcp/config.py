"""Files that list MCP servers: the common `mcpServers` form, and the `servers` list of fdionisi/evals."""

import os
import re
import shutil
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

import msgspec

from evalmill._util.jsonio import encode, loads_exact
from evalmill._util.redaction import is_secret_name, redact, register, register_url
from evalmill.errors import UsageError

_Type = Literal["local", "stdio", "remote", "http", "streamable-http", "streamableHttp", "sse"]

_MAX_BYTES = 1 << 24
_REFERENCE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_TOKEN = re.compile(r"(\w+ )?(?=.*\d)(?=.*[A-Za-z])[\w=+-][\w.=+-]{15,}")


class _ServerEntry(msgspec.Struct):
    """A server as a file lists it. Other programs share these files, so unknown keys are ignored."""

    type: _Type | None = None
    command: str | list[str] = []
    args: list[str | int | float] = []
    env: dict[str, str | int | float | bool] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    disabled: bool = False
    per_task: bool = False


class McpServer(msgspec.Struct, frozen=True):
    """How to reach a server. Its `${NAME}` references are filled in, so it must never be stored."""

    name: str
    transport: Literal["stdio", "http", "sse"]
    command: list[str]
    env: dict[str, str]
    cwd: str
    url: str
    headers: dict[str, str]
    per_task: bool
    settings: list[Any]
    """The settings that may shape its results, without secrets or the program's folder."""

    @property
    def shown(self) -> dict[str, Any]:
        """What the manifest records. Arguments and a URL's path are left out, since keys are often put there."""
        where = Path(self.command[0]).name if self.command else redact("/".join(self.url.split("/")[:3]))
        return {"transport": self.transport, "at": where.partition("?")[0], "per_task": self.per_task}


def read_servers(files: Iterable[str]) -> list[McpServer]:
    servers: dict[str, McpServer] = {}
    for path in map(Path, files):
        for name, given in _entries(path):
            place = f"{path}, server {name!r}"
            entry = _checked(given, place)
            if name in servers:
                raise UsageError(f"{place}: another server has this name. Rename one of them.")
            if not entry.disabled:
                servers[name] = _server(name, entry, path.parent, place)
    return list(servers.values())


def _entries(path: Path) -> list[tuple[str, Any]]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError("it is over 16 MB")
        document = loads_exact(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"--mcp-servers: cannot read {path}: {error}. Name a UTF-8 JSON file.") from error
    listed = document.get("mcpServers", document.get("servers")) if isinstance(document, dict) else None
    if isinstance(listed, dict):
        return list(listed.items())
    if isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed):
        # As in evals, these servers inherit the whole environment.
        return [
            (str(entry.get("name", f"server{number}")), {"type": None if "url" in entry else "local"} | entry)
            for number, entry in enumerate(listed, 1)
        ]
    raise UsageError(f'{path} lists no servers. Write {{"mcpServers": {{"NAME": {{"command": ...}}}}}}.')


def _checked(given: Any, place: str) -> _ServerEntry:
    try:
        entry = msgspec.convert(given, _ServerEntry)
    except msgspec.ValidationError as error:
        raise UsageError(f"{place}: {error}.") from error
    for key in given.keys() - _ServerEntry.__struct_fields__:
        if meant := get_close_matches(key.lower(), _ServerEntry.__struct_fields__, n=1, cutoff=0.85):
            raise UsageError(f"{place}: there is no key {key!r}. Did you mean {meant[0]!r}?")
    if bool(entry.command) == bool(entry.url) and not entry.disabled:
        raise UsageError(f'{place}: give either a "command" or a "url".')
    return entry


def _server(name: str, entry: _ServerEntry, folder: Path, place: str) -> McpServer:
    words = [entry.command] if isinstance(entry.command, str) else entry.command
    command = [_filled(word, place) for word in [*words, *entry.args]] if words else []
    env = {key: _filled(value, place) for key, value in entry.env.items()}
    headers = {key: _filled(value, place).strip() for key, value in entry.headers.items()}
    url = _filled(entry.url or "", place)
    secret = {key for key, value in (env | headers).items() if is_secret_name(key) or _TOKEN.fullmatch(value)}
    for key, value in (env | headers | {"": url}).items():
        if key in secret:
            register(value)
        elif re.match(r"[\w+]+://[^\[\]]*$", value):
            register_url(value)
    if url and not url.startswith(("http://", "https://")):
        raise UsageError(f'{place}: the "url" must start with http:// or https://.')
    for key in (key for key, value in headers.items() if not (value.isascii() and value.isprintable())):
        raise UsageError(f"{place}: the header {key!r} holds a character that a header cannot. Remove it.")
    cwd = str(folder / Path(_filled(entry.cwd, place)).expanduser()) if entry.cwd else str(Path.cwd())
    settings = [Path(words[0]).name, *words[1:], *entry.args] if words else [entry.url]
    settings += [f"{key}={value}" for key, value in sorted(env.items()) if key not in secret]
    env = {**os.environ, **env} if entry.type == "local" else env
    if command:
        command[0] = _program(command[0], cwd, env, place)
    transport: Any = "stdio" if command else "sse" if entry.type == "sse" else "http"
    redacted = [redact(str(each)) for each in settings]
    return McpServer(name, transport, command, env, cwd, url, headers, entry.per_task, redacted)


def _program(name: str, cwd: str, env: dict[str, str], place: str) -> str:
    sought = str(cwd / Path(name).expanduser()) if Path(name).name != name else name
    if found := shutil.which(sought, path=env.get("PATH")):
        return str(Path(found).absolute())
    raise UsageError(
        f"{place}: there is no program {name.split(' ')[0]!r} to run. Install it, or give its full path"
        + (', and put its arguments in "args".' if " " in name else ".")
    )


def _filled(value: Any, place: str) -> str:
    def look_up(found: re.Match[str]) -> str:
        if (known := os.environ.get(found[1], found[2])) is None:
            raise UsageError(f"{place} refers to ${{{found[1]}}}, which is not set. Export it.")
        return known

    return _REFERENCE.sub(look_up, value) if isinstance(value, str) else encode(value).decode()
