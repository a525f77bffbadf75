"""`connect`: finding an agent, and writing down how to reach it."""

import re
import shlex
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import yaml

from evalmill._util.redaction import MASK
from evalmill._util.terminal import say
from evalmill.config.addresses import (
    expand,
    is_url,
    origin_of,
    parse_headers,
    sealed_headers,
    sealed_url,
    secrets_in,
    with_path,
    without_credentials,
)
from evalmill.config.project import EVALVIEW_CONFIG, OWN_CONFIGS, options_in
from evalmill.config.yaml_edit import edited
from evalmill.errors import UsageError
from evalmill.http_agents.detect import USUAL_PORTS, Detector, Found
from evalmill.models.faults import Unreachable
from evalmill.models.http import Http
from evalmill_pipeline.checkpoint.files import replace_file

_ANSWER_S = 120.0
_KEY_HEADER = "Authorization: Bearer ${AGENT_TOKEN}"
_SCHEME = re.compile(r"(bearer|basic|token|key) ", re.I)


class _Refused(Exception):
    """The server that the user named is there, and wants a key."""


async def connect(
    url: str | None,
    ports: Sequence[int],
    headers: Sequence[str],
    config: str | None,
    confirm: Callable[[str], bool],
) -> bool:
    """Whether an agent was found. `confirm` is asked before a POST to a server that the user did not name."""
    path = (
        Path(config)
        if config
        else next(filter(Path.is_file, [*OWN_CONFIGS, EVALVIEW_CONFIG]), OWN_CONFIGS[0])
    )
    known, given = options_in(path) if path.is_file() else {}, parse_headers(headers)
    if not url and given:
        raise UsageError("Headers go only to a server that you name. Give its URL.")
    addresses = (
        [url if is_url(url) else f"http://{url}"]
        if url
        else [f"http://127.0.0.1:{port}" for port in ports or USUAL_PORTS]
    )
    pool = Http(_ANSWER_S)
    try:
        for address in addresses:
            is_same = _is_same_server(known.get("agent"), address)
            sent = (known.get("headers", {}) if is_same else {}) | given
            may_post = cache(partial(confirm, address)) if not url else lambda: True
            if found := await _detect(address, sent, pool, may_post, is_named=bool(url)):
                _write(path, with_path(address, found.path), found, given, keeps_headers=is_same)
                return True
    except _Refused:
        return False
    finally:
        await pool.close()
    say(
        "No agent was recognised. If it is not running, start it; if it is, give its full URL, as in "
        "evalmill connect http://localhost:8000/PATH, or describe its API with the adapter options "
        "`request` and `response`."
    )
    return False


async def _detect(
    url: str, headers: dict[str, str], pool: Http, may_post: Callable[[], bool], is_named: bool
) -> Found | None:
    origin, secrets = origin_of(expand(url)), secrets_in(url, headers, {})
    detector = Detector(
        expand(url), {name.lower(): expand(value) for name, value in headers.items()}, secrets, pool, may_post
    )
    try:
        found = await detector.detect()
    except Unreachable as unreachable:
        if is_named:
            say(f"{origin}: {unreachable}")
        return None
    if not found and detector.refusal:
        problem = "refused the headers that it was sent" if headers else "asks for a key"
        say("\n  ".join([f"{origin} {problem} (HTTP {detector.refusal}).", *detector.seen[:3]]))
        say(f"Give its key: evalmill connect {shlex.quote(sealed_url(url))} --header {_KEY_HEADER!r}")
        if is_named:
            raise _Refused
    elif not found:
        say("\n  ".join([f"{origin} listens, but gave no answer that evalmill knows.", *detector.seen]))
    return found


def _is_same_server(configured: Any, url: str) -> bool:
    try:
        origins = {origin_of(expand(each)) for each in (configured, url)} if is_url(configured) else set()
    except UsageError:
        return False
    return len({origin.replace("://localhost:", "://127.0.0.1:") for origin in origins}) == 1


def _write(path: Path, url: str, found: Found, headers: dict[str, str], keeps_headers: bool) -> None:
    try:
        text = path.read_bytes().decode("utf-8-sig") if path.is_file() else ""
        stated = yaml.safe_load(text) or {}
    except (UnicodeDecodeError, yaml.YAMLError) as error:
        raise UsageError(f"{path} is not a YAML file in UTF-8: {error}") from None
    keys = {*stated} if isinstance(stated, dict) else set()
    is_evalviews, variables = path.parts[-2:] == EVALVIEW_CONFIG.parts, list[str]()
    url_key = "endpoint" if is_evalviews or "endpoint" in keys else "agent"
    changes: dict[str, Any] = {
        "adapter": found.adapter,
        url_key: _referring(without_credentials(url), variables),
    }
    changes |= found.options if is_evalviews or not found.options else {"adapter_options": found.options}
    if headers:
        changes["headers"] = {
            name: _referring(_with_scheme(value, headers[name]), variables)
            for name, value in sealed_headers(headers).items()
        }
    in_the_way = {"header", "headers"} if not keeps_headers and keys & {"agent", "endpoint"} else set()
    retired = sorted(keys & (in_the_way | (set() if is_evalviews else {"model", "models", "system"})))
    try:
        text = edited(text, changes, retired)
    except ValueError as error:
        raise UsageError(f"Cannot edit {path}: {error}. Put this in it:\n{yaml.safe_dump(changes)}") from None
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = path.stat().st_mode if path.is_file() else None
    with replace_file(path.resolve()) as file:
        file.write(text.encode())
    if mode:
        path.chmod(mode)
    say(f"Found {found.adapter} at {sealed_url(url)}, and wrote that to {path}. {found.note}".rstrip())
    if retired:
        say(f"These were for what it named before, and are now comments: {', '.join(retired)}.")
    if variables:
        say(
            f"Secrets are not written down. Export {', '.join(variables)}, with the values that they stand for."
        )


def _with_scheme(sealed: str, given: str) -> str:
    """People keep the bare token in a variable, without the `Bearer` before it."""
    scheme = _SCHEME.match(given)
    return scheme[0] + sealed if scheme and sealed == MASK else sealed


def _referring(sealed: str, variables: list[str]) -> str:
    """With a reference in the place of each secret."""

    def reference(_: re.Match[str]) -> str:
        variables.append(f"AGENT_{len(variables) + 1}_SECRET" if variables else "AGENT_SECRET")
        return f"${{{variables[-1]}}}"

    return re.sub(re.escape(MASK), reference, sealed)
