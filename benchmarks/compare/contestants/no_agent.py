"""Remit with a plain handler in each agent's place. It shows what contracts and records cost, and is no peer."""

from benchmarks.compare.contestants.remit import runner
from benchmarks.compare.job import Job, Run
from remit import Handoff, workflow
from remit.topologies import Chain, Parallel, Peers


def replying(job: Job) -> list:
    async def reply(ctx, contract):
        return await job.areply(contract.goal)

    return [workflow(name=name)(reply) for name in job.names]


async def chain(job: Job) -> Run:
    return await runner(job, Chain("chain", replying(job)), None)


async def fan_out(job: Job) -> Run:
    return await runner(job, Parallel("fan", replying(job)), None)


async def handoffs(job: Job) -> Run:
    async def decide(ctx, contract):
        target = job.route(contract.receiver)
        return Handoff(target=target, reason="Yours.") if target else job.final

    peers = [workflow(name=name)(decide) for name in job.names]
    edges = {name: [target] for name, target in job.successor.items()}
    line = Peers("line", peers, allowed_handoffs=edges, max_handoff_depth=len(edges), final_owner=job.names[-1:])
    return await runner(job, line, None)


async def tool_loop(job: Job) -> Run:
    lookup = job.async_lookup()

    @workflow
    async def reader(ctx, contract):
        text = contract.goal
        while page := job.next_page(text):
            text = await ctx.step(lookup, page, fingerprint=None)
        return job.final

    return await runner(job, reader, None)
