"""SQLite keeps sums by period. They must agree with the runs, however those are changed and deleted."""

import asyncio
import random

import pytest

from remit import Budget, Journal, Submission
from remit.actors.journal.records import ModelBilled, ModelCalled, Submitted, ValueKept
from remit.actors.journal.sqlite.store import SqliteStore
from remit.actors.journal.store import ANYONE, FullEntry


async def test_usage_is_the_sum_of_the_runs_in_any_window(tmp_path):
    dice, store, listed = random.Random(1), SqliteStore(tmp_path / "runs.db"), {}
    async with Journal(store) as journal:
        for _ in range(150):
            id = f"r{dice.randrange(20)}"
            if dice.random() < 0.2:
                await store.delete("run", [id])
                listed.pop(id, None)
            else:
                updated, principal = dice.randrange(0, 1500, 50), dice.choice([None, "", "0", "acme"])
                entry = listed[id] = FullEntry(id, "waiting", "a", "a", None, "", 0, updated, principal)
                entry.spent = [calls := dice.randrange(3), 10 * calls, 0, 0, 0, calls * dice.random(), 0]
                log = await store.claim("run", id)
                log.append(ValueKept("1", "a", updated, None))
                log.describe(entry)
                await log.release()
            since = dice.randrange(0, 1500, 50)
            for whose in ({}, {"principal": None}, {"principal": ""}, {"principal": "acme"}):
                own = [each for each in listed.values() if whose.get("principal", each.principal) == each.principal]
                recent = [each.spent for each in own if each.updated >= since]
                usage = await journal.usage(since=since, **whose)
                expected = [sum(spent[place] for spent in recent) for place in (0, 1, 5)]
                assert [usage.model_calls, usage.input_tokens, usage.cost] == pytest.approx(expected)
        await store.delete("run", listed)
    assert b"acme" not in (tmp_path / "runs.db").read_bytes()


async def test_a_reply_that_comes_while_usage_is_added_up_counts_the_next_time(tmp_path):
    store = SqliteStore(tmp_path / "runs.db")
    async with Journal(store) as journal:
        log = await store.claim("run", "r")
        log.append(Submitted("0", "a", 1, Submission(run_id="r", to="a", goal="Go", budget=Budget()), b""))
        log.describe(FullEntry("r", "running", "a", "a", None, "", 1, 1))
        await log.flush()
        log.append(ModelCalled("0.1", "a", 2, 0, 0.0))
        adding_up = asyncio.create_task(store.spent(ANYONE, 0))
        await asyncio.sleep(0)
        log.append(ModelBilled("0.1", "a", 3, 1, 10, 5, 0, 0, 1.0))
        await adding_up
        await log.flush()
        assert (await journal.usage()).cost == 1
        await log.release()
