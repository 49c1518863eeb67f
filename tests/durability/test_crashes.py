"""A workflow that races, times out, retries, runs out of budget and is steered, resumed from after each record."""

import asyncio
from collections import Counter

from pydantic import BaseModel

from remit import Agent, Budget, MemoryStore, System, TaskFailed, Worker, Workflow
from remit.actors.journal.encoding import pack_alone, unpack_alone
from remit.actors.journal.store import Log
from remit.testing import FunctionModel, ToolCall


class Tape(MemoryStore):
    """Notes all that is written, to any log, in order. A crash leaves a prefix of that."""

    def __init__(self):
        super().__init__()
        self.written = []

    async def claim(self, shelf, id):
        return Taped(await super().claim(shelf, id), shelf, id, self.written)

    async def after(self, count):
        store = MemoryStore()
        for shelf, id, method, item in self.written[:count]:
            log = await store.claim(shelf, id)
            getattr(log, method)(unpack_alone(item) if method == "append" else item)
            await log.release()
        return store


class Taped(Log):
    def __init__(self, log, shelf, id, written):
        self.log, self.records, self.key, self.written = log, log.records, (shelf, id), written

    def append(self, record):
        self.written.append((*self.key, "append", pack_alone(record)))
        self.log.append(record)

    def describe(self, entry):
        self.written.append((*self.key, "describe", entry))
        self.log.describe(entry)

    async def flush(self):
        await self.log.flush()

    async def release(self):
        await self.log.release()


class Report(BaseModel):
    parts: list[str]


class Gauntlet(Workflow):
    async def handle(self, ctx, contract):
        async with ctx.branches() as race:
            race.start(ctx.delegate(self.stuck, "race"))
            race.start(ctx.delegate(self.quick, "race"))
            parts = [(await race.next()).result()]
        parts.append((await ctx.attempt(self.stuck, "wait", timeout=0.002)).failure.kind)
        parts.append(await ctx.delegate(self.flaky, "try"))
        try:
            await ctx.delegate(self.spinner, "spin", budget=Budget(model_calls=2), history=False)
        except TaskFailed as error:
            parts.append(error.outcome.failure.kind)
        parts.append((await ctx.ask("Go on?")).text)
        parts.append(await ctx.delegate(self.writer, contract.goal))
        return Report(parts=parts)


def build(journal, effects):
    async def stuck(contract):
        await asyncio.Event().wait()

    async def quick(contract):
        return contract.goal

    async def flaky(contract, ctx):
        effects[ctx.key] += 1
        if ".r1" not in contract.task_id:
            raise ConnectionError
        return contract.goal

    async def spin(ctx) -> str:
        effects[ctx.key] += 1
        return "again"

    async def reply(request):
        effects[request.run_id, "model"] += 1
        if request.agent == "spinner":
            return ToolCall("spin")
        return "|".join(turn["content"][-1]["text"] for turn in request.messages if turn["role"] == "user")

    gauntlet = Gauntlet(
        "gauntlet",
        stuck=Worker("stuck", stuck, idempotent=True),
        quick=Worker("quick", quick, idempotent=True),
        flaky=Worker("flaky", flaky, retries=1),
        spinner=Agent("spinner", tools=[spin]),
        writer=Agent("writer"),
        output=Report,
    )
    return System(gauntlet, model=FunctionModel(reply), journal=journal)


async def finish(system, id):
    """Send a message, or join it; steer it once; answer what it asks. Gives the outcome and the steps in doubt."""
    run, doubted = system.start(id, run_id=id, conversation="c"), set()
    outcome = await run
    while outcome.status == "waiting":
        question = outcome.waiting[0]
        if question.kind == "unknown_effect":
            doubted.add(question.id.rpartition(".u")[0])
            outcome = await system.answer(question.id, approve=True)
            continue
        if not any(event.kind == "steered" for event in await system.journal.events(id)):
            await run.steer(f"steer {id}")
        outcome = await system.answer(question.id, text="yes")
    return outcome, doubted


async def test_a_crash_after_any_record_changes_nothing():
    tape, first_effects = Tape(), Counter()
    async with build(tape, first_effects) as system:
        expected = [(await finish(system, id))[0] for id in ("one", "two")]
    assert expected[1].output == Report(
        parts=["race", "timeout", "try", "budget", "yes", "one|steer one|two|steer two"]
    )
    doubts = 0
    for count in range(len(tape.written) + 1):
        store, effects = await tape.after(count), Counter()
        before = {id: await store.read("run", id) for id in ("one", "two")}
        async with build(store, effects) as system:
            for (id, records), wanted in zip(before.items(), expected, strict=True):
                outcome, doubted = await finish(system, id)
                # A call that the crash cut off has used up its place in the spinner's budget.
                lost = int(bool(records) and (records[-1].kind, records[-1].actor) == ("called", "spinner"))
                assert (outcome.output, outcome.usage.model_calls) == (wanted.output, 3 - lost), count
                assert lost or outcome.usage == wanted.usage, count
                started = {f"{id}:{record.step}" for record in records if record.kind == "intent"}
                assert started & effects.keys() == doubted, count
                replies = sum(record.kind == "model" for record in records)
                assert effects.pop((id, "model"), 0) == 3 - lost - replies, count
                doubts += len(doubted)
            assert {entry.status for entry in await system.journal.runs()} == {"completed"}, count
        assert set(effects.values()) <= {1}, count
    assert doubts == 8
