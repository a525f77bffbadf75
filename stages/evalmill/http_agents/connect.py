"""`connect`: finding an agent, and writing down how to reach it."""

import re
import shlex
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import yaml

from evalmill import registry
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
from evalmill.config.project import OWN_CONFIGS, options_in
from evalmill.config.yaml_edit import edited
from evalmill.errors import UsageError
from evalmill.http_agents.detect import USUAL_PORTS, Detection, Detector
from evalmill.models.faults import Unreachable
from evalmill.models.http import Http
from evalmill_pipeline.checkpoint.files import replace_file

_ANSWER_S = 120.0
_KEY_HEADER = "Authorization: Bearer ${AGENT_TOKEN}"
_SCHEME = re.compile(r"(bearer|basic|token|key) ", re.I)


async def connect(
    url: str | None,
    ports: Sequence[int],
    headers: Sequence[str],
    config: str | None,
    confirm: Callable[[str], bool],
) -> bool:
    """Find an agent and write its config, or return False. `confirm` is asked before a POST to a local port."""
    evalview = registry.load("formats", "evalview_config")
    path = Path(config or next(filter(Path.is_file, [*OWN_CONFIGS, evalview.CONFIG]), OWN_CONFIGS[0]))
    known, given = options_in(path) if path.is_file() else {}, parse_headers(headers)
    if not url and given:
        raise UsageError("Headers go only to a server that you name. Give its URL.")
    local = [f"http://127.0.0.1:{port}" for port in ports or USUAL_PORTS]
    addresses = [url if is_url(url) else f"http://{url}"] if url else local
    pool = Http(_ANSWER_S)
    try:
        for address in addresses:
            is_same = _is_same_server(known.get("agent"), address)
            sent = (known.get("headers", {}) if is_same else {}) | given
            may_post = cache(partial(confirm, address)) if not url else lambda: True
            expanded = {name.lower(): expand(value) for name, value in sent.items()}
            detector = Detector(expand(address), expanded, secrets_in(address, sent, {}), pool, may_post)
            if found := await _detect(detector, address, is_named=bool(url)):
                _write(path, with_path(address, found.path), found, given, keeps_headers=is_same)
                return True
            if url and detector.refusal:  # The agent is there, and wants a key.
                return False
    finally:
        await pool.close()
    say(
        "No agent was recognised. If it is not running, start it; if it is, give its full URL, as in "
        "evalmill connect http://localhost:8000/PATH, or describe its API with the adapter options "
        "`request` and `response`."
    )
    return False


async def _detect(detector: Detector, url: str, is_named: bool) -> Detection | None:
    """Run the detector, and say why if it finds nothing."""
    origin = origin_of(detector.url)
    try:
        found = await detector.detect()
    except Unreachable as unreachable:
        if is_named:
            say(f"{origin}: {unreachable}")
        return None
    if not found and detector.refusal:
        problem = "refused the headers that it was sent" if detector.headers else "asks for a key"
        say("\n  ".join([f"{origin} {problem} (HTTP {detector.refusal}).", *detector.seen[:3]]))
        say(f"Give its key: evalmill connect {shlex.quote(sealed_url(url))} --header {_KEY_HEADER!r}")
    elif not found:
        say("\n  ".join([f"{origin} listens, but gave no answer that evalmill knows.", *detector.seen]))
    return found


def _is_same_server(configured: Any, url: str) -> bool:
    try:
        origins = {origin_of(expand(each)) for each in (configured, url)} if is_url(configured) else set()
    except UsageError:
        return False
    return len({origin.replace("://localhost:", "://127.0.0.1:") for origin in origins}) == 1


def _write(path: Path, url: str, found: Detection, headers: dict[str, str], keeps_headers: bool) -> None:
    try:
        text = path.read_bytes().decode("utf-8-sig") if path.is_file() else ""
        stated = yaml.safe_load(text) or {}
    except (UnicodeDecodeError, yaml.YAMLError) as error:
        raise UsageError(f"{path} is not a YAML file in UTF-8: {error}") from None
    keys = {*stated} if isinstance(stated, dict) else set()
    is_evalviews, variables = registry.load("formats", "evalview_config").is_config(path), list[str]()
    url_key = "endpoint" if is_evalviews or "endpoint" in keys else "agent"
    referring = _referring(without_credentials(url), variables)
    changes: dict[str, Any] = {"adapter": found.adapter, url_key: referring}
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
    """Keep a `Bearer` outside the mask, since people hold the bare token in a variable."""
    scheme = _SCHEME.match(given)
    return scheme[0] + sealed if scheme and sealed == MASK else sealed


def _referring(sealed: str, variables: list[str]) -> str:
    """Put a reference in the place of each secret, and add its name to `variables`."""

    def reference(_: re.Match[str]) -> str:
        variables.append(f"AGENT_{len(variables) + 1}_SECRET" if variables else "AGENT_SECRET")
        return f"${{{variables[-1]}}}"

    return re.sub(re.escape(MASK), reference, sealed)
