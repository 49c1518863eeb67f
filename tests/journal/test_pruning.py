import os
from time import time

import pytest

from remit import Journal, PostgresStore
from remit.actors.journal import pruning
from remit.actors.journal.nats.store import NatsStore
from remit.actors.journal.opening import store_for
from tests.journal.desks import exchange, once_free, say
from tests.journal.suite import listed, write


@pytest.fixture
async def store(request, kind, tmp_path):
    name = f"t{os.urandom(6).hex()}"
    if kind == "nats":
        store = NatsStore(request.getfixturevalue("nats_servers").url, namespace=name)
    elif kind == "postgres":
        store = PostgresStore(request.getfixturevalue("postgres").url, schema=name)
    else:
        store = store_for(tmp_path / "runs.db" if kind == "sqlite" else None)
    async with Journal(store):
        yield store


async def write_conversation(store, id, created=1.0):
    await write(store, id, 1, shelf="conversation", status="idle", conversation=id, created=created)


def before_first_erasure(monkeypatch, store, work):
    """So it is after pruning has listed what is old."""
    erase, pending = type(store).erase, [work]

    async def delayed(*args):
        if pending:
            await pending.pop()()
        await erase(*args)

    monkeypatch.setattr(type(store), "erase", delayed)


async def test_a_conversation_that_is_used_again_meanwhile_is_spared(desk, monkeypatch):
    system = await desk.open()
    await say(system, "hello")
    await say(system, "bye", conversation="idle")
    await once_free(system.journal.rewind, "idle", turns=1)
    before_first_erasure(monkeypatch, system.journal._store, lambda: say(system, "I moved to Hull."))
    await system.journal.prune(0, conversations=True)
    assert await system.journal.messages("c") == exchange("hello", "I moved to Hull.")
    assert [entry.id for entry in await system.journal.conversations()] == ["c"]


async def test_a_run_that_goes_on_meanwhile_is_spared(store, monkeypatch):
    for id in "ab":
        await write(store, id, 1, status="failed")
    before_first_erasure(monkeypatch, store, lambda: write(store, "a", 2, status="waiting"))
    assert await Journal(store).prune(60) == 1
    assert await listed(store) == ["a"]


async def test_what_a_pinned_actor_keeps_stays_while_its_conversation_or_run_does(store):
    await write_conversation(store, "alive", created=time())
    await write(store, "waits", 1, status="waiting")
    for id in ("alive@@expert", "@@waits@@expert", "gone@@expert", "@@gone@@expert"):
        await write_conversation(store, id)
    for id in ("waits@@0.1", "gone@@0.1"):
        await write(store, id, 1, status="completed")
    await Journal(store).prune(60, conversations=True)
    assert set(await listed(store, "conversation")) == {"alive", "alive@@expert", "@@waits@@expert"}
    assert set(await listed(store)) == {"waits", "waits@@0.1"}


async def test_batches_get_past_what_is_spared_and_past_equal_times(store, monkeypatch):
    monkeypatch.setattr(pruning, "_LISTED_AT_ONCE", 3)
    for number in range(30):
        await write_conversation(store, f"c{number}", created=number // 10)
        if number % 3:
            await write(store, f"r{number}", 1, status="waiting", conversation=f"c{number}")
    assert await Journal(store).prune(60, conversations=True) == 10
    assert set(await listed(store, "conversation")) == {f"c{number}" for number in range(30) if number % 3}
