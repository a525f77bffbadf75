"""An MCP server for tests, on the real SDK: `mcp_server.py [--stubborn] [--sse] [--port N]`.

It notes its processes in pids/.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import anyio
from mcp.server.mcpserver import Image, MCPServer
from mcp.types import CallToolResult, TextContent

PAGE = 2


async def in_pages(ctx, call_next):
    answer = await call_next(ctx)
    if ctx.method != "tools/list":
        return answer
    start = int((ctx.params or {}).get("cursor") or 0)
    more = {"nextCursor": str(start + PAGE)} if start + PAGE < len(answer["tools"]) else {}
    return answer | {"tools": answer["tools"][start : start + PAGE]} | more


server = MCPServer("test", middleware=[in_pages])
counted = []


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def count() -> int:
    counted.append(1)
    return len(counted)


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool(name="env.read")
def read_variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def picture() -> Image:
    return Image(data=b"\x89PNG" * 1000, format="png")


@server.tool()
async def silent() -> str:
    Path("silent").touch()
    await anyio.sleep_forever()


@server.tool()
async def stall() -> None:
    time.sleep(300)  # Blocks the whole server.


@server.tool()
def die() -> str:
    os._exit(1)


def note(process_id):
    Path("pids").mkdir(exist_ok=True)
    Path("pids", str(process_id)).touch()


def serve_http(port):
    import uvicorn
    from starlette.responses import PlainTextResponse

    app = server.sse_app() if "--sse" in sys.argv else server.streamable_http_app()

    async def guarded(scope, receive, send):
        if (
            scope["type"] == "http"
            and dict(scope["headers"]).get(b"authorization") != b"Bearer pass-4815162342"
        ):
            return await PlainTextResponse("No", 401)(scope, receive, send)
        if scope["type"] == "http" and Path("outage").exists():
            return await PlainTextResponse("Down", 503)(scope, receive, send)
        return await app(scope, receive, send)

    uvicorn.run(guarded, host="127.0.0.1", port=port, log_level="error")


def echo(texts: list[str], data: dict, is_error: bool = False) -> CallToolResult:
    content = [TextContent(type="text", text=text) for text in texts]
    return CallToolResult(content=content, structured_content=data, is_error=is_error)


if __name__ == "__main__":
    if "--echo" in sys.argv:
        server.tool()(echo)
    note(os.getpid())
    time.sleep(3.5 if Path("slow").exists() else 0)
    if "--port" in sys.argv:
        serve_http(int(sys.argv[-1]))
    elif "--stubborn" in sys.argv:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        note(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"]).pid)
        try:
            server.run()
        finally:
            time.sleep(300)
    else:
        server.run()
