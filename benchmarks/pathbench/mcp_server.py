"""The tool `add`, served on standard input and output."""

from mcp.server.mcpserver import MCPServer

from pathbench.subjects import add

server = MCPServer("sums", log_level="ERROR")
server.tool()(add)
server.run()
