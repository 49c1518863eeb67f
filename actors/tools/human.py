"""The tool with which an agent asks a person."""

from remit.actors.core.context import Context
from remit.actors.tools.base import ToolError
from remit.actors.tools.function import tool


@tool(writes=(), replayed=True)
async def ask_human(ctx: Context, question: str) -> str:
    """Ask a person for something that you cannot find out yourself. The answer may take a long time."""
    answer = await ctx.ask(question)
    if answer.approve is False:
        raise ToolError(f"The person declined to answer. {answer.text or ''}".strip())
    return answer.text or ""
