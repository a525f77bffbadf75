"""Tools from MCP servers."""

from evalmill.setup.mcp.servers import Servers

__all__ = ["Servers"]
