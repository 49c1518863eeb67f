"""A handler that asks for an approval of its own. The message `open` lets it be edited."""

from remit import workflow


@workflow
async def gate(ctx, contract):
    parameters = {"properties": {"cents": {"type": "integer"}}} if contract.goal == "open" else None
    answer = await ctx.ask("Pay?", kind="approval", arguments={"cents": 250}, parameters=parameters)
    return f"paid {answer.arguments}"
