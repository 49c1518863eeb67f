import asyncio

import pytest

from remit import Closed, Crash, Supervision, System, Workflow
from tests.core.helpers import Gate, until


class Member(Workflow):
    """Notes its starts and stops, and answers with the number of its incarnation."""

    def __init__(self, name, log, members=(), failed_starts=(), **options):
        super().__init__(name, members, **options)
        self.log, self.failed_starts = log, failed_starts

    async def start(self, actor):
        self.log.append(f"+{self.name}")
        if (count := self.log.count(f"+{self.name}")) in self.failed_starts:
            raise OSError("cannot start")
        return count

    async def stop(self, resource):
        self.log.append(f"-{self.name}")

    async def handle(self, ctx, contract):
        if contract.goal == "crash":
            raise Crash("broken")
        return ctx.resource


def quick(strategy="one_for_one", **options):
    return Supervision(strategy, backoff=0, **options)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("one_for_one", "-b +b"), ("one_for_all", "-c -b -a +a +b +c"), ("rest_for_one", "-c -b +b +c")],
)
async def test_strategies(strategy, expected):
    log = []
    team = Workflow("team", [Member(name, log) for name in "abc"], supervision=quick(strategy))
    async with System(team) as system:
        log.clear()
        assert "broken" in (await system.run("crash", to="b")).error
        assert (await system.run("x", to="b")).output == 1
        await system.run("x", to="c")
        assert " ".join(log) == expected


async def test_past_the_ceiling_the_failure_moves_up():
    log = []
    team = Member("team", log, [Member("a", log), Member("b", log)], supervision=quick(max_restarts=1))
    async with System(team, supervision=quick()) as system:
        await system.run("crash", to="a")
        await system.run("crash", to="a")
        assert (await system.run("x")).output == 2
        assert [system.snapshot().actors[name].restarts for name in ("team", "a")] == [1, 1]
        assert (await system.run("x", to="b")).output == 2


async def test_back_off_doubles(monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    policy = Supervision(backoff=1, max_backoff=3, max_restarts=9, within=1000)
    async with System(Member("a", [], failed_starts=(2, 3)), supervision=policy) as system:
        await system.run("crash")
        assert (await system.run("x")).output == 4
    assert [pause for pause in pauses if pause] == [1, 2, 3]


async def test_when_the_root_gives_up_every_caller_is_answered():
    broken = Member("a", [], failed_starts=range(2, 99))
    async with System(broken, supervision=quick(max_restarts=1)) as system:
        system.restart("a")
        outcomes = [await run for run in [system.start("x") for _ in range(3)]]
        assert all(outcome.status == "failed" and "cannot start" in outcome.error for outcome in outcomes)
        with pytest.raises(Closed):
            system.start("x")


@pytest.mark.parametrize("how", ["restart", "stop"])
async def test_a_restart_loses_no_contract_and_repeats_no_step(how):
    gate, effects = Gate(), []

    class Slow(Workflow):
        async def handle(self, ctx, contract):
            await ctx.step(effects.append, contract.goal)
            return await gate.hold(contract.goal)

    async with System(Slow("slow", max_concurrency=2), supervision=quick()) as system:
        runs = [system.start(str(n)) for n in range(5)]
        await until(lambda: gate.inside == 2)
        system.restart("slow") if how == "restart" else system.ref("slow").stop()
        await until(lambda: system.snapshot().actors["slow"].restarts == 1)
        gate.opened.set()
        assert [(await run).output for run in runs] == list("01234")
        assert system.ref("slow").is_alive()
    assert sorted(effects) == list("01234")


async def test_a_restart_lets_a_running_effect_finish():
    gate = Gate()
    async with System(gate.worker(), supervision=quick()) as system:
        run = system.start("pay")
        await gate.arrived.get()
        system.restart("gate")
        await until(lambda: not system.snapshot().actors["gate"].is_up)
        gate.opened.set()
        assert (await run).output == "pay"
    assert gate.arrived.empty()


async def test_a_failed_first_start_is_raised_and_cleaned_up():
    log = []
    with pytest.raises(OSError, match="cannot start"):
        async with System(Member("a", log), Member("b", log, failed_starts=[1])):
            pass
    assert log == ["+a", "+b", "-a"]
