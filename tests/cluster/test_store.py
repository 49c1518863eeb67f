import asyncio
import logging
import os
from contextlib import AsyncExitStack
from dataclasses import replace
from time import time

import nats.errors
import pytest
from nats.aio.msg import Msg
from nats.js.errors import BadRequestError

from benchmarks.nats_servers import Servers
from remit import Busy, DefinitionError, Journal, JournalError, Question, System, Unavailable, Worker
from remit.actors.journal.nats.labels import PROMPTLY
from remit.actors.journal.nats.store import NatsStore
from remit.actors.journal.store import Fenced, FullEntry, Query, Wanted
from tests.format_1.stores import NatsNamespace, load
from tests.journal.suite import SharedStoreSuite, entry, listed, record, taken, values, write, write_due


@pytest.fixture
async def stores(servers):
    namespace = f"t{os.urandom(6).hex()}"
    async with AsyncExitStack() as stack:

        async def another(**settings):
            await (store := NatsStore(servers.url, **{"lease": 0.2, "namespace": namespace} | settings)).open()
            stack.push_async_callback(store.close)
            return store

        yield another


@pytest.fixture
async def store(stores):
    return await stores(lease=2)


@pytest.fixture
async def other(stores):
    return await stores(lease=2)


async def silence(store):
    """The node still has its claims, and no longer says so."""
    for subscription in list(store.wire.nc._subs.values()):
        if ".holds." in subscription.subject:
            await subscription.unsubscribe()
    await store.wire.nc.flush()


class TestNatsStore(SharedStoreSuite):
    pass


async def test_the_server_knows_that_a_node_has_gone_by_the_time_it_has_closed(store, stores):
    for _ in range(100):
        await (other := await stores()).close()
        assert not await store.send(other.node, b"x")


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
    with pytest.raises(Fenced, match="another worker has taken"):
        await stale.flush()
    with pytest.raises(JournalError):
        stale.append(record("later"))
    assert await values(store, "a") == [1, 2]


def lose_one_acknowledgement(store, meanwhile=None):
    publish, lost = store.wire.js.publish, []

    async def once(*args, **kwargs):
        ack = await publish(*args, **kwargs)
        if lost or ".log.run." not in args[0]:
            return ack
        lost.append(ack)
        if meanwhile:
            await meanwhile()
        raise nats.errors.TimeoutError

    store.wire.js.publish = once


@pytest.mark.parametrize("code", [10071, 10164])
async def test_either_code_for_a_wrong_last_sequence_means_that_the_log_was_taken(store, stores, monkeypatch, code):
    stale = await store.claim("run", "a")
    stale.append(record(1))
    await stale.flush()
    await silence(store)
    await write(await stores(), "a", 2)

    async def refuse(*arguments, **options):
        raise BadRequestError(code=400, err_code=code, description="wrong last sequence")

    monkeypatch.setattr(store.wire.js, "publish", refuse)
    stale.append(record("late"))
    with pytest.raises(Fenced):
        await stale.flush()


async def test_a_listing_ends_although_its_last_message_says_that_more_are_pending(store, monkeypatch):
    for id in "abc":
        await write(store, id, 1)
    parse = Msg.Metadata._from_reply
    monkeypatch.setattr(Msg.Metadata, "_from_reply", lambda reply: replace(parse(reply), num_pending=7))
    async with asyncio.timeout(10):
        assert sorted(await listed(store)) == ["a", "b", "c"]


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
    with pytest.raises(Fenced, match="another worker has taken"):
        await log.flush()
    assert await values(store, "a") == ["intent", "taken"]


async def test_a_large_value_goes_through_the_object_store_and_is_deleted_with_its_log(store):
    await write(store, "a", "small", large := os.urandom(3_000_000))
    assert await values(store, "a") == ["small", large]
    await store.delete("run", ["a"])
    assert (await store.wire.js.stream_info(f"OBJ_{store.wire.namespace}")).state.bytes < 10_000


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


async def messages_in(store, stream):
    return (await store.wire.js.stream_info(stream)).state.messages


async def received(store, work):
    """The result, and how many messages it took."""
    before = store.wire.nc.stats["in_msgs"]
    return await work, store.wire.nc.stats["in_msgs"] - before


def asking(id, text="Go on?"):
    waiting = FullEntry(*entry(id, "waiting", created=time()))
    waiting.asked = [(1.0, Question(id=f"{id}:0", actor="desk", kind="question", prompt=text))]
    return waiting


async def describe(store, described):
    log = await store.claim("run", described.id)
    log.append(record(1))
    log.describe(described)
    await log.release()


async def test_a_filter_or_limit_does_not_read_every_log(store):
    await write(store, "old", 1, status="running", conversation="c", created=time())
    await describe(store, asking("asks"))
    await write(store, "c@@desk", 1, shelf="conversation", status="idle")
    for status in ("completed", "waiting") * 8:
        entries = [FullEntry(*entry(os.urandom(6).hex(), status, created=time())) for _ in range(100)]
        await asyncio.gather(*(describe(store, each) for each in entries))
    await describe(store, FullEntry(*entry("new", "completed", created=time())))
    for query, id in [
        (Query(["running"]), "old"),
        (Query(conversation="c"), "old"),
        (Query(["waiting"], asking=True), "asks"),
        (Query(limit=1), "new"),
        (Query(principal=None, limit=1), "new"),
        (Query(["completed", "running"], limit=1), "new"),
    ]:
        found, messages = await received(store, store.find("run", query))
        assert [each.id for each in found] == [id]
        assert messages < (20 if query.limit is None else 800)
    found, messages = await received(store, store.inner_conversations("c"))
    assert found == ["c@@desk"] and messages < 20
    assert len(await listed(store)) == len(await listed(store, limit=2_000)) == 1_603


async def test_a_deleted_log_leaves_no_message(store):
    before = await messages_in(store, store.wire.logs)
    for status in ("running", "waiting", "running"):
        await write(store, "a", 1, status=status, conversation="c")
    await store.delete("run", ["a"])
    assert await store.take_due(Wanted(["desk"], time(), 10)) == []
    while await messages_in(store, store.wire.work) or await messages_in(store, store.wire.stubs):
        await asyncio.sleep(0.005)
    assert await messages_in(store, store.wire.logs) == before


async def test_a_limit_finds_the_newest_run_and_not_the_last_to_end(store):
    await write(store, "newest", 1, status="completed", created=time())
    await asyncio.gather(*(write(store, str(n), 1, status="completed", created=1.0) for n in range(300)))
    assert await listed(store, status=["completed"], limit=1) == ["newest"]


async def test_a_run_with_very_long_questions_keeps_its_timer(store):
    (long := asking("a", "?" * 100_000)).due = 5.0
    await describe(store, long)
    await (await store.claim("run", "a")).release()
    assert (await store.look("a")).entry.due == 5.0
    assert await taken(store, 1) == ["a"]


async def hold(store, id, described=None):
    log = await store.claim("run", id)
    log.append(record(1))
    log.describe(described or entry(id))
    await log.flush()
    return log


@pytest.mark.parametrize("fate", ["dead", "frozen"])
async def test_the_runs_of_a_silent_node_are_offered_and_it_is_fenced(stores, fate):
    holder, other = await stores(), await stores()
    await write_due(holder, "timer", 2.0)
    logs = [await hold(holder, "own"), await holder.claim("run", "timer")]
    await silence(holder)
    if fate == "frozen":
        await other.wire.nc.subscribe(other.wire.subject("live", "holds", holder.node))
    assert sorted(await taken(other, 2)) == ["own", "timer"]
    assert (await other.look("own")).holder is None
    for log in logs:
        log.append(record("late"))
        with pytest.raises(Fenced):
            await log.flush()


async def test_the_conversation_of_a_silent_node_s_run_is_freed_with_it(stores):
    holder, other = await stores(), await stores()
    await write(holder, "c", 1, shelf="conversation", status="idle", conversation="c")
    conversation = await holder.claim("conversation", "c")
    await hold(holder, "a", FullEntry(*entry("a", conversation="c")))
    await silence(holder)
    assert await taken(other, 1) == ["a"]
    conversation.append(record("late"))
    with pytest.raises(Fenced):
        await conversation.flush()
    assert (await other.claim("conversation", "c")).records == [record(1)]


async def test_a_run_is_not_lost_when_those_round_it_end_out_of_order(stores):
    holder, other = await stores(), await stores()
    first, _, last = [await hold(holder, id, FullEntry(*entry(id))) for id in "abc"]
    await hold(other, "bystander")
    for log in (last, first):
        log.describe(FullEntry(*entry(log.subject.id, "completed")))
        await log.release()
    for _ in range(50):  # The server searches the last few messages in another way.
        await write(other, "filler", 1, status="completed")
    await silence(holder)
    assert await taken(other, 1) == ["b"]


async def test_a_run_stays_listed_when_those_round_it_end_out_of_order(store):
    for id, status in [*((id, "running") for id in "abc"), *((id, "completed") for id in "ca")]:
        await write(store, id, 1, status=status)
    for _ in range(50):
        await write(store, "filler", 1, status="completed")
    assert await listed(store, status=["running"]) == ["b"]


async def test_a_run_whose_release_failed_is_offered_while_its_node_lives(store, other, monkeypatch):
    log = await hold(store, "a")

    async def refuse(*_):
        raise Unavailable("cut off")

    monkeypatch.setattr(log.subject, "extend", refuse)
    with pytest.raises(Unavailable):
        await log.release()
    assert await taken(other, 1) == ["a"]


async def test_held_sleeping_and_foreign_runs_cost_a_worker_nothing(store, other):
    for number in range(100):
        await hold(other, f"held {number}")
        await write_due(other, f"sleeps {number}", time() + 1_000 * (number + 1))
        await write_due(other, f"foreign {number}", 1.0, actor="stranger")
    found, messages = await received(store, store.take_due(Wanted(["desk"], time(), 10)))
    assert found == [] and messages < 5
    await write(other, "a", 1)
    assert await store.take_due(Wanted(["desk"], time(), 10)) == [entry("a")]


@pytest.mark.parametrize("delay", [30, 3_600, 400 * 86_400])
async def test_a_timer_follows_the_clock_of_whoever_asks(store, delay):
    await write_due(store, "a", due := time() + delay)
    for early in (delay / 2, delay / 20, 1.5):
        assert await store.take_due(Wanted(["desk"], due - early, 1)) == []
    while not await store.take_due(Wanted(["desk"], due, 1)):
        await asyncio.sleep(0.005)


async def test_a_claim_ends_a_postponement(store):
    await write(store, "a", 1)
    await store.postpone("a", time() + 1_000)
    assert await store.take_due(Wanted(["desk"], time(), 1)) == []
    await (await store.claim("run", "a")).release()
    assert await store.take_due(Wanted(["desk"], time(), 1)) == [entry("a")]


@pytest.mark.parametrize("name", ["died_in_an_effect", "died_in_an_idempotent_effect"])
async def test_a_ticket_of_format_1_leads_to_its_run(servers, stores, name):
    await (place := NatsNamespace(servers.url)).restore(load("nats")[name])
    store = await stores(namespace=place.namespace)
    [left] = await store.entries("run", status=["running"])
    assert await taken(store, 1, [left.actor]) == ["second"]
    assert (await store.claim("run", "second")).records


@pytest.mark.parametrize("place", ["work.default", "timer.5", "held.nobody", "queue"])
async def test_a_message_that_is_no_ticket_becomes_a_dead_letter(stores, place, caplog):
    wire = (store := await stores()).wire
    await write(store, "a", 1)
    [queue] = (await wire.js.stream_info(wire.work, ">")).state.subjects
    await write(store, "a", 1, status="completed")
    await wire.js.publish(queue if place == "queue" else wire.subject(place), b"\xffnot a ticket")
    while any([await messages_in(store, stream) for stream in (wire.work, wire.timers, wire.stubs)]):
        assert await store.take_due(Wanted(["desk"], time(), 10)) == []
    [dead] = await (journal := Journal(store)).runs(status="dead_letter")
    assert "not a ticket" in (await journal.outcome(dead.id)).error
    assert [each.levelno for each in caplog.records if "dead letter" in each.message] == [logging.ERROR]


async def test_a_search_by_time_passes_over_newer_runs(store, monkeypatch):
    monkeypatch.setattr("remit.actors.journal.nats.listing._CLOCK_SKEW", -PROMPTLY)
    await write(store, "stored late", 1, status="completed", created=1.0)
    await write(store, "old", 1, status="completed", created=time())
    cutoff = time()
    await asyncio.gather(*(write(store, str(n), 1, status="completed", created=time()) for n in range(600)))
    await write(store, "stored later", 1, status="completed", created=2.0)
    found, messages = await received(store, store.find("run", Query(["completed"], limit=9, updated_by=cutoff)))
    assert [each.id for each in found] == ["old", "stored later", "stored late"] and messages < 300


@pytest.mark.parametrize(("completed", "most_messages"), [(3, 50), (200, 400)])
async def test_completed_runs_are_listed_by_their_pointers_or_in_bulk(store, completed, most_messages):
    statuses = ["completed"] * completed + ["failed"] * (300 - completed)
    await asyncio.gather(*(describe(store, FullEntry(*entry(str(n), status))) for n, status in enumerate(statuses)))
    found, messages = await received(store, store.entries("run", status=["completed"]))
    assert {each.id for each in found} == set(map(str, range(completed))) and messages < most_messages


async def test_a_url_opens_the_journal(servers):
    async with System(Worker("echo", str), journal=servers.url) as system:
        outcome = await system.run("hello")
    async with Journal(servers.url) as journal:
        assert await journal.outcome(outcome.run_id) == outcome


@pytest.mark.parametrize("settings", [{"namespace": "a.>"}, {"lease": 0}, {"replicas": 9}, {"servers": "a,"}])
def test_wrong_settings_are_refused(servers, settings):
    with pytest.raises(DefinitionError):
        NatsStore(**{"servers": servers.url} | settings)


async def test_namespaces_are_apart(store, stores):
    await write(store, "a", 1)
    assert await values(await stores(namespace=f"{store.wire.namespace}-2"), "a") == []


async def test_one_of_two_claims_wins_on_a_replicated_stream(tmp_path):
    """There, the server alone lets through two appends that expect the same sequence and are in flight together."""
    with Servers(tmp_path, 3) as servers:
        pair = [NatsStore(servers.url, replicas=3) for _ in range(2)]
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
