import asyncio
import os
from contextlib import AsyncExitStack

import nats.errors
import pytest

from benchmarks.nats_servers import Servers
from remit import Busy, Cluster, JournalError
from tests.journal.suite import StoreSuite, record, values, write


@pytest.fixture
async def stores(cluster):
    async with AsyncExitStack() as stack:

        async def another(**settings):
            await (store := cluster(**{"lease": 0.2} | settings).store()).open()
            stack.push_async_callback(store.close)
            return store

        yield another


@pytest.fixture
async def store(stores):
    return await stores(lease=2)


async def silence(store):
    """The node still has its claims, and no longer says so."""
    for subscription in list(store.wire.nc._subs.values()):
        if ".holds." in subscription.subject:
            await subscription.unsubscribe()
    await store.wire.nc.flush()


class TestNatsStore(StoreSuite):
    pass


async def test_a_live_holder_keeps_its_log(store, stores):
    log, other = await store.claim("run", "a"), await stores(lease=2)
    with pytest.raises(Busy):
        await other.claim("run", "a")
    await log.release()
    await write(other, "a", 1)


async def test_a_silent_holder_is_fenced(store, stores):
    stale = await store.claim("run", "a")
    stale.append(record(1))
    await stale.flush()
    await silence(store)
    await write(await stores(), "a", 2)
    stale.append(record("late"))
    with pytest.raises(JournalError, match="another worker has taken"):
        await stale.flush()
    with pytest.raises(JournalError):
        stale.append(record("later"))
    assert await values(store, "a") == [1, 2]


def lose_one_acknowledgement(store, meanwhile=None):
    publish, lost = store.wire.js.publish, []

    async def once(*args, **kwargs):
        ack = await publish(*args, **kwargs)
        if lost:
            return ack
        lost.append(ack)
        if meanwhile:
            await meanwhile()
        raise nats.errors.TimeoutError

    store.wire.js.publish = once


async def test_an_append_whose_acknowledgement_is_lost_is_stored_once(store):
    log = await store.claim("run", "a")
    lose_one_acknowledgement(store)
    for value in (1, 2):
        log.append(record(value))
        await log.flush()
    assert await values(store, "a") == [1, 2]


async def test_an_acknowledgement_that_comes_after_a_takeover_permits_no_effect(stores):
    store, other = await stores(), await stores()
    log = await store.claim("run", "a")
    await silence(store)
    lose_one_acknowledgement(store, lambda: write(other, "a", "taken"))
    log.append(record("intent"))
    with pytest.raises(JournalError, match="another worker has taken"):
        await log.flush()
    assert await values(store, "a") == ["intent", "taken"]


async def test_a_large_value_goes_through_the_object_store_and_is_deleted_with_its_log(store):
    await write(store, "a", "small", large := os.urandom(3_000_000))
    assert await values(store, "a") == ["small", large]
    await store.delete("run", ["a"])
    assert (await store.wire.js.stream_info(f"OBJ_{store.wire.cluster.namespace}")).state.bytes < 10_000


async def test_a_reclaim_sees_what_others_added_or_deleted(store, stores):
    other = await stores()
    log = await store.claim("conversation", "c")
    log.append(record(1))
    await log.release()
    await write(other, "c", 2, shelf="conversation")
    await (log := await store.reclaim("conversation", "c", log)).release()
    assert log.records == [record(1), record(2)]
    await other.delete("conversation", ["c"])
    await write(other, "c", 3, shelf="conversation")
    assert (await store.reclaim("conversation", "c", log)).records == [record(3)]


async def test_a_log_that_has_lost_its_start_is_refused(store):
    await write(store, "a", 1)
    await write(store, "a", 2)
    await store.wire.js.purge_stream(store.wire.logs, keep=1)
    with pytest.raises(JournalError, match="the start of run 'a' is gone"):
        await store.read("run", "a")


async def test_a_filter_or_limit_does_not_read_every_log(store):
    await write(store, "old", 1, status="waiting", conversation="c", created=0.0)
    await asyncio.gather(*(write(store, f"r{n}", 1, status="completed", created=1.0) for n in range(1_500)))
    await write(store, "new", 1, status="completed", created=2.0)
    for filters, id in [({"status": ["waiting"]}, "old"), ({"conversation": "c"}, "old"), ({"limit": 1}, "new")]:
        before = store.wire.nc.stats["in_msgs"]
        assert [entry.id for entry in await store.entries("run", **filters)] == [id]
        assert store.wire.nc.stats["in_msgs"] - before < (1_100 if "limit" in filters else 20)
    assert [entry.id for entry in await store.entries("run", status=["waiting", "running"], limit=1)] == ["old"]
    stored = (await store.wire.js.stream_info(store.wire.logs)).state.messages
    await store.delete("run", ["old"])
    assert (await store.wire.js.stream_info(store.wire.logs)).state.messages == stored - 4  # Two are labels.


async def test_namespaces_are_apart(store, stores):
    await write(store, "a", 1)
    assert await values(await stores(namespace=f"{store.wire.cluster.namespace}-2"), "a") == []


async def test_one_of_two_claims_wins_on_a_replicated_stream(tmp_path):
    """There, the server alone lets through two appends that expect the same sequence and are in flight together."""
    with Servers(tmp_path, 3) as servers:
        pair = [Cluster(servers.url, replicas=3).store() for _ in range(2)]
        for store in pair:
            await store.open()
        for id in map(str, range(50)):
            for _ in ("new", "old"):
                claims = await asyncio.gather(*(store.claim("run", id) for store in pair), return_exceptions=True)
                [log] = [claim for claim in claims if not isinstance(claim, Busy)]
                log.append(record(id))
                await log.release()
        for store in pair:
            await store.close()
