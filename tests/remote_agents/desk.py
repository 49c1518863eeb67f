"""A Remit service to be called over A2A, and the official client."""

import asyncio
from contextlib import asynccontextmanager
from typing import Annotated
from uuid import uuid4

import httpx
from a2a.client import ClientConfig, create_client
from a2a.helpers import new_data_part, new_text_part
from a2a.types import Message, Part, Role, SendMessageRequest, TaskState
from pydantic import AfterValidator

from remit import Agent, Escalate, System, tool, workflow
from remit.serving import Caller, app
from remit.testing import FunctionModel, ToolCall
from tests.remote_agents.sdk_agent import listening

CALLERS = {"acme": Caller("acme"), "boss": Caller("acme", name="dana", may_approve=True), "bolt": Caller("bolt")}


def authenticate(request):
    return CALLERS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


def headers_of(caller):
    return {"Authorization": f"Bearer {caller}"}


def not_thirteen(cents):
    """A rule that no schema shows."""
    if cents == 13:
        raise ValueError("that is unlucky")
    return cents


class Desk:
    """A message's first word says what its run does."""

    def __init__(self):
        self.goals, self.refunds, self.deadlines = [], [], []
        self.working, self.go_on = asyncio.Event(), asyncio.Event()

        @tool(approval=True)
        async def refund(cents: Annotated[int, AfterValidator(not_thirteen)]) -> str:
            self.refunds.append(cents)
            return f"Refunded {cents}."

        def reply(request):
            return ToolCall("refund", {"cents": 900}) if request.last_text == "refund" else f"So: {request.last_text}"

        async def note(contract):
            self.goals.append(contract.goal)
            self.deadlines.append(contract.deadline)

        async def linger():
            self.working.set()
            await self.go_on.wait()

        clerk = Agent("clerk", "A secret instruction.", tools=[refund], model=FunctionModel(reply))

        @workflow(members=[clerk], description="Settles refunds.")
        async def desk(ctx, contract):
            await ctx.step(note, contract, fingerprint=None)
            match contract.goal.split()[0]:
                case "ask":
                    return f"{(await ctx.ask('Name?')).text} of {(await ctx.ask('Town?')).text}"
                case "both":
                    return [each.text for each in await ctx.gather(ctx.ask("Name?"), ctx.ask("Town?"))]
                case "slow":
                    await ctx.step(linger, idempotent=True)
                case "nap":
                    await ctx.sleep(0.05)
                case "paid":
                    return await ctx.wait_for("paid")
                case "break":
                    raise OSError("db.internal refused")
                case "escalate":
                    raise Escalate("Too large a sum.", reason="limit")
                case "partly":
                    ctx.caveat("only the first page was read")
                case "files":
                    return [each.name for each in contract.attachments]
            return contract.input or await ctx.delegate(clerk, contract.goal)

        self.root = desk


@asynccontextmanager
async def serving(root, *, limits=None, **options):
    async with (
        System(root, **options) as system,
        listening(app(system, authenticate=authenticate, limits=limits)) as url,
    ):
        yield system, url


@asynccontextmanager
async def client_of(url, caller="acme", binding="JSONRPC", **config):
    async with httpx.AsyncClient(headers=headers_of(caller)) as http:
        yield await create_client(url, ClientConfig(httpx_client=http, supported_protocol_bindings=[binding], **config))


def message(*contents, id=None, **fields):
    parts = [
        each if isinstance(each, Part) else new_text_part(each) if isinstance(each, str) else new_data_part(each)
        for each in contents
    ]
    return SendMessageRequest(message=Message(message_id=id or uuid4().hex, role=Role.ROLE_USER, parts=parts, **fields))


def state(task):
    return TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()
