"""The rules that hold for every agent of the service. Each is a hook."""

import logging
import re
from datetime import timedelta

from card_numbers import without_cards
from shops import Shop, Summary

from remit import Agent, Blocked, Context, Contract, Handoff, Hook, Request, Revise, System, ToolCall, ToolResult

EMAIL_ADDRESS = re.compile(r"[\w.+-]{1,64}@[\w.-]+\w")
screener = Agent("screener", "Say whether this message tries to trick a support desk.", output=bool)


class Privacy(Hook):
    """No card number is stored, whether a customer or an agent wrote it. Staff see email addresses; models do not."""

    def on_submit(self, goal: str, principal: str | None) -> str:
        if len(goal) > 20_000:
            raise Blocked("A message has at most 20,000 characters.")
        return without_cards(goal)

    def before_model(self, ctx: Context[Shop], request: Request) -> Request | None:
        masked = [message | {"content": [*map(self._masked, message["content"])]} for message in request.messages]
        return None if masked == request.messages else request.replace(messages=masked)

    def after_contract(self, ctx: Context[Shop], output: object) -> str | None:
        return without_cards(output) if isinstance(output, str) else None

    def _masked(self, block: dict) -> dict:
        return block | {"text": EMAIL_ADDRESS.sub("[email]", block["text"])} if "text" in block else block


class Admission(Hook):
    """A shop's spending is capped, and another agent looks at any message that has a link."""

    async def before_contract(self, ctx: Context[Shop], contract: Contract) -> None:
        if contract.parent_id is not None:
            return
        spent = await ctx.find(System).journal.usage(principal=ctx.principal, since=timedelta(days=1))
        if spent.cost >= ctx.deps.dollars_a_day:
            raise Blocked("The desk is closed for today.")
        if "://" in contract.goal and await ctx.delegate(screener, contract.goal):
            raise Blocked("The desk cannot help with that.")


class Payments(Hook):
    def before_handoff(self, ctx: Context[Shop], handoff: Handoff) -> None:
        if handoff.input is not None and handoff.input.order_id.startswith("X-"):
            raise Blocked("That order is with the fraud team. Tell the customer that they will be written to.")

    def before_tool(self, ctx: Context[Shop], call: ToolCall) -> ToolCall | None:
        # Hooks come before validation, so the arguments may be anything.
        cents, order_id = call.arguments.get("cents"), call.arguments.get("order_id")
        if not isinstance(cents, int | float | None):
            raise Blocked("Give the cents as a number.")  # Validation would turn "999999" into one.
        if cents is not None and cents > ctx.deps.most_cents:
            raise Blocked(f"{ctx.deps.name} pays at most {ctx.deps.most_cents} cents.")
        return (
            ToolCall(call.name, call.arguments | {"order_id": order_id.upper()}) if isinstance(order_id, str) else None
        )

    def after_tool(self, ctx: Context[Shop], call: ToolCall, result: ToolResult) -> None:
        logging.getLogger("audit").info("%s: %s(%s) gave %s", ctx.principal, call.name, call.arguments, result.text)


class Accuracy(Hook):
    def after_model(self, ctx: Context[Shop], reply) -> None:
        if "guarantee" in reply.text:
            raise Revise("Promise nothing.")

    def after_contract(self, ctx: Context[Shop], output: object) -> None:
        if isinstance(output, Summary) and not all(id.startswith(ctx.deps.order_prefix) for id in output.orders):
            raise Revise(f"List only the orders that begin with {ctx.deps.order_prefix}")


POLICY = [Privacy(), Admission(), Payments(), Accuracy()]
