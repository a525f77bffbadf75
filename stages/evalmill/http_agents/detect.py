"""Recognising what serves at an address: by GETs if they tell enough, and else by one test message."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import anyio

from evalmill._util.jsonio import encode
from evalmill.errors import TaskError
from evalmill.execute.replies.data import first, objects
from evalmill.http_agents.events import events_in
from evalmill.http_agents.langserve import is_schema, wants_input
from evalmill.http_agents.replies import read_reply
from evalmill.http_agents.server import OTHER_BODY
from evalmill.http_agents.streams import read_stream
from evalmill.models.decoding import NOT_JSON, decoded
from evalmill.models.faults import Unreachable, excerpt
from evalmill.models.http import Http

USUAL_PORTS = (8000, 2024, 3000, 8080, 5000, 8888, 7860)
TEST_MESSAGE = "This is a connection test. Reply with one word."

_USUAL_PATHS = (
    *("/api/chat", "/invoke", "/agent", "/agent/stream"),
    *("/api/unifiedchat", "/crew", "/api/agent", "/chat"),
)
_GRAPH_EVENT = re.compile(
    rb'^event: ?(values|updates)|^data: ?.{0,99}"(type": ?"(step|message|metadata)"|messages")', re.M
)
_CREWS_KEYS = ("tasks", "tasks_output", "crew_id", "crew", "kickoff_id")
_LOOK_S = 3.0
_PROBE = {
    **dict.fromkeys(("query", "message", "prompt"), TEST_MESSAGE),
    "messages": [{"role": "user", "content": TEST_MESSAGE}],
    "inputs": {"query": TEST_MESSAGE},
    "context": {},
}


class Detection(NamedTuple):
    """The settings that reach an agent, and a note for the user."""

    adapter: str
    path: str
    options: dict[str, Any]
    note: str = ""


@dataclass
class Detector:
    """Probes one address."""

    url: str
    headers: dict[str, str]
    secrets: list[str]
    pool: Http
    may_post: Callable[[], bool]
    seen: list[str] = field(default_factory=list)
    """What came back that was not an agent's answer."""
    refusal: int | None = None
    """The status with which the server asked for a key."""

    async def detect(self) -> Detection | None:
        """Return what serves there, if it is recognised. Raises Unreachable if nothing listens."""
        path = urlsplit(self.url).path.rstrip("/")
        for recognise in (self._langgraph, self._langserve, self._hosted_crew):
            if found := await recognise(path):
                return found
        listed = first(await self._get(f"{path}/openapi.json"), "paths")
        routes = (
            [route for route in listed if first(listed[route], "post")] if isinstance(listed, dict) else []
        )
        chains = [route for route in routes if route.endswith("/invoke") and "{" not in route]
        for route in chains or ([] if path else ["/agent/invoke"]):
            if found := await self._langserve(path + route):
                return found._replace(note=f"Its chains: {', '.join(chains)}." if len(chains) > 1 else "")
        if path:
            candidates = [urlsplit(self.url).path]
        else:  # Never to a route whose name does not say that it takes a message.
            candidates = [route for route in routes if route.endswith(_USUAL_PATHS)] or [*_USUAL_PATHS, "/"]
        for candidate in candidates if self.may_post() else ():
            if found := await self._try(candidate):
                return found
        return None

    async def _langgraph(self, path: str) -> Detection | None:
        base = path.removesuffix("/threads").removesuffix("/ok").removesuffix("/info")
        is_up = first(await self._get(f"{base}/ok"), "ok") is True
        if not (is_up and isinstance(await self._get(f"{base}/info"), dict)):
            return None
        listed = decoded((await self._send(f"{base}/assistants/search", {}))[1]) if self.may_post() else []
        graphs = sorted({str(assistant.get("graph_id")) for assistant in objects(listed)})
        chosen = "agent" if "agent" in graphs or not graphs else graphs[0]
        note = f"Its graphs: {', '.join(graphs)}. `assistant_id` chooses one." if len(graphs) > 1 else ""
        return Detection("langgraph", base, {"assistant_id": chosen} if graphs or base else {}, note)

    async def _langserve(self, path: str) -> Detection | None:
        base = path.removesuffix("/invoke").removesuffix("/stream")
        if not is_schema(await self._get(f"{base}/input_schema")):
            return None
        return Detection("langserve", path if path != base else f"{base}/invoke", {})

    async def _hosted_crew(self, path: str) -> Detection | None:
        base = path.removesuffix("/kickoff")
        names = first(await self._get(f"{base}/inputs"), "inputs")
        if not isinstance(names, list):
            return None
        note = f"The crew takes {', '.join(map(str, names))}: set `input_key`; a case's `context` fills the rest."
        options = {"input_key": str(names[0])} if len(names) == 1 else {}
        return Detection("crewai", f"{base}/kickoff", options, note if len(names) > 1 else "")

    async def _try(self, path: str) -> Detection | None:
        status, content = await self._send(path, _PROBE)
        options: dict[str, Any] = {}
        if status == 422 and wants_input(content):
            return Detection("langserve", path, {})
        if status == 422 and (name := _missing_field(content)):
            options["request"] = {name: "{{query}}"}
            status, content = await self._send(path, {name: TEST_MESSAGE})
        shown = excerpt(content.decode(errors="replace"), self.secrets)
        if not 200 <= status < 300:
            self.refusal = status if status in (401, 403) else self.refusal
            if status not in (404, 405, 501):
                self.seen.append(f"POST {path}: {f'HTTP {status}: ' if status else ''}{shown}")
            self.seen += [OTHER_BODY] if status in (400, 422) else []
            return None
        try:
            if found := await _recognised(path, content):
                return found._replace(options=found.options | options)
        except TaskError as error:
            shown = excerpt(error.message, self.secrets)
        self.seen.append(f"POST {path}: {shown}")
        return None

    async def _get(self, path: str) -> Any:
        with anyio.move_on_after(_LOOK_S):
            status, content = await self._send(path)
            if status in (401, 403) and not self.seen:
                self.seen.append(f"GET {path}: HTTP {status}")
            return decoded(content) if status == 200 else None
        return None

    async def _send(self, path: str, body: Any = None) -> tuple[int, bytes]:
        """POST the body, or else GET. The status is 0 if no reply came."""
        method, data = ("GET", None) if body is None else ("POST", encode(body))
        url = urlsplit(self.url)._replace(path=path).geturl()
        headers = {"content-type": "application/json"} | self.headers
        try:
            response, content = await self.pool.send(method, url, headers, data)
        except Unreachable:
            raise
        except TaskError as error:
            return 0, error.message.encode()
        return response.status, content


async def _recognised(path: str, content: bytes) -> Detection | None:
    """Recognise an agent by its reply to the test message. Raises what the likeliest adapter would."""
    reply = decoded(content)
    if isinstance(reply, dict) and not reply.keys().isdisjoint(_CREWS_KEYS):
        return Detection("crewai", path, {})
    if isinstance(reply, dict) and "type" not in reply:
        read_reply(reply, TEST_MESSAGE)
        is_graph = reply.keys() & {"messages", "thread_id", "intermediate_steps"}
        return Detection(
            "crewai" if path.endswith("/crew") else "langgraph" if is_graph else "http", path, {}
        )
    if reply is not NOT_JSON and not isinstance(reply, dict):
        return None
    await read_stream(events_in(content), TEST_MESSAGE, None)
    if _GRAPH_EVENT.search(content):
        return Detection("langgraph", path, {"streaming": True})
    return Detection("streaming", path, {})


def _missing_field(refusal: bytes) -> str | None:
    """The one field of the body for want of which FastAPI refused a request."""
    match first(decoded(refusal), "detail"):
        case [{"type": "missing", "loc": ["body", str(name)]}]:
            return name
    return None
