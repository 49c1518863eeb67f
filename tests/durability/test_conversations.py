import asyncio
import contextvars
import time

import pytest

from remit import Busy, MemoryStore, Overloaded, System, workflow
from remit.actors.journal.encoding import LogCodec
from remit.testing import FunctionModel
from tests.durability.helpers import Shop, image_of, ticks


async def test_messages_sent_together_keep_their_order(shop, journal):
    delays = iter([0.02])

    def deps(principal):
        time.sleep(next(delays, 0))

    async with shop.system(journal, deps=deps) as system:
        runs = [system.start(str(n), conversation="c") for n in range(50)]
        assert (await runs[-1]).output == "|".join(map(str, range(50)))


async def test_of_two_that_reject_one_is_admitted(shop, journal):
    async with shop.system(journal, deps=lambda principal: "db") as system:
        first, second = (system.start("slow", conversation="c", if_busy="reject") for _ in range(2))
        with pytest.raises(Busy, match=first.id):
            await second
        shop.gate.set()
        assert (await first).ok and len(await system.journal.runs()) == 1


async def test_an_interruption_cancels_all_before_it(shop, journal):
    async with shop.system(journal) as system:
        earlier = [system.start(text, conversation="c") for text in ("slow", "queued")]
        await shop.entered.wait()
        assert (await system.run("now", conversation="c", if_busy="interrupt")).output == "slow|now"
        assert [(await run).status for run in earlier] == ["cancelled"] * 2
        assert [message for message, _ in await system.journal.turns("c")] == ["slow", "queued", "now"]
        await system.journal.rewind("c", turns=1)
        assert await system.journal.messages("c") == [{"role": "user", "content": "slow"}]


async def test_a_waiting_conversation_names_its_questions_or_is_interrupted(shop, journal):
    async with shop.system(journal) as system:
        waiting = await system.run("pay a", conversation="c")
        with pytest.raises(Busy, match=waiting.waiting[0].id):
            await system.run("hello", conversation="c")
        assert (await system.run("never mind", conversation="c", if_busy="interrupt")).output == "pay a|never mind"
        assert (await system.resume(waiting.run_id)).status == "cancelled" and not shop.paid


async def queue_behind_a_question(shop, system):
    runs = [system.start(text, conversation="c") for text in ("slow pay a", "second", "third")]
    await runs[-1].accepted()
    shop.gate.set()
    return runs


async def until_idle(system):
    while system.snapshot().live_runs:
        await asyncio.sleep(0.001)


async def test_messages_behind_a_run_that_parks_go_on_by_themselves(shop, path):
    async with shop.system(path) as system:
        first, *behind = [await run for run in await queue_behind_a_question(shop, system)]
        assert [outcome.waiting for outcome in behind] == [first.waiting] * 2
        assert [entry.status for entry in await system.journal.runs()] == ["queued", "queued", "waiting"]
    async with shop.system(path) as system:
        await system.answer(first.waiting[0].id, approve=True)
        await until_idle(system)
        assert (await system.journal.outcome(behind[-1].run_id)).output == "slow pay a|second|third"


@pytest.mark.parametrize("delay", range(12))
async def test_an_answer_that_races_the_parking_of_the_queue(shop, journal, delay):
    async with shop.system(journal) as system:
        first, _, third = await queue_behind_a_question(shop, system)
        [question] = (await first).waiting
        await ticks(delay)
        await system.answer(question.id, approve=True)
        await until_idle(system)
        assert (await system.journal.outcome(third.id)).output == "slow pay a|second|third"


async def test_a_queue_that_shutdown_left_behind_is_recovered(shop, path):
    async def never_answer_the_second(request):
        return await (asyncio.Future() if request.last_text == "second" else shop.reply(request))

    async with System(shop.agent, model=FunctionModel(never_answer_the_second), journal=path, drain=0.2) as system:
        first, *_ = [await run for run in await queue_behind_a_question(shop, system)]
        await system.start_answer(first.waiting[0].id, approve=True)
    image = image_of(path)
    async with shop.system(path) as system:
        assert [(await run).output for run in await system.recover()][-1] == "slow pay a|second|third"
    async with shop.system(image) as system:
        assert (await system.run("fourth", conversation="c")).output == "slow pay a|second|third|fourth"


async def died_in(path, **options):
    shop = Shop()
    async with shop.system(path, drain=0) as system:
        run = system.start("slow", conversation="c", **options)
        await shop.entered.wait()
        return run.id, image_of(path)


async def test_a_message_resumes_the_dead_run_before_it(shop, path):
    _, image = await died_in(path)
    shop.gate.set()
    async with shop.system(image) as system:
        assert (await system.run("next", conversation="c")).output == "slow|next"


async def test_a_deleted_run_holds_nothing_up(shop, path):
    id, image = await died_in(path)
    async with shop.system(image) as system:
        await system.journal.delete_run(id)
        assert (await system.run("next", conversation="c", if_busy="reject")).output == "next"


async def test_a_message_behind_a_run_that_cannot_resume_fails_for_good(shop, path):
    id, image = await died_in(path, deps="db")
    shop.gate.set()
    async with shop.system(image) as system:
        refused = await system.run("next", conversation="c")
        assert refused.status == "failed" and f"run {id} had deps" in refused.error
        await system.resume(id, deps="db")
        assert (await system.run("again", conversation="c")).output == "slow|again"


async def test_a_woken_run_gets_no_context_variable_of_the_waker():
    tenant, seen = contextvars.ContextVar("tenant", default=None), []

    @workflow
    async def desk(ctx, contract):
        await (ctx.ask("?") if contract.goal == "ask" else ctx.step(lambda: seen.append(tenant.get())))

    async with System(desk) as system:
        first, _ = await asyncio.gather(*(system.run(goal, conversation="c") for goal in ("ask", "look")))
        tenant.set("the approver")
        await system.answer(first.waiting[0].id, text="yes")
        await until_idle(system)
    assert seen == [None]


async def test_a_message_that_comes_as_a_turn_is_saved_keeps_its_history(shop, path):
    async with shop.system(path) as system:
        runs = []
        for number in range(60):
            runs.append(system.start(str(number), conversation="c"))
            await asyncio.sleep(0.0001 * number)
        assert (await runs[-1]).output == "|".join(map(str, range(60)))
    async with shop.system(path) as system:
        assert (await system.run("60", conversation="c")).output == "|".join(map(str, range(61)))


async def test_steering_reaches_the_owner_and_is_kept(shop, journal):
    async with shop.system(journal) as system:
        run = system.start("slow", conversation="c")
        await shop.entered.wait()
        await run.steer("be brief")
        shop.gate.set()
        assert (await run).output == "slow|be brief"


@workflow
async def counter(ctx, contract):
    ctx.history.entries.append(contract.goal)
    return len(ctx.history.entries)


async def test_a_long_conversation_is_read_once_and_grows_linearly(path, monkeypatch):
    read, decode, sizes = [], LogCodec.decode, []
    monkeypatch.setattr(LogCodec, "decode", lambda *given: read.extend(records := decode(*given)) or records)
    for half in range(2):
        async with System(counter, journal=path) as system:
            for turn in range(200):
                assert (await system.run("hello", conversation="c")).output == 200 * half + turn + 1
        sizes.append(path.stat().st_size)
    assert len(read) < 400 * 4 and sizes[1] < 2.1 * sizes[0]


async def test_two_systems_take_turns_in_a_conversation(path):
    async with System(counter, journal=path) as one, System(counter, journal=path) as other:
        assert [(await system.run("hi", conversation="c")).output for system in (one, other, one)] == [1, 2, 3]
        await other.journal.delete_conversation("c")
        for _ in range(5):
            await other.run("anew", conversation="c")
        await one.run("last", conversation="c")
        assert await one.journal.histories("c") == {"counter": ["anew"] * 5 + ["last"]}
        assert (await one.run("more", conversation="c")).output == 7


async def test_a_history_that_cannot_be_stored_fails_only_its_run(path):
    @workflow
    async def hoarder(ctx, contract):
        ctx.history.entries.append(object() if contract.goal == "bad" else contract.goal)

    async with System(hoarder, journal=path) as system:
        assert "cannot be journaled" in (await system.run("bad", conversation="c")).error
        assert (await system.run("good", conversation="c")).ok
        assert await system.journal.histories("c") == {"hoarder": ["good"]}


async def test_without_a_journal_conversations_are_refused_not_dropped():
    async with System(counter, journal=MemoryStore(conversations=300)) as system:
        for number in range(300):
            await system.run("hi", conversation=str(number))
        with pytest.raises(Overloaded, match="300 conversations"):
            await system.run("hi", conversation="one more")
        assert (await system.run("hi", conversation="0")).output == 2


async def test_prune_spares_what_is_unfinished(shop, journal):
    async with shop.system(journal) as system:
        await system.run("hello", conversation="old")
        await system.journal.fork("old", "copy")
        assert (await system.run("more", conversation="copy")).output == "hello|more"
        waiting = await system.run("pay a", conversation="open")
        assert await system.journal.prune(3600, conversations=True) == 0
        assert await system.journal.prune(0, conversations=True) == 4
        assert [entry.id for entry in await system.journal.conversations()] == ["open"]
        assert (await system.answer(waiting.waiting[0].id, approve=True)).ok
