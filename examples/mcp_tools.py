"""An agent uses an MCP server, and the server's own question goes to a person.

This file is also the server: with --serve it speaks MCP on stdio. Remove `model=` to use Claude.
"""

import asyncio
import sys
from typing import Annotated

from pydantic import BaseModel

from remit import Agent, McpServer, System
from remit.testing import FunctionModel, ToolCall


class Seats(BaseModel):
    seats: int


def serve() -> None:
    from mcp.server.mcpserver import Elicit, MCPServer, Resolve

    server = MCPServer("box office", instructions="Shows start at eight.", log_level=None)

    def how_many(show: str) -> Elicit[Seats]:
        return Elicit(f"How many seats for {show}?", Seats)

    @server.tool()
    def book(show: str, wanted: Annotated[Seats, Resolve(how_many)]) -> str:
        """Book seats for a show."""
        return f"Booked {wanted.seats} seats for {show}."

    server.run("stdio")


def reply(request):
    return ToolCall("box__book", {"show": "Hamlet"}) if len(request.messages) == 1 else request.last_text


async def main() -> None:
    box = McpServer("box", command=sys.executable, args=[__file__, "--serve"])
    clerk = Agent("clerk", "Book what the customer asks for.", mcp=[box])
    async with System(clerk, model=FunctionModel(reply)) as system:
        outcome = await system.run("Tickets for Hamlet, please.")
        while outcome.status == "waiting":
            print(outcome.waiting[0].prompt)
            outcome = await system.answer(outcome.waiting[0].id, text="2")
        print(outcome.output)


if __name__ == "__main__":
    serve() if "--serve" in sys.argv else asyncio.run(main())
