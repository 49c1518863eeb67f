"""An MCP server that leaves its process id in `started`, in the folder where it runs."""

import os
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("notes", log_level=None)


@server.tool()
def variable(name: str) -> str:
    """Read a variable."""
    return os.environ.get(name, "unset")


@server.tool()
def erase() -> str:
    """Erase the notes."""
    return "erased"


@server.resource("notes://today")
def today() -> str:
    return "Buy milk."


if __name__ == "__main__":
    Path("started").write_text(str(os.getpid()))
    server.run("stdio")
