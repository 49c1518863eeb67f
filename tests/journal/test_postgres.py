import asyncio
import logging
import lzma
import os
import signal
import sys
import traceback
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from time import time
from urllib.parse import quote

import asyncpg
import pytest

from benchmarks.postgres_server import PostgresServer
from remit import Agent, DefinitionError, Journal, JournalError, PostgresStore, System, Unavailable
from remit.actors.journal.postgres import schema, scrubber, writer
from remit.actors.journal.store import ANYONE, Fenced, FullEntry, Held, Wanted
from remit.testing import FunctionModel
from tests.journal.desks import Desk, exchange, say, secret
from tests.journal.suite import SharedStoreSuite, entry, listed, mailbox_of, record, taken, values, write

LEASE = 1.0


class Nodes:
    """Opens stores on one new schema."""

    def __init__(self, stack):
        self.stack, self.schema = stack, f"t{os.urandom(6).hex()}"

    async def open(self, url, **options):
        await (store := PostgresStore(url, schema=self.schema, **options)).open()
        self.stack.push_async_callback(store.close)
        return store

    async def cable(self, server):
        cable = Cable(server)
        listener = await asyncio.start_server(cable.serve, "127.0.0.1", 0)
        self.stack.callback(listener.close)
        self.stack.callback(cable.cut)
        cable.url = f"{server.url_at(listener.sockets[0].getsockname()[1])}?sslmode=disable"
        return cable


class Cable:
    """A way to the server that can fail. `fault` strikes once, at the next request that has `marker` in it."""

    def __init__(self, server):
        self.port, self.ends, self.struck = server.port, [], asyncio.Event()
        self.marker = self.fault = None
        self.is_down = False

    def cut(self):
        for end in self.ends:
            end.close()

    async def serve(self, requests, client):
        if self.is_down:
            return client.close()
        replies, server = await asyncio.open_connection("127.0.0.1", self.port)
        self.ends += [client, server]
        fault = None

        async def up():
            nonlocal fault
            while data := await requests.read(2**20):
                if self.fault and self.marker in data:
                    fault, self.fault = self.fault, None
                if fault == "stall":  # All but the five bytes that let the server commit.
                    server.write(data[:-5])
                    return self.struck.set()
                if fault == "lose the request":
                    self.struck.set()
                    break
                server.write(data)
            server.close()

        async def down():
            while data := await replies.read(2**20):
                if fault == "lose the reply":
                    self.struck.set()
                    break
                client.write(data)
            client.close()

        await asyncio.gather(up(), down(), return_exceptions=True)


@pytest.fixture
async def nodes():
    async with AsyncExitStack() as stack:
        yield Nodes(stack)


async def hold(store, id="a"):
    log = await store.claim("run", id)
    log.append(record(1))
    log.describe(entry(id))
    await log.flush()
    return log


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


class TestPostgresStore(SharedStoreSuite):
    @pytest.fixture
    def url(self, postgres):
        return postgres.url

    @pytest.fixture
    async def store(self, nodes, url):
        return await nodes.open(url)

    @pytest.fixture
    async def other(self, nodes, url):
        return await nodes.open(url)

    async def test_an_id_may_be_longer_than_an_index_allows(self, store):
        outer = os.urandom(5_000).hex()
        for id in (outer, f"{outer}@@a", f"{outer}x@@a", "c@@\ud800\0", "c@@b@@c", "c@", "cc@@a", "@@c@@a"):
            await write(store, id, 1, shelf="conversation", status="idle", conversation=id)
        await write(store, "c@@run", 1)
        await store.claim("conversation", "c@@empty")
        assert await store.inner_conversations(outer) == [f"{outer}@@a"]
        assert await store.inner_conversations("c") == ["c@@b@@c", "c@@\ud800\0"]
        assert await store.inner_conversations("@@c") == ["@@c@@a"]
        assert await store.inner_logs("run", ["c", "cc", "c"]) == ["c@@run"]

    async def test_a_reclaim_sees_what_another_node_did(self, store, other):
        await (log := await hold(store)).release()
        await write(other, "a", 2)
        await (log := await store.reclaim("run", "a", log)).release()
        assert log.records == [record(1), record(2)]
        await (theirs := await other.claim("run", "a")).rewrite([record(3)], entry("a"))
        await theirs.release()
        await write(other, "a", 4)
        await (log := await store.reclaim("run", "a", log)).release()
        assert log.records == [record(3), record(4)]
        await other.delete("run", ["a"])
        await write(other, "a", 5)
        await write(other, "a", 6)
        assert (await store.reclaim("run", "a", log)).records == [record(5), record(6)]

    @pytest.mark.parametrize("turns", range(1, 6))
    async def test_a_cancelled_claim_holds_nothing(self, store, other, turns):
        claiming = asyncio.create_task(store.claim("run", "a"))
        for _ in range(turns):
            await asyncio.sleep(0)
        assert claiming.cancel()
        await asyncio.wait([claiming])
        await write(store, "a", 1)
        await write(other, "a", 2)

    async def test_nodes_that_contend_for_logs_lose_no_record(self, store, other):
        async def add(node, id):
            for _ in range(5):
                while True:
                    with suppress(Held):
                        log = await node.claim("run", id)
                        break
                log.append(record(len(log.records)))
                await log.release()

        await asyncio.gather(*(add(node, str(id)) for node in (store, other) for id in range(20)))
        assert [await values(store, str(id)) for id in range(20)] == [list(range(10))] * 20

    async def test_spending_is_summed(self, store):
        for id, principal, updated in [("a", "acme", 1.0), ("b", "acme", 5.0), ("c", None, 5.0)]:
            log, full = await hold(store, id), FullEntry(*entry(id, created=updated)._replace(principal=principal))
            full.spent = [1, 2, 3, 4, 5, 0.25, 6]
            log.describe(full)
            await log.release()
        assert await store.spent(ANYONE, 0) == [3, 6, 9, 12, 15, 0.75, 18]
        for filters in [("acme", 2), (None, 0)]:
            assert await store.spent(*filters) == [1, 2, 3, 4, 5, 0.25, 6]
        assert await store.spent("bolt", 0) == [0] * 7


class TestBehindPgBouncer(TestPostgresStore):
    @pytest.fixture
    def url(self, pgbouncer_url):
        return pgbouncer_url

    async def test_nothing_is_left_in_the_poolers_sessions(self, store, other, url):
        import asyncpg

        await hold(store)
        await store.send(other.node, b"x")
        connection = await asyncpg.connect(url, statement_cache_size=0)
        left = """SELECT ARRAY(SELECT name FROM pg_settings WHERE source = 'session' AND name !~ 'encoding|isolation'
            UNION ALL SELECT pg_listening_channels() UNION ALL SELECT name FROM pg_prepared_statements)"""
        assert [await connection.fetchval(left) for _ in range(12)] == [[]] * 12
        await connection.close()


# Opening.


async def test_a_url_is_a_journal(postgres, nodes):
    url = f"{postgres.url.replace('postgresql', 'postgres')}?application_name=desk&schema={nodes.schema}"
    url += "&connect_timeout=5&keepalives=1&channel_binding=prefer"
    async with System(Agent("a"), model=FunctionModel(lambda request: "hi"), journal=url) as system:
        await system.run("hello", run_id="r")
    async with Journal(url) as journal:
        assert (await journal.outcome("r")).output == "hi"
    assert postgres.sql(f"SELECT count(*) FROM {nodes.schema}.logs") == "1"
    assert postgres.sql(f"SELECT count(*) FROM {nodes.schema}.nodes") == "0"


async def test_many_nodes_can_make_and_migrate_a_schema_at_once(postgres, nodes, monkeypatch, tmp_path):
    first, *_ = await asyncio.gather(*(nodes.open(postgres.url) for _ in range(5)))
    await write(first, "a", 1)
    (script := tmp_path / "4.sql").write_text("ALTER TABLE logs ADD COLUMN added text;")
    monkeypatch.setitem(schema.MIGRATIONS, 4, [str(script)])
    with pytest.raises(JournalError, match="older format 3"):
        await nodes.open(postgres.url, create=False)
    newer, *_ = await asyncio.gather(*(nodes.open(postgres.url) for _ in range(3)))
    assert await values(newer, "a") == [1]
    monkeypatch.undo()
    with pytest.raises(JournalError, match="it has format 4, and this Remit reads 3"):
        await nodes.open(postgres.url)


async def test_a_journal_of_format_2_goes_on_beside_a_process_of_that_release(postgres):
    """The dump is of a journal that the release of that format wrote."""
    old = await asyncpg.connect(postgres.url)
    await old.execute(lzma.decompress(Path(__file__).with_name("postgres_format_2.sql.xz").read_bytes()).decode())
    await old.execute("SELECT format_2.beat('old', 60, true, NULL, '{}')")
    desk = Desk("postgres", None, postgres)
    async with desk.systems:
        system = await desk.open(journal=f"{postgres.url}?schema=format_2")
        assert (await system.journal.outcome("finished")).output == "re: hello"
        [question] = (await system.journal.outcome("waits")).waiting
        assert (await system.answer(question.id, approve=True)).output == "done"
        await say(system, "again", principal="acme")
        assert (await system.journal.messages("c"))[:2] == exchange("hello")
        assert await system.journal.forget("acme") == 4
    assert await old.fetchval("SELECT number FROM format_2.remit_format") == 3
    assert await old.fetchval("SELECT format_2.append('old', 1, '{99}', '{0}', '{block}')")
    await old.close()


async def test_a_schema_is_made_whole_or_not_at_all(postgres, nodes):
    postgres.sql(f"CREATE SCHEMA {nodes.schema} CREATE TABLE listing (line text)")
    with pytest.raises(JournalError):
        await nodes.open(postgres.url)
    assert postgres.sql(f"SELECT tablename FROM pg_tables WHERE schemaname = '{nodes.schema}'") == "listing"


async def test_a_database_that_publishes_all_its_tables_can_hold_a_journal(postgres, nodes):
    postgres.sql(f"CREATE DATABASE {nodes.schema}")
    owner = await asyncpg.connect(url := postgres.url.removesuffix("postgres") + nodes.schema)
    await owner.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    await owner.close()
    await write(store := await nodes.open(url), "a", 1)
    await store.delete("run", ["a"])
    assert await listed(store) == []


async def test_a_missing_or_foreign_schema_is_left_alone(postgres, nodes):
    with pytest.raises(JournalError, match="does not exist"):
        await nodes.open(postgres.url, create=False)
    postgres.sql(f"CREATE SCHEMA {nodes.schema} CREATE TABLE logs (line text)")
    with pytest.raises(JournalError, match="holds other tables"):
        await nodes.open(postgres.url)
    assert postgres.sql(f"SELECT tablename FROM pg_tables WHERE schemaname = '{nodes.schema}'") == "logs"


async def test_a_user_needs_no_more_than_a_schema_of_its_own(postgres, nodes):
    user, password = nodes.schema, "p@ss/w?rd#&:%"
    postgres.sql(f"CREATE USER {user} PASSWORD '{password}'; CREATE SCHEMA {user} AUTHORIZATION {user}")
    store = await nodes.open(f"postgresql://{user}:{quote(password, safe='')}@127.0.0.1:{postgres.port}/postgres")
    await write(store, "a", 1)
    await store.delete("run", ["a"])
    assert await listed(store) == []


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("postgresql://remit:{secret}@127.0.0.1:{port}/postgres", "Check the user and the password"),
        ("postgresql://remit@127.0.0.1:{port}/postgres?password={secret}", "Check the user and the password"),
        ("postgresql://remit:{right}@127.0.0.1:{port}/missing", "Create that database"),
        ("postgresql://remit:{right}@127.0.0.1:{port}/postgres?sslmode=odd", "cannot be used"),
        ("postgresql://remit:{right}@127.0.0.1:{port}/postgres?channel_binding=require", "does not support that"),
        (
            "postgresql://remit:{right}@127.0.0.1:{port}/postgres?sslmode=verify-ca&sslrootcert=ca.pem",
            "sslrootcert=ca.pem is",
        ),
        ("postgresql://remit:{right}@127.0.0.1:{port}/postgres?schema=a;b", "schema must be"),
        *(
            (f"postgresql://remit:{odd}@127.0.0.1:{{port}}/postgres", "Percent-encode")
            for odd in ("{secret}@a", "a@{secret}", "1/{secret}", "{secret}#", "1?a={secret}")
        ),
        ("postgresql://remit:{secret}", "Percent-encode"),
    ],
)
async def test_the_password_is_in_no_error(postgres, url, problem):
    url = url.format(secret=(wrong := secret()), right=postgres.password, port=postgres.port)
    shown = []
    with pytest.raises((JournalError, DefinitionError), match=problem) as caught:
        store = PostgresStore(url)
        shown += [repr(store), repr(vars(store))]
        await store.open()
    assert caught.value.__context__ is None
    shown += traceback.format_exception(caught.value)
    assert wrong not in "".join(shown) and postgres.password not in "".join(shown)


# Lost connections.


@pytest.mark.parametrize("fault", ["lose the request", "lose the reply", "stall"])
async def test_a_commit_that_is_cut_off_is_stored_once(postgres, nodes, fault):
    cable = await nodes.cable(postgres)
    store = await nodes.open(cable.url, lease=LEASE)
    log, last, name = await hold(store), await hold(store, "b"), store.node
    cable.marker, cable.fault = b"marker", fault
    log.append(record("marker"))
    last.append(record(2))
    _, _, new = await asyncio.gather(log.flush(), last.release(), store.claim("run", "c"))
    assert cable.struck.is_set() and store.node == name
    new.append(record(3))
    await new.flush()
    assert [await values(store, id) for id in "abc"] == [[1, "marker"], [1, 2], [3]]
    assert [(await store.look(id)).holder for id in "abc"] == [name, None, name]


@pytest.mark.parametrize("fault", ["lose the request", "lose the reply", "stall"])
async def test_a_commit_of_records_alone_that_is_cut_off_is_stored_once(postgres, nodes, fault):
    cable = await nodes.cable(postgres)
    store = await nodes.open(cable.url, lease=LEASE)
    log, name = await hold(store), store.node
    cable.marker, cable.fault = b"marker", fault
    for value in ("marker", 3):
        log.append(record(value))
        await log.flush()
    assert cable.struck.is_set() and store.node == name
    assert await values(store, "a") == [1, "marker", 3]


async def test_a_node_that_is_cut_off_in_mid_transaction_loses_its_runs(postgres, nodes):
    cable = await nodes.cable(postgres)
    store, other = await nodes.open(cable.url, lease=LEASE), await nodes.open(postgres.url, lease=LEASE)
    log, name = await hold(store), store.node
    cable.marker, cable.fault = b"marker", "stall"
    log.append(record("marker"))
    await cable.struck.wait()
    cable.is_down = True
    for end in cable.ends[::2]:  # The server is not told.
        end.transport.pause_reading()
    assert await taken(other, 1) == ["a"]
    await write(other, "a", 2, status="completed")
    claiming = asyncio.create_task(store.claim("run", "b"))
    cable.is_down = False
    cable.cut()
    with pytest.raises(Fenced):
        await log.flush()
    with pytest.raises(Fenced):
        log.append(record(3))
    await claiming
    assert (await other.look("b")).holder == store.node != name
    assert await values(store, "a") == [1, 2]
    mailbox = mailbox_of(store)
    assert (await other.send(name, b"old"), await other.send(store.node, b"new")) == (False, True)
    assert await mailbox.get() == b"new"


async def test_a_node_that_runs_out_of_patience_frees_its_runs_and_goes_on(postgres, nodes, caplog):
    cable = await nodes.cable(postgres)
    store = await nodes.open(cable.url, patience=0.2)
    log, cable.is_down = await hold(store), True
    cable.cut()
    log.append(record(2))
    for call in (log.flush, lambda: store.read_if_sound("a"), lambda: store.claim("run", "b")):
        with pytest.raises(Unavailable, match="cannot be reached"):
            await call()
    cable.is_down = False
    assert (await store.claim("run", "a")).records == [record(1)]
    assert "cannot be reached" in caplog.text and postgres.password not in caplog.text


async def test_a_statement_that_hangs_is_given_up(postgres, nodes):
    import asyncpg

    store, blocker = await nodes.open(postgres.url, lease=0.25, patience=0.01), await asyncpg.connect(postgres.url)
    await store.read("run", "a")
    await blocker.execute(f"BEGIN; LOCK {nodes.schema}.blocks")
    with pytest.raises(Unavailable, match="TimeoutError"):
        await store.read("run", "a")
    await blocker.close()
    assert await store.read("run", "a") == []


async def test_a_server_that_has_lost_commits_fences_the_node(postgres, nodes):
    log = await hold(store := await nodes.open(postgres.url))
    postgres.sql(f"UPDATE {nodes.schema}.fences SET number = number - 1")
    log.append(record(2))
    with pytest.raises(Fenced):
        await log.flush()
    assert (await store.claim("run", "a")).records == [record(1)]


async def test_a_commit_that_is_sent_again_waits_for_the_standby(own_postgres, nodes):
    server, name = own_postgres, nodes.schema
    server.sql("ALTER USER remit SET synchronous_commit = off")  # Only the commits of records wait.
    log = await hold(await nodes.open(server.url))

    async def require_standby(standby):
        server.sql(f"ALTER SYSTEM SET synchronous_standby_names = '{standby}'")
        server.sql("SELECT pg_reload_conf()")
        await until(lambda: server.sql("SHOW synchronous_standby_names") == standby)
        server.sql("CHECKPOINT")  # It is the checkpointer that tells the others.

    def waiting():
        return server.sql("SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'")

    await require_standby("absent")
    log.append(record(2))
    flushing = asyncio.create_task(log.flush())
    await until(waiting)
    server.sql(f"SELECT pg_terminate_backend({waiting()}, 10000)")
    await until(lambda: flushing.done() or waiting())
    assert not flushing.done()
    await require_standby("")
    await flushing
    assert server.sql(f"SELECT count(*) FROM {name}.blocks") == "2"


# Processes and servers that stop.

HOLDER = """
import asyncio, sys
from benchmarks.postgres_server import PostgresServer
from remit import PostgresStore
from remit.actors.journal.store import Fenced
from tests.journal.suite import entry, record

async def main():
    await (store := PostgresStore(sys.argv[1], lease=float(sys.argv[2]))).open()
    log = await store.claim("run", "a")
    log.describe(entry("a"))
    try:
        while True:
            log.append(record(len(log.records)))
            await log.flush()
            if len(log.records) == 20:
                print("writing", flush=True)
    except Fenced:
        print("fenced", flush=True)
    await store.close()

asyncio.run(main())
"""


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
async def test_the_runs_of_a_dead_or_frozen_process_go_on_elsewhere(request, postgres, nodes, how, pooled):
    url = request.getfixturevalue("pgbouncer_url") if pooled else postgres.url
    store, arguments = await nodes.open(url, lease=LEASE), [f"{url}?schema={nodes.schema}", str(LEASE)]
    holder = await asyncio.create_subprocess_exec(sys.executable, "-c", HOLDER, *arguments, stdout=-1)
    try:
        assert await holder.stdout.readline() == b"writing\n"
        holder.send_signal(how)
        async with asyncio.timeout(15):
            assert await taken(store, 1) == ["a"]
        await write(store, "a", "taken over")
        if how == signal.SIGSTOP:
            holder.send_signal(signal.SIGCONT)
            assert await holder.stdout.readline() == b"fenced\n"
    finally:
        with suppress(ProcessLookupError):
            holder.kill()
        await holder.wait()
    *before, last = await values(store, "a")
    assert (before, last) == (list(range(len(before))), "taken over") and len(before) >= 20


@pytest.mark.parametrize("how", ["stop", "kill", "freeze"])
async def test_a_server_that_is_away_for_longer_than_a_lease_costs_no_run(own_postgres, nodes, how):
    server, lease, is_writing = own_postgres, 2 * LEASE, True
    stores = [await nodes.open(server.url, lease=lease) for _ in range(3)]
    names, logs = [store.node for store in stores], [await hold(store, store.node) for store in stores]

    async def keep_writing(log):
        while is_writing:
            log.append(record(len(log.records) + 1))
            await log.flush()

    writing = asyncio.gather(*map(keep_writing, logs[1:]))
    await until(lambda: len(logs[1].records) > 10)
    await asyncio.to_thread(getattr(server, how))
    await asyncio.sleep(1.3 * lease)
    if how == "freeze":
        server.thaw()
    else:
        with pytest.raises(Unavailable):
            await nodes.open(server.url)
        await asyncio.to_thread(server.start)
        await nodes.open(server.url, lease=lease)
    await asyncio.sleep(lease / 2)
    is_writing = False
    await writing
    assert [(await stores[0].look(name)).holder for name in names] == names
    assert await stores[0].take_due(Wanted(["desk"], time(), 9)) == []
    for name, log in zip(names, logs, strict=True):
        assert await values(stores[0], name) == list(range(1, len(log.records) + 1))
    mailbox = mailbox_of(stores[1])
    while mailbox.empty():
        await stores[0].send(names[1], b"x")


# Commits and erasure.


async def test_many_runs_share_their_commits(postgres, nodes):
    store = await nodes.open(postgres.url)
    await asyncio.gather(*(write(store, str(id), 1, 2) for id in range(200)))
    assert int(postgres.sql(f"SELECT number FROM {nodes.schema}.fences")) <= 8


async def test_the_server_stores_some_of_a_crowd_while_the_rest_go_on(postgres, nodes):
    store = await nodes.open(postgres.url)
    logs = [await store.begin(str(id)) for id in range(200)]

    async def write_twice(log):
        log.append(record(1))
        await log.flush()
        is_any_on_its_way = any(each.sending for each in logs)
        log.append(record(2))
        await log.flush()
        return is_any_on_its_way

    assert sum(await asyncio.gather(*map(write_twice, logs))) >= 100


async def test_commits_do_not_slow_down_during_a_long_transaction(postgres, nodes):
    import asyncpg

    name, backup = nodes.schema, await asyncpg.connect(postgres.url)
    store = await nodes.open(f"{postgres.url}?application_name={name}")
    await backup.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    log, commits = await hold(store), 2_000
    for number in range(commits):
        log.append(record(number))
        await log.flush()
    await store.close()
    await backup.close()
    await until(lambda: not postgres.sql(f"SELECT pid FROM pg_stat_activity WHERE application_name = '{name}'"))
    pages = f"SELECT heap_blks_hit FROM pg_statio_user_tables WHERE relid = '{name}.fences'::regclass"
    assert commits < int(postgres.sql(pages)) < 5 * commits


async def test_more_than_fits_a_commit_is_stored_in_order(postgres, nodes, monkeypatch):
    monkeypatch.setattr(writer, "COMMIT_BYTES", 100)
    store = await nodes.open(postgres.url)
    await asyncio.gather(*(write(store, id, *range(30)) for id in "ab"))
    assert [await values(store, id) for id in await listed(store)] == [list(range(30))] * 2
    assert int(postgres.sql(f"SELECT number FROM {nodes.schema}.fences")) > 10


async def test_plans_that_were_made_for_small_tables_do_not_scan_large_ones(postgres, nodes):
    store, name = await nodes.open(f"{postgres.url}?application_name={nodes.schema}"), nodes.schema

    async def use(id):
        await write(store, id, 1)
        await (await store.claim("run", id)).release()
        await store.look(id)
        await store.take_due(Wanted(["desk"], time(), 5))
        await store.postpone(id, 5)
        await store.inner_conversations(id)
        await store.spent("acme", 0)
        for filters in ({"limit": 5}, {"principal": "acme"}, {"conversation": "c"}, {"status": ["waiting"]}):
            await store.entries("run", **filters)

    await write(store, "a", 1)
    postgres.sql(f"ALTER TABLE {name}.logs SET (autovacuum_enabled = off)")
    postgres.sql(f"VACUUM ANALYZE {name}.logs, {name}.blocks")
    await use("b")
    postgres.sql(
        f"""INSERT INTO {name}.logs (key, shelf, status, principal, created, updated, entry)
        SELECT int4send(n), shelf, 'completed', principal, n, n, entry
        FROM (SELECT * FROM {name}.logs LIMIT 1) AS one, generate_series(1, 5000) AS n"""
    )
    await use("c")
    await store.close()
    await until(lambda: not postgres.sql(f"SELECT pid FROM pg_stat_activity WHERE application_name = '{name}'"))
    read = f"SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relid = '{name}.logs'::regclass"
    assert 0 < int(postgres.sql(read)) < 1_000


async def test_a_missing_block_is_reported_and_the_log_can_be_deleted(postgres, nodes):
    store = await nodes.open(postgres.url)
    await write(store, "a", 1)
    await write(store, "a", 2)
    postgres.sql(f"DELETE FROM {nodes.schema}.blocks WHERE place = 0")
    with pytest.raises(JournalError, match="records are missing"):
        await store.claim("run", "a")
    assert await store.read_if_sound("a") == []
    await store.delete("run", ["a"])
    assert await listed(store) == []


@pytest.mark.parametrize("obstacle", [None, "large", "busy"])
async def test_erased_text_leaves_the_files_or_the_way_out_is_logged(postgres, nodes, monkeypatch, caplog, obstacle):
    import asyncpg

    store, other, text = await nodes.open(postgres.url), await nodes.open(postgres.url), secret()

    def is_in_files():
        return any(text.encode() in path.read_bytes() for path in postgres.table_files(nodes.schema))

    await write(store, "kept", 1)
    await write(store, "a", text, title=text)
    await store.send(other.node, text.encode())
    postgres.sql(f"ANALYZE {nodes.schema}.logs, {nodes.schema}.blocks, {nodes.schema}.mail")
    assert is_in_files()
    reader = await asyncpg.connect(postgres.url)
    if obstacle == "large":
        monkeypatch.setattr(scrubber, "SCRUBBED_BYTES", 0)
    elif obstacle == "busy":
        await reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    with caplog.at_level(logging.WARNING, "remit"):
        await store.delete("run", ["a"])
    await reader.close()
    assert (await listed(store), is_in_files(), bool(caplog.text)) == (["kept"], bool(obstacle), bool(obstacle))
    if obstacle:
        postgres.sql(caplog.text.partition("run: ")[2])
        assert not is_in_files()


async def test_erased_text_leaves_the_files_of_long_values_and_of_indexes(postgres, nodes):
    store, text = await nodes.open(postgres.url), secret()
    noise = os.urandom(20_000)

    def files_with(data):
        return [path for path in postgres.table_files(nodes.schema) if data in path.read_bytes()]

    def file_of(relation):
        return postgres.data / postgres.sql(f"SELECT pg_relation_filepath({relation})")

    await write(store, "kept", 1)
    await write(store, f"a@@{text}", noise)
    long_values = f"(SELECT reltoastrelid FROM pg_class WHERE oid = '{nodes.schema}.blocks'::regclass)"
    assert files_with(noise[500:532]) == [file_of(long_values)]
    assert file_of(f"'{nodes.schema}.logs_by_inner_id'") in files_with(text.encode())
    await store.delete("run", [f"a@@{text}"])
    assert files_with(noise[500:532]) == files_with(text.encode()) == []


def is_in_any_file(server, text):
    return any(text.encode() in path.read_bytes() for path in server.data.rglob("*") if path.is_file())


async def test_erased_text_leaves_the_write_ahead_log_once_the_server_is_set_up_as_the_manual_says(
    postgres, nodes, caplog
):
    caplog.set_level(logging.INFO, "remit")
    with PostgresServer(autovacuum="off") as server:
        server.sql(f"CREATE USER app PASSWORD 'pw'; CREATE SCHEMA {nodes.schema} AUTHORIZATION app")
        store, texts = await nodes.open(f"postgresql://app:pw@127.0.0.1:{server.port}/postgres"), []

        async def write_and_delete():
            texts.append(text := secret())
            await write(store, "a", text, title=text)
            await store.delete("run", ["a"])
            return [is_in_any_file(server, text) for text in texts]

        assert await write_and_delete() == [True]
        assert "stays in the server's write-ahead log" in caplog.text
        server.sql("SELECT pg_switch_wal(); CHECKPOINT")  # That segment is kept for reuse, with the text in it.
        server.sql("ALTER SYSTEM SET wal_recycle = off")
        server.sql("SELECT pg_reload_conf()")
        await until(lambda: server.sql("SHOW wal_recycle") == "off")
        assert await write_and_delete() == [True, True]
        server.sql("GRANT pg_checkpoint TO app; GRANT EXECUTE ON FUNCTION pg_switch_wal, pg_ls_waldir TO app")
        assert await write_and_delete() == [False, False, False]
        assert "WARNING" not in [each.levelname for each in caplog.records if "deleted" in each.message]
        server.sql("SELECT pg_create_physical_replication_slot('standby', true)")
        assert await write_and_delete() == [False, False, False, True]
        assert "replication slot" in caplog.text
        await store.close()


async def test_an_erasure_drops_the_log_itself_though_another_node_has_written_the_tables_anew(postgres, nodes):
    with PostgresServer(wal_recycle="off", autovacuum="off") as server:
        server.sql("GRANT pg_checkpoint TO remit")
        store, text = await nodes.open(server.url), secret()
        await write(store, "a", text)
        await store.erase({"run": ["a"]})
        mark = server.sql(f"SELECT {nodes.schema}.mark()")
        assert server.sql(f"SELECT {nodes.schema}.scrub('{mark}', 1000000000)") == "done"
        assert is_in_any_file(server, text)
        await store.scrub()
        assert not is_in_any_file(server, text)
        await store.close()


async def test_a_superuser_forces_no_checkpoint_on_the_server_without_the_grant(postgres, nodes):
    with PostgresServer(wal_recycle="off") as server:
        store = await nodes.open(server.url)

        async def checkpoints_of_an_erasure():
            before = server.log().count("checkpoint starting")
            await write(store, "a", 1)
            await store.delete("run", ["a"])
            return server.log().count("checkpoint starting") - before

        assert await checkpoints_of_an_erasure() == 0
        server.sql("GRANT pg_checkpoint TO remit")
        assert await checkpoints_of_an_erasure() == 1
        await store.close()


async def test_a_prune_of_nothing_writes_the_tables_anew_only_if_an_erasure_could_not(postgres, nodes):
    store, other, text = await nodes.open(postgres.url), await nodes.open(postgres.url), secret()
    reader = await asyncpg.connect(postgres.url)
    await write(store, "a", text)
    await reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    await store.delete("run", ["a"])
    await reader.close()
    await store.close()
    assert any(text.encode() in path.read_bytes() for path in postgres.table_files(nodes.schema))
    await Journal(other).prune(3_600)
    assert not any(text.encode() in path.read_bytes() for path in postgres.table_files(nodes.schema))
    files = postgres.table_files(nodes.schema)
    await Journal(other).prune(3_600)
    assert postgres.table_files(nodes.schema) == files


async def test_erasures_wait_for_one_long_transaction_only_once(postgres, nodes):
    with PostgresServer(log_statement="all") as server:
        store, reader = await nodes.open(server.url), await asyncpg.connect(server.url)

        async def tries_to_erase(ids):
            before = server.log().count('".scrub(')
            await asyncio.gather(*(store.delete("run", [id]) for id in ids))
            return server.log().count('".scrub(') - before

        for id in "abcdefgh":
            await write(store, id, 1)
        await reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        assert await tries_to_erase("a") > 1
        assert await tries_to_erase("b") == 1
        assert await tries_to_erase("cdefg") <= 2
        await reader.close()
        await write(store, "h", text := secret())
        await tries_to_erase("h")
        assert not any(text.encode() in path.read_bytes() for path in server.table_files(nodes.schema))
        await store.close()


@pytest.mark.parametrize("fault", ["lose the request", "lose the reply"])
async def test_a_log_that_is_begun_in_a_repeated_commit_is_stored_once(postgres, nodes, fault):
    cable = await nodes.cable(postgres)
    store = await nodes.open(cable.url)
    cable.marker, cable.fault = b"marker", fault
    log = await store.begin("a")
    log.append(record("marker"))
    log.describe(entry("a"))
    await log.release()
    assert cable.struck.is_set()
    assert (await store.claim("run", "a")).records == [record("marker")]


async def test_a_new_run_does_not_outlast_the_claim_on_its_conversation(postgres, nodes, monkeypatch):
    monkeypatch.setattr(writer, "_LINGER", 600)
    store = await nodes.open(postgres.url, lease=LEASE)
    conversation, log, name = await store.claim("conversation", "c"), await store.begin("a"), store.node
    for each in (log, conversation):
        each.append(record(1))
    postgres.sql(f"SELECT {nodes.schema}.retire('{name}')")
    await until(lambda: store.node != name)
    for each in (conversation, log):
        with pytest.raises(Fenced):
            await each.flush()
    assert await store.read("run", "a") == []


async def test_a_new_run_is_refused_whole_if_a_rival_lets_its_id_go_in_mid_commit(postgres, nodes):
    store, other = await nodes.open(postgres.url), await nodes.open(postgres.url)
    theirs, gate = await other.claim("run", "a"), await asyncpg.connect(postgres.url)
    nodes.stack.push_async_callback(gate.close)
    await gate.execute(
        f"""CREATE FUNCTION {nodes.schema}.pause() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock(7); RETURN NULL; END';
        CREATE TRIGGER pause AFTER INSERT ON {nodes.schema}.blocks EXECUTE FUNCTION {nodes.schema}.pause();
        SELECT pg_advisory_lock(7)"""
    )

    async def begun_or_blocked(work, blocked):
        task = asyncio.create_task(work)
        while not task.done() and await gate.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted") < blocked:
            pass
        return task

    log = await store.begin("a")
    log.append(record(1))
    log.describe(entry("a"))
    flushing, releasing = await begun_or_blocked(log.flush(), 1), await begun_or_blocked(theirs.release(), 2)
    await gate.execute("SELECT pg_advisory_unlock(7)")
    with pytest.raises(Fenced):
        await flushing
    await releasing
    assert await store.look("a") == (None, None)
