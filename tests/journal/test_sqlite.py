import asyncio
import gc
import os
import pydoc_data.topics
import shutil
import sqlite3
import sys
import tempfile
import threading
import weakref
from contextlib import asynccontextmanager, closing
from pathlib import Path

import pytest

from remit.actors.journal.sqlite.store import SqliteStore
from remit.protocol.errors import Busy, JournalError
from tests.journal.suite import SharedStoreSuite, listed, record, values, write

CHILD = """
import asyncio, os, sys
from remit.actors.journal.sqlite.store import SqliteStore
from remit.actors.journal.records import ValueKept
from remit.protocol.errors import Busy, JournalError
def record(value): return ValueKept("0", "clerk", 1.5, value)
def say(text): print(text, flush=True)
async def main(store):
{}
asyncio.run(main(SqliteStore(sys.argv[1])))
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.db"


@pytest.fixture
async def store(path):
    async with opened(path, lock_timeout=0.05) as store:
        yield store


@asynccontextmanager
async def opened(path, **options):
    store = SqliteStore(path, **options)
    await store.open()
    try:
        yield store
    finally:
        await store.close()


@asynccontextmanager
async def child(path, body):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", CHILD.format(body), path, stdin=pipe, stdout=pipe
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def output_of(path, body):
    async with child(path, body) as process:
        return (await process.communicate())[0].decode().splitlines()


def sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


class TestSqliteStore(SharedStoreSuite):
    @pytest.fixture
    async def other(self, store, path):
        async with opened(path) as other:
            yield other


async def test_files_are_private_and_close_leaves_no_thread(tmp_path):
    threads = set(threading.enumerate())
    async with opened(path := tmp_path / "new" / "folder" / "a ?#%.db") as store:
        await write(store, "a", 1)
        assert {file.stat().st_mode & 0o777 for file in path.parent.rglob("*")} == {0o600, 0o700}
        async with opened(path) as second:
            assert await values(second, "a") == [1]
    assert set(threading.enumerate()) <= threads
    assert sql(path, "PRAGMA journal_mode") == [("wal",)]
    with pytest.raises(JournalError, match="not open"):
        await store.claim("run", "a")


async def test_appends_are_committed_together_without_a_flush(store, path):
    logs = [await store.claim("run", id) for id in "ab"]
    for value in range(3):
        for log in logs:
            log.append(record(value))
    async with opened(path) as reader:
        while not await values(reader, "a"):
            pass
        assert await values(reader, "a") == await values(reader, "b") == [0, 1, 2]


async def test_stores_in_one_process_exclude_each_other_also_through_a_link(store, path):
    (link := path.with_name("link.db")).symlink_to(path)
    await store.claim("run", "a")
    async with opened(link) as second:
        with pytest.raises(Busy, match="'a' is in use"):
            await second.claim("run", "a")
    body = """
    await store.open()
    try: await store.claim("run", "a")
    except Busy: say("busy")
    """
    assert await output_of(path, body) == ["busy"], "closing the second store dropped the first one's lock"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has locks that belong to a descriptor")
async def test_copying_the_open_files_loses_no_claim_and_no_later_record(store, path, tmp_path_factory):
    log = await store.claim("run", "a")
    shutil.copytree(path.parent, tmp_path_factory.mktemp("backup") / "copy")
    body = """
    await store.open()
    try: await store.claim("run", "a")
    except Busy: say("busy")
    say(len(await store.read("run", "a")))
    await store.close()
    """
    assert await output_of(path, body) == ["busy", "0"]
    log.append(record(1))
    await log.flush()
    assert await output_of(path, body) == ["busy", "1"]
    await store.close()
    assert not Path(f"{path}-wal").exists()


async def test_a_forked_child_does_not_keep_a_dead_parents_claim(store, path):
    body = """
    await store.open()
    await store.claim("run", "a")
    if os.fork() == 0:
        say("forked"); sys.stdin.read(); os._exit(0)
    say(os.getpid()); os._exit(0)
    """
    async with child(path, body) as process:
        await process.stdout.readline(), await process.stdout.readline()
        while process.returncode is None:
            await listed(store)
        try:
            assert (await store.claim("run", "a")).records == []
        finally:
            process.stdin.close()


async def test_a_killed_process_loses_its_claim_and_no_flushed_record(path):
    body = """
    await store.open()
    log = await store.claim("run", "a")
    for number in range(10**9):
        log.append(record(number))
        await log.flush()
        if number == 50: say("flushed")
    """
    async with opened(path) as store:
        async with child(path, body) as process:
            await process.stdout.readline()
            with pytest.raises(Busy):
                await store.claim("run", "a")
            with pytest.raises(Busy):
                await store.delete("run", ["a"])
            assert len(await values(store, "a")) > 50
        found = [record.value for record in (await store.claim("run", "a")).records]
    assert len(found) > 50 and found == list(range(len(found)))


async def test_processes_create_and_share_one_file(path):
    body = """
    say("ready"); input()
    await store.open()
    log = await store.claim("run", str(os.getpid()))
    for number in range(30):
        log.append(record(number))
        await log.flush()
    await store.close()
    """
    async with child(path, body) as first, child(path, body) as second, child(path, body) as third:
        processes = first, second, third
        for process in processes:
            await process.stdout.readline()
        await asyncio.gather(*(process.communicate(b"\n") for process in processes))
    async with opened(path) as store:
        for process in processes:
            assert await values(store, str(process.pid)) == list(range(30))


async def test_cancelled_claims_and_releases_give_the_log_up(store):
    claiming = asyncio.create_task(store.claim("run", "a"))
    await asyncio.sleep(0)
    claiming.cancel()
    await asyncio.wait([claiming])
    log = await store.claim("run", "a")
    log.append(record(1))
    releasing = asyncio.create_task(log.release())
    await asyncio.sleep(0)
    releasing.cancel()
    await log.flush()
    assert (await store.claim("run", "a")).records == [record(1)]


async def test_a_released_log_stores_no_more(store):
    log = await store.claim("run", "a")
    log.append(record(1))
    await log.release()
    log.append(record(2))
    with pytest.raises(JournalError, match="was released"):
        await log.flush()
    assert await values(store, "a") == [1]


async def test_an_idle_log_keeps_no_other_alive(store):
    class Value(list):
        pass

    idle, other = await store.claim("run", "a"), await store.claim("run", "b")
    idle.append(record(1))
    other.append(record(value := Value()))
    await other.release()
    gone = weakref.ref(value)
    del other, value
    await listed(store)
    gc.collect()
    assert gone() is None


async def test_a_locked_file_fails_the_log_for_good_but_not_the_store(store, path):
    log = await store.claim("run", "a")
    log.append(record(1))
    await log.flush()
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        log.append(record(2))
        failing = asyncio.create_task(log.flush())
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        log.append(record(3))  # Queued behind the commit that is about to fail.
        with pytest.raises(JournalError, match="locked by another program"):
            await failing
    log.append(record(4))
    with pytest.raises(JournalError, match="locked"):
        await log.release()
    await write(store, "a", "again")
    assert await values(store, "a") == [1, "again"]


async def test_a_full_disk_leaves_earlier_records_whole(path):
    body = """
    import resource
    await store.open()
    log = await store.claim("run", "a")
    log.append(record("before"))
    await log.flush()
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, hard))
    log.append(record(os.urandom(500_000)))
    try: await log.release()
    except JournalError as error: say(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    (await store.claim("run", "a")).append(record("after"))
    await store.close()
    """
    [error] = await output_of(path, body)
    assert "full disk" in error
    async with opened(path) as store:
        assert await values(store, "a") == ["before", "after"]


async def test_a_read_only_folder_is_named():
    body = """
    import concurrent.futures.thread
    if os.getuid() == 0: os.setuid(65534)  # Modes do not bind root.
    try: await store.open()
    except JournalError as error: say(error)
    """
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o555)
        [error] = await output_of(Path(folder, "journal.db"), body)
    assert folder in error and "read-only" in error


@pytest.mark.parametrize("kind", ["text", "byte", "database", "database with a pending WAL"])
async def test_a_foreign_file_is_refused_and_left_alone(path, kind):
    if kind == "database":
        sql(path, "CREATE TABLE theirs (x)")
    elif kind.endswith("WAL"):
        with closing(sqlite3.connect(source := path.with_name("source"))) as connection:
            connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE theirs (x)")
            shutil.copy(source, path)
            shutil.copy(f"{source}-wal", f"{path}-wal")
    else:
        path.write_text("x" if kind == "byte" else "my notes\n" * 200)
    before, threads = (path.read_bytes(), path.stat().st_mode), set(threading.enumerate())
    with pytest.raises(JournalError, match="not a Remit journal"):
        await SqliteStore(path).open()
    assert (path.read_bytes(), path.stat().st_mode) == before
    assert not Path(f"{path}-locks").exists() and set(threading.enumerate()) <= threads


async def test_a_newer_format_is_refused(store, path):
    sql(path, "PRAGMA user_version = 99")
    with pytest.raises(JournalError, match=r"newer version.*Upgrade"):
        await SqliteStore(path).open()


async def test_a_cut_file_is_called_corrupt(store, path):
    await write(store, "a", os.urandom(100_000))
    await store.close()
    os.truncate(path, 50_000)
    with pytest.raises(JournalError, match="corrupt"):
        await store.open()
        await store.read("run", "a")


@pytest.mark.parametrize("damage", ["UPDATE blocks SET data = zeroblob(40)", "DELETE FROM blocks"])
async def test_a_damaged_record_fails_only_its_own_log(store, path, damage):
    await write(store, "a", 1)
    await write(store, "a", 2)
    await write(store, "b", 3)
    sql(path, f"{damage} WHERE rowid = 1")
    damaged, whole = await asyncio.gather(store.claim("run", "a"), store.claim("run", "b"), return_exceptions=True)
    assert isinstance(damaged, JournalError) and "corrupt" in str(damaged) and "'a'" in str(damaged)
    assert whole.records == [record(3)]
    await store.delete("run", ["a"])
    assert await listed(store) == ["b"]


async def test_deleted_content_does_not_linger(store, path):
    def stored():
        return b"".join(file.read_bytes() for file in path.parent.iterdir() if file.is_file())

    await write(store, "kept", "other")
    await write(store, "secret-id", "secret-value", title="secret-title")
    assert b"secret-value" in stored()
    await store.delete("run", ["secret-id"])
    assert b"secret" not in stored()


async def test_the_wal_shrinks_again_after_a_large_commit(store, path):
    await write(store, "large", os.urandom(10_000_000))
    await write(store, "next", 1)
    assert path.with_name(f"{path.name}-wal").stat().st_size < 6_000_000


async def test_a_long_tool_loop_stays_small(store, path):
    english = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    log = await store.claim("run", "a")
    for turn in range(200):
        call = {"type": "tool_use", "id": f"toolu_{os.urandom(12).hex()}", "name": "look_up", "input": {"page": turn}}
        log.append(record([call], f"0.{turn}"))
        await log.flush()
        log.append(record(english[turn * 1500 :][:2048], f"0.{turn}.0"))
        await log.flush()
    await store.close()
    assert sum(file.stat().st_size for file in path.parent.iterdir()) < 350_000
