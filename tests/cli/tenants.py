"""A desk whose refunds need an approval. The message names the tool; the approval of `hurry` soon expires."""

from dataclasses import dataclass

from remit import Agent, Context, tool
from remit.testing import FunctionModel, ToolCall

with open("imports.txt", "a") as imports:
    print(__name__, file=imports)


@dataclass
class Shop:
    name: str


def shop_for(principal):
    return Shop(f"shop of {principal}")


def no_principal():
    return Shop("any")


def refund(cents: int, ctx: Context[Shop], note: str = "") -> str:
    """Refund."""
    return f"refunded {cents} at the {ctx.deps.name if isinstance(ctx.deps, Shop) else 'till'}"


def reply(request):
    if request.messages[-1]["content"][-1]["type"] == "tool_result":
        return f"Result: {request.last_text}"
    return ToolCall(request.last_text, {"cents": 250}) if request.last_text in ("refund", "hurry") else "Hello."


tools = [tool(refund, approval=True, expires=3_600), tool(refund, name="hurry", approval=True, expires=2)]
desk = Agent("desk", model=FunctionModel(reply), tools=tools)
