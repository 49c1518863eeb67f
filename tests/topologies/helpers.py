import asyncio

from remit import System, Worker
from remit.testing import FunctionModel, ScriptedModel


async def run(root, goal="Go.", model=None, **options):
    async with System(root, model=model or FunctionModel(unexpected)) as system:
        return await system.run(goal, **options)


async def scripted(root, replies, goal="Go.", **options):
    """The outcome, and what each agent was told in each call."""
    with ScriptedModel(replies) as model:
        outcome = await run(root, goal, model, **options)
    told = {}
    for request in model.requests:
        told.setdefault(request.agent, []).append(request.last_text)
    return outcome, told


async def unexpected(request):
    raise AssertionError(f"{request.agent} called the model")


def giving(name, value, **options):
    """A worker that returns `value`, or raises it."""

    async def give(contract):
        if isinstance(value, Exception):
            raise value
        return value

    return Worker(name, give, idempotent=True, **options)


def stuck(name):
    async def wait(contract):
        await asyncio.Event().wait()

    return Worker(name, wait, idempotent=True)
