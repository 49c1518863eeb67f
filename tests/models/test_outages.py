"""Models that fail for a while. Time is virtual, except in the tests that take no `clock`."""

import asyncio
from math import inf

import pytest

from remit import Agent, DefinitionError, ModelError, Retries, Settings, System
from remit.testing import ApiReply, FunctionModel
from tests.models.helpers import claude, serving


class Provider(FunctionModel):
    """Takes `latency` seconds a call, and is overloaded until the time `until`."""

    def __init__(self, name, until=0.0, latency=1.0, **error):
        super().__init__(self.reply, name=name)
        self.until, self.latency, self.error, self.starts = until, latency, error or {"overloaded": True}, []

    async def reply(self, request):
        self.starts.append(now := asyncio.get_running_loop().time())
        await asyncio.sleep(self.latency)
        if now < self.until or request.last_text == "poison":
            raise ModelError("It is busy.", **self.error)
        return self.name


def many(system, count, **options):
    return asyncio.gather(*(system.run("hi", **options) for _ in range(count)))


@pytest.mark.parametrize(("runs", "cap"), [(1, None), (100, None), (1_000, None), (100, 4)])
@pytest.mark.parametrize("error", [{"overloaded": True}, {"transient": True}, {"overloaded": True, "retry_after": 60}])
async def test_every_run_soon_reaches_the_fallback(clock, runs, cap, error):
    down, spare = Provider("down", inf, **error), Provider("spare", latency=0)
    async with System(Agent("a"), model=down, fallback=spare, max_model_calls=cap) as system:
        assert {outcome.output for outcome in await many(system, runs)} == {"spare"}
        assert max(spare.starts) < 15
        if runs > 1:
            began, tries = clock(), len(down.starts)
            later = await many(system, 50)
            assert len(down.starts) <= tries + 1 and spare.starts[runs:].count(began) >= 49
            assert all("fell back from down" in outcome.caveats[0] for outcome in later)


@pytest.mark.parametrize(("runs", "cap"), [(1, None), (3, None), (1_000, None), (100, 2), (100, 16)])
@pytest.mark.parametrize("latency", [2, 3.9, 4.9, 7.5, 10, 14])
@pytest.mark.parametrize("error", [{"overloaded": True}, {"transient": True}])
async def test_every_run_soon_reaches_the_fallback_of_a_model_that_is_slow_to_fail(clock, runs, cap, latency, error):
    down, spare = Provider("down", inf, latency, **error), Provider("spare", latency=0)
    async with System(Agent("a"), model=down, fallback=spare, max_model_calls=cap) as system:
        assert {outcome.output for outcome in await many(system, runs)} == {"spare"}
    assert max(spare.starts) < 15


@pytest.mark.parametrize("breaks", ["drop", "error"])
async def test_a_long_reply_that_breaks_off_is_tried_again_before_the_fallback(breaks):
    options = {"fallback": Provider("spare", latency=0), "settings": Settings(retries=Retries(seconds=0.6))}
    async with (
        serving(claude, [ApiReply("Half", breaks=breaks), "Whole."], latency=0.7) as (_, model),
        System(Agent("a"), model=model, **options) as system,
    ):
        assert (await system.run("hi")).output == "Whole."


async def test_a_dead_model_is_not_tried_by_every_caller():
    down = Provider("down", inf, latency=0)
    async with System(Agent("a"), model=down, fallback=Provider("spare", latency=0)) as system:
        outcomes = await asyncio.wait_for(many(system, 200), 20)
    assert all(outcome.ok for outcome in outcomes) and len(down.starts) < 400


async def test_a_probe_finds_the_model_well_and_calls_return_to_it(clock):
    main = Provider("main", until=60)
    async with System(Agent("a"), model=main, fallback=Provider("spare")) as system:
        await many(system, 10)
        tries = len(main.starts)
        while clock() < 58:
            assert {outcome.output for outcome in await many(system, 10)} == {"spare"}
        assert 5 < len(main.starts) - tries < 20
        await asyncio.sleep(10)
        assert (await system.run("hi")).output == "main"
        assert {outcome.output for outcome in await many(system, 10)} == {"main"}


@pytest.mark.parametrize("runs", [1, 100, 1_000])
@pytest.mark.parametrize("latency", [0.01, 1])
async def test_with_no_fallback_callers_ride_out_ten_seconds_behind_one_probe(clock, runs, latency):
    model = Provider("only", until=10, latency=latency)
    async with System(Agent("a"), model=model) as system:
        assert all(outcome.ok for outcome in await many(system, runs))
    assert sum(5 < start < 10 for start in model.starts) <= 3 and clock() < 30


@pytest.mark.parametrize("runs", [1, 100])
@pytest.mark.parametrize(
    ("retries", "least", "most"),
    [(None, 20, 70), (Retries(seconds=600), 593, 605), (Retries(attempts=2), 2, 8), (Retries(seconds=0), 1, 1)],
)
async def test_retries_say_how_long_a_call_holds_on(clock, runs, retries, least, most):
    async with System(Agent("a"), model=Provider("only", inf), settings=Settings(retries=retries)) as system:
        outcomes = await many(system, runs)
    assert all(outcome.status == "failed" and "It is busy" in outcome.error for outcome in outcomes)
    assert least <= clock() <= most


async def test_one_bad_request_does_not_mark_the_model_as_down(clock):
    main, spare = Provider("main", transient=True), Provider("spare")
    settings = Settings(retries=Retries(attempts=20))
    async with System(Agent("a", retries=2), model=main, fallback=spare, settings=settings) as system:
        bad = system.start("poison")
        await asyncio.sleep(40)
        assert (await system.run("hi")).output == "main"
        await bad.cancel()


async def test_bad_requests_do_not_keep_the_probe_to_themselves(clock):
    async with System(Agent("a"), model=Provider("only", transient=True)) as system:
        bad = [system.start("poison") for _ in range(2)]
        await asyncio.sleep(8)
        assert (await system.run("hi")).ok and clock() < 30
        await asyncio.gather(*(run.cancel() for run in bad))


async def test_a_probe_that_hangs_or_is_cancelled_is_not_waited_for(clock):
    model = Provider("only", until=5)
    async with System(Agent("a"), model=model) as system:
        await many(system, 10, settings=Settings(retries=Retries(attempts=2)))
        await asyncio.sleep(10)
        model.latency, began = 1_000, clock()
        hanging = system.start("hi")
        await asyncio.sleep(1)
        cancelled = system.start("hi")
        await asyncio.sleep(10)
        model.latency = 1
        await cancelled.cancel()
        assert (await system.run("hi")).ok and clock() == began + 12
        await hanging.cancel()


async def test_a_fallback_on_the_same_endpoint_is_neither_skipped_nor_held_up(clock):
    down, spare = Provider("same", inf), Provider("same", latency=0)
    async with System(Agent("a"), model=down, fallback=spare) as system:
        assert all(outcome.ok for outcome in await many(system, 1_000)) and clock() < 15


async def test_a_runs_own_retries_are_stored_with_it(tmp_path):
    async def ask_first(ctx) -> str:
        return "Be brief." if (await ctx.ask("Go?")).text else ""

    model = Provider("only", inf, latency=0)
    agent, place = Agent("a", ask_first), {"model": model, "journal": tmp_path / "j.db"}
    async with System(agent, **place) as system:
        waiting = await system.run("hi", settings=Settings(retries=Retries(attempts=1)))
    async with System(agent, **place) as system:
        outcome = await system.answer(waiting.waiting[0].id, text="yes")
    assert outcome.status == "failed" and len(model.starts) == 1


@pytest.mark.parametrize(
    "make", [lambda: Retries(attempts=0), lambda: Retries(seconds=-1), lambda: Settings(retries=3)]
)
def test_bad_retries_are_refused(make):
    with pytest.raises(DefinitionError, match=r"attempts|seconds|Retries"):
        make()


async def test_retries_and_fallbacks_are_events(clock):
    place = {"model": Provider("down", inf), "fallback": Provider("spare")}
    async with System(Agent("a"), settings=Settings(retries=Retries(attempts=2)), **place) as system:
        run = system.start("hi")
        events = [event async for event in run.events() if event.kind.startswith("model_")]
        stored = await system.journal.events(run.id)
    kinds = [event.kind.removeprefix("model_") for event in events]
    assert kinds == ["started", "retrying", "started", "fell_back", "started", "finished"]
    assert (events[1].model, events[1].error) == ("down", "It is busy.") and 0.25 <= events[1].seconds <= 0.375
    assert (events[3].model, events[3].to) == ("down", "spare") and events[3] in stored


async def test_a_call_that_waits_out_the_pause_after_anothers_failure_says_so(clock):
    """That is also what keeps its run from being set aside if deploys kill its process meanwhile."""
    busy = Provider("busy", until=5, overloaded=True, retry_after=20)
    async with System(Agent("a"), model=busy) as system:
        first = system.start("hi")
        await asyncio.sleep(2)
        events = [event async for event in system.start("ho").events() if event.kind.startswith("model_")]
        assert (await first).ok
    assert [event.kind for event in events] == ["model_retrying", "model_started", "model_finished"]
    assert (events[0].error, events[0].seconds) == ("It is busy.", pytest.approx(19))


async def test_a_pause_is_announced_though_a_call_that_was_in_flight_has_succeeded_since(clock):
    async def reply(request):
        await asyncio.sleep(1 if request.last_text == "fails" else 2)
        if request.last_text == "fails" and clock() < 5:
            raise ModelError("It is busy.", overloaded=True, retry_after=20)
        return "Done."

    async with System(Agent("a"), model=FunctionModel(reply)) as system:
        failing = system.start("fails")
        assert (await system.run("succeeds")).ok
        events = [event async for event in system.start("held").events() if event.kind == "model_retrying"]
        assert (await failing).ok
    assert [(event.error, event.seconds) for event in events] == [("Its endpoint is overloaded.", pytest.approx(19))]
