"""On three servers, each of which also keeps recent messages in a Raft log."""

import asyncio
import os

import pytest

from benchmarks.nats_servers import Servers
from remit import Journal, JournalError, Media
from remit.actors.journal.nats import compaction
from remit.actors.journal.nats.store import NatsStore
from tests.journal.desks import Desk, exchange, once_free, say, secret
from tests.journal.suite import values, write


@pytest.fixture
async def desk(tmp_path):
    with Servers(tmp_path, 3) as servers:
        desk = Desk("nats", tmp_path, servers)
        desk.servers = servers
        async with desk.systems:
            yield desk


async def until(condition):
    """A follower acts just after its leader. By itself it would compact no sooner than two minutes after its start."""
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.05)


def raft_logs_with(desk, data):
    return [path for path, content in desk.contents() if "$SYS" in path.parts and data in content]


def account_with(room):
    return f"accounts {{ A {{ jetstream {{ max_file: {room} }}, users: [{{user: a}}] }} }}\nno_auth_user: a"


def crash(servers, *names):
    for name in names:
        servers.by_name[name].kill()
        servers.by_name[name].wait()


async def test_each_kind_of_erasure_leaves_the_text_in_no_file_of_any_server(desk):
    system, kept = await desk.open(), secret()
    journal = system.journal

    async def rewind(id):
        await journal.as_principal(id).prune(0)
        await journal.rewind(id, turns=0)

    await say(system, kept, principal="bolt")
    for number, erase in enumerate([journal.forget, journal.delete_run, journal.delete_conversation, rewind]):
        id, text = f"id{number}", secret()
        await say(system, text, run_id=id, conversation=id, principal=id)
        await until(lambda text=text: len(raft_logs_with(desk, text.encode())) >= 3)
        await once_free(erase, id)
        await until(lambda text=text: not desk.holds(text))
    assert desk.holds(kept) and await journal.messages("c") == exchange(kept)
    assert sum(path.stat().st_size for path in desk.folder.glob("n0/jetstream/$G/**/*.blk")) < 10 * 2**20


async def test_a_large_value_leaves_every_server(desk):
    system, data = await desk.open(), os.urandom(2**21)
    await say(system, "see", run_id="r", attachments=[Media(media_type="image/png", data=data)])
    pieces = [data[place : place + 24] for place in range(0, len(data), 200_000)]
    assert any(raft_logs_with(desk, piece) for piece in pieces)
    await once_free(system.journal.delete_run, "r")
    await until(lambda: not any(piece in file for _, file in desk.contents() for piece in pieces))


@pytest.fixture
async def store(desk):
    await (store := NatsStore(desk.servers.url)).open()
    desk.systems.push_async_callback(store.close)
    return store


async def test_a_server_that_is_down_is_reported_and_the_next_erasure_makes_up_for_it(desk, store, caplog):
    await write(store, "a", text := secret(), status="completed")
    follower = (await store.wire.js.stream_info(store.wire.logs)).cluster.replicas[0].name
    crash(desk.servers, follower)
    await store.delete("run", ["a"])
    assert f"the server {follower} is down" in caplog.text and desk.holds(text)
    desk.servers.start(follower)
    while caplog.text:
        caplog.clear()
        await Journal(store).prune(3_600)
        await asyncio.sleep(0.05)
    await until(lambda: not desk.holds(text))


async def test_a_crash_after_one_large_value_was_erased_loses_no_other(desk, store, monkeypatch):
    monkeypatch.setattr(compaction, "_FILLER_BYTES", 0)  # So the servers replay the erasure when they start.
    await write(store, "kept", kept := os.urandom(2**20))
    await write(store, "erased", os.urandom(2**20))
    await store.delete("run", ["erased"])
    await write(store, "later", os.urandom(2**20))
    crash(desk.servers, *desk.servers.by_name)
    for name in list(desk.servers.by_name):
        desk.servers.start(name)
    assert await values(store, "kept") == [kept]


async def test_an_erasure_that_is_cancelled_in_its_filler_is_completed_by_the_next(desk, store):
    await write(store, "a", text := secret(), status="completed")
    fillers = await store.wire.nc.subscribe("remit.log.filler")
    erasure = asyncio.create_task(store.delete("run", ["a"]))
    await fillers.next_msg(20)
    erasure.cancel()
    await fillers.unsubscribe()
    await asyncio.wait([erasure])
    await Journal(store).prune(3_600)
    await until(lambda: not desk.holds(text))
    assert await store.wire.get(subject="remit.log.filler") is None


@pytest.mark.parametrize("limits", ["max_payload: 65536", account_with("8MB")])
async def test_the_filler_fits_a_server_with_limits(tmp_path, limits, caplog):
    (config := tmp_path / "nats.conf").write_text(limits)
    with Servers(tmp_path, 3, "-c", str(config)) as servers:
        async with Journal(store := NatsStore(servers.url)):
            await write(store, "a", text := secret(), status="completed")
            await store.delete("run", ["a"])
            await until(lambda: not Desk("nats", tmp_path, servers).holds(text))
    assert not caplog.text


async def test_a_value_that_the_account_has_no_room_for_leaves_nothing_behind(tmp_path):
    (config := tmp_path / "nats.conf").write_text(account_with("2MB"))
    with Servers(tmp_path, 1, "-c", str(config)) as servers:
        async with Journal(store := NatsStore(servers.url)):
            with pytest.raises(JournalError, match="limits"):
                await write(store, "large", data := os.urandom(2**22))
            await write(store, "fits", kept := os.urandom(2**20))
            assert await values(store, "fits") == [kept]
            assert not any(data[1_000:1_024] in file for _, file in Desk("nats", tmp_path, servers).contents())


async def test_a_new_journal_waits_for_a_server_that_is_still_starting(desk):
    crash(desk.servers, "n2")
    async with Journal(watcher := NatsStore(desk.servers.url, namespace="watcher", replicas=1)):
        replies = await watcher.wire.nc.subscribe("$JS.EVENT.ADVISORY.API")
        opening = asyncio.create_task(desk.systems.enter_async_context(Journal(NatsStore(desk.servers.url))))
        while b"no suitable peers" not in (await replies.next_msg(20)).data:
            pass
        desk.servers.start("n2")
        assert await (await opening).runs() == []
