"""No copy of an erased row stays in a SQLite file, and the rest of the file comes to no harm."""

import asyncio
import os
import random
import sqlite3
from contextlib import closing

import pytest

from remit import Agent, JournalError, Media, System
from remit.actors.journal.sqlite.database import Database
from remit.actors.journal.sqlite.scrubber import GapScrubber
from remit.testing import FunctionModel
from tests.journal.suite import values, write
from tests.journal.test_postgres import until
from tests.journal.test_sqlite import child, opened, sql

CLERK = Agent("clerk", model=FunctionModel(lambda request: "Noted."))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.db"


def copies_of(text, path):
    return sum(file.read_bytes().count(text) for file in path.parent.iterdir() if file.is_file())


def is_sound(path):
    return sql(path, "PRAGMA integrity_check") == [("ok",)]


async def serve_two_tenants(system, seed, turns=60):
    rng = random.Random(seed)
    for _ in range(turns):
        tenant = rng.choice(["acme", "bolt"])
        goal = f"{tenant}-secret {rng.randbytes(rng.randrange(200)).hex()}"
        await system.run(goal, principal=tenant, conversation=f"{tenant}{rng.randrange(8)}")


@pytest.mark.parametrize("seed", range(20))
async def test_no_copy_of_a_row_that_was_moved_outlasts_its_erasure(path, seed):
    async with System(CLERK, journal=path) as system:
        await serve_two_tenants(system, seed)
        await system.journal.forget("acme")
        assert copies_of(b"acme", path) == 0


async def test_nor_in_a_large_file_whose_other_rows_stay_whole(path, caplog):
    data = random.Random(0).randbytes(40 * 2**20)
    async with System(CLERK, journal=path) as system:
        await serve_two_tenants(system, 1, turns=300)
        large = await system.run("Keep this.", attachments=[Media(media_type="application/zip", data=data)])
        await serve_two_tenants(system, 2, turns=300)
        kept = await system.journal.messages("bolt0")
        await system.journal.forget("acme")
        assert copies_of(b"acme", path) == 0 and not caplog.text
    async with System(CLERK, journal=path) as system:
        assert (await system.journal.submission(large.run_id)).attachments[0].data == data
        assert await system.journal.messages("bolt0") == kept
    assert is_sound(path)


@pytest.mark.parametrize("who_writes_next", ["the eraser", "another process"])
async def test_a_cached_page_does_not_bring_the_text_back(path, who_writes_next, monkeypatch):
    async with opened(path) as store, opened(path) as other:
        await write(store, "kept", 1)
        writer = store if who_writes_next == "the eraser" else other
        await store.scrub()
        plant_in_gap_of_blocks(path, b"left behind")
        database = store._writer.database
        begin = database.transaction

        def begin_and_read():
            """A read at the last moment before the gaps are zeroed."""
            connection = begin()
            writer._writer.database.sql.execute("SELECT * FROM blocks").fetchall()
            return connection

        with monkeypatch.context() as patched:
            patched.setattr(database, "transaction", begin_and_read)
            await store.scrub()
        await write(writer, "next", 2)
        assert copies_of(b"left behind", path) == 0


def plant_in_gap_of_blocks(path, text):
    [(page, size)] = sql(path, "SELECT rootpage, page_size FROM sqlite_master, pragma_page_size WHERE name = 'blocks'")
    sql(path, "PRAGMA wal_checkpoint(TRUNCATE)")
    with path.open("r+b") as file:
        file.seek((page - 1) * size + size // 2)
        file.write(text)


# The rows make the file long enough for several of the pages that map the others.
WITH_MAPS = """page_size = 2048; PRAGMA auto_vacuum = FULL; CREATE TABLE notes AS
    WITH numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers LIMIT 5000) SELECT zeroblob(400) FROM numbers"""


@pytest.mark.parametrize("setting", ["page_size = 512", "page_size = 65536", pytest.param(WITH_MAPS, id="auto_vacuum")])
async def test_a_file_whose_pages_a_user_has_laid_out_otherwise(path, setting):
    async with System(CLERK, journal=path) as system:
        await serve_two_tenants(system, 3, turns=300)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"PRAGMA journal_mode = DELETE; PRAGMA {setting}; VACUUM")
    async with System(CLERK, journal=path) as system:
        await serve_two_tenants(system, 4)
        await system.journal.forget("acme")
        assert copies_of(b"acme-secret", path) == 0
    assert is_sound(path)


WRITES_AND_CHECKPOINTS = """
    await store.open()
    await store._writer.call(lambda: store._writer.database.sql.execute("PRAGMA wal_autocheckpoint = 1"))
    say("ready")
    for number in range(300):
        log = await store.claim("run", f"{os.getpid()}/{number}")
        log.append(record(f"{number} " * (number % 90)))
        await log.release()
    await store.close()
"""


async def test_processes_that_commit_meanwhile_lose_nothing(path):
    async with (
        opened(path) as store,
        child(path, WRITES_AND_CHECKPOINTS) as one,
        child(path, WRITES_AND_CHECKPOINTS) as two,
    ):
        for process in (one, two):
            await process.stdout.readline()
        ended = asyncio.gather(one.wait(), two.wait())
        while not ended.done():
            await write(store, "mine", "secret " * 20)
            await store.delete("run", ["mine"])
        assert await ended == [0, 0] and is_sound(path)
        for process in (one, two):
            for number in range(300):
                assert await values(store, f"{process.pid}/{number}") == [f"{number} " * (number % 90)]


async def test_a_commit_that_slips_in_before_the_lock_is_not_overwritten(path, monkeypatch):
    async with opened(path) as store:
        await write(store, "kept", 1)
        plant_in_gap_of_blocks(path, b"left behind")
        database, slipped_in = store._writer.database, []
        begin, write_to_file = database.transaction, os.pwrite

        def commit_and_begin():
            if not slipped_in:
                slipped_in.append(sql(path, "INSERT INTO blocks VALUES (99, 0, 'new')"))
            return begin()

        def checkpoint_and_write(*arguments):
            sql(path, "PRAGMA wal_checkpoint(PASSIVE)")
            return write_to_file(*arguments)

        monkeypatch.setattr(database, "transaction", commit_and_begin)
        monkeypatch.setattr(os, "pwrite", checkpoint_and_write)
        await store.scrub()
    assert sql(path, "SELECT data FROM blocks WHERE log = 99") == [("new",)]
    assert copies_of(b"left behind", path) == 0 and is_sound(path)


async def test_a_caller_that_is_cancelled_as_the_rows_go_leaves_no_copy(path, monkeypatch):
    async with System(CLERK, journal=path) as system:
        outcome, loop, delete = await system.run("acme-secret"), asyncio.get_running_loop(), Database.delete

        def cancel_and_delete(database, keys):
            loop.call_soon_threadsafe(deleting.cancel)
            delete(database, keys)

        monkeypatch.setattr(Database, "delete", cancel_and_delete)
        await asyncio.wait([deleting := asyncio.create_task(system.journal.delete_run(outcome.run_id))])
        assert deleting.cancelled()
        await until(lambda: copies_of(b"acme", path) == 0)


async def test_a_reader_keeps_neither_a_cancel_nor_an_actors_forgetting_from_taking_effect(path, caplog):
    forgotten = asyncio.Event()

    class Keeper(Agent):
        async def forget(self, resource, principal):
            forgotten.set()

    with closing(sqlite3.connect(path)) as reader:
        async with System(Keeper("clerk", model=CLERK.model), journal=path) as system:
            await system.run("acme-secret", principal="acme")
            reader.executescript("BEGIN; SELECT count(*) FROM logs;")
            forgetting = asyncio.create_task(system.journal.forget("acme"))
            await forgotten.wait()
            forgetting.cancel()
            await asyncio.wait([forgetting])
            assert forgetting.cancelled()
        await until(lambda: "was cancelled, and what it had deleted may still be in the journal's files" in caplog.text)


async def test_a_read_that_ends_soon_is_waited_for_though_it_is_behind(path):
    """If reads overlap, one of them is always behind. They catch up only while the writers are kept out."""
    async with opened(path) as store:
        await write(store, "a", 1)
        with closing(sqlite3.connect(path)) as reader, closing(sqlite3.connect(path, timeout=0)) as writer:
            reader.executescript("BEGIN; SELECT count(*) FROM logs;")
            await write(store, "b", 1)
            clearing = asyncio.create_task(store._writer.call(lambda: store._writer.database.try_to_clear_wal(30)))
            await until(lambda: is_kept_out(writer))
        assert await clearing


def is_kept_out(writer):
    try:
        writer.executescript("BEGIN IMMEDIATE; ROLLBACK")
    except sqlite3.OperationalError:
        return True
    return False


async def test_an_actor_that_fails_to_forget_keeps_nothing_in_the_journal(path):
    class Stubborn(Agent):
        async def forget(self, resource, principal):
            raise RuntimeError("The tokens are still there.")

    async with System(Stubborn("clerk", model=CLERK.model), journal=path) as system:
        await system.run("acme-secret", principal="acme")
        with pytest.raises(RuntimeError):
            await system.journal.forget("acme")
        assert copies_of(b"acme", path) == 0


async def test_a_scrub_that_is_cut_off_by_closing_says_what_is_left(path):
    async with opened(path) as store:
        scrubbing = asyncio.create_task(store.scrub())
        await asyncio.sleep(0)
    with pytest.raises(JournalError, match="closed too soon, so what was just deleted is still in its files"):
        await scrubbing


@pytest.mark.parametrize("is_read_up_to_date", [False, True])
async def test_commits_go_on_while_an_erasure_waits_for_a_reader(path, monkeypatch, is_read_up_to_date):
    async with opened(path, lock_timeout=60) as store, opened(path, lock_timeout=5) as other:
        loop, has_tried, clear = asyncio.get_running_loop(), asyncio.Event(), Database.try_to_clear_wal

        def tell_and_clear(database, seconds):
            loop.call_soon_threadsafe(has_tried.set)
            return clear(database, seconds)

        monkeypatch.setattr(Database, "try_to_clear_wal", tell_and_clear)
        await write(store, "a", "acme-secret")
        with closing(sqlite3.connect(path)) as reader:
            await store.erase({"run": ["a"]})
            reader.executescript("BEGIN; SELECT count(*) FROM logs;")
            if not is_read_up_to_date:
                await write(store, "later", 1)
            scrubbing = asyncio.create_task(store.scrub())
            await has_tried.wait()
            await write(other, "theirs", 1)
            await write(store, "ours", 1)
            assert not scrubbing.done()
        await scrubbing
        assert copies_of(b"acme", path) == 0


async def test_erasures_behind_one_reader_share_their_tries_and_their_failure(path, monkeypatch):
    """Each try keeps the writers out for a while, so a try for each erasure would stall all runs."""
    passes, run = [], GapScrubber.run
    monkeypatch.setattr(GapScrubber, "run", lambda scrubber: passes.append(1) or run(scrubber))
    async with opened(path, lock_timeout=0.05) as store:
        await write(store, "a", "acme-secret")
        await store.erase({"run": ["a"]})
        with closing(sqlite3.connect(path)) as reader:
            reader.executescript("BEGIN; SELECT count(*) FROM logs;")
            errors = await asyncio.gather(*(store.scrub() for _ in range(10)), return_exceptions=True)
        assert all("is being read by another program" in str(error) for error in errors)
        assert len(passes) == 2  # The first had begun before the other nine were asked for.
        await asyncio.gather(*(store.scrub() for _ in range(10)))
        assert copies_of(b"acme", path) == 0


async def test_a_scrub_goes_on_for_the_others_when_the_caller_that_began_it_is_cancelled(path):
    async with opened(path) as store:
        await write(store, "a", "acme-secret")
        await store.erase({"run": ["a"]})
        first, second = (asyncio.create_task(store.scrub()) for _ in range(2))
        asyncio.get_running_loop().call_soon(first.cancel)
        await second
        assert first.cancelled() and copies_of(b"acme", path) == 0
