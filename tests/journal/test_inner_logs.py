"""The runs and histories of pinned contracts go with the log that they are part of, on every shared store."""

import os

import pytest

from remit import Busy, Journal, PostgresStore
from remit.actors.journal.erasure import Eraser
from remit.actors.journal.nats.store import NatsStore
from remit.actors.journal.records import ValueKept
from remit.actors.journal.sqlite.store import SqliteStore
from tests.journal.suite import entry, listed

INNER_RUNS = ["r@@0", "r@@0@@1"]


@pytest.fixture(params=["sqlite", "nats", "postgres"])
async def store(request, tmp_path):
    if request.param == "nats":
        store = NatsStore(request.getfixturevalue("nats_servers").url, namespace=f"t{os.urandom(6).hex()}")
    elif request.param == "postgres":
        store = PostgresStore(request.getfixturevalue("postgres").url, schema=f"t{os.urandom(6).hex()}")
    else:
        store = SqliteStore(tmp_path / "desk.db")
    async with Journal(store):
        await write(store, "run", "desk", "r", "r2", "r@@mine")
        await write(store, "run", "clerk@pool", *INNER_RUNS, "r2@@0")
        await write(store, "conversation", "desk", "c", "c@@mine")
        await write(store, "conversation", "clerk@pool", "c@@clerk", "@@r@@clerk", "@@r@@0@@clerk", "@@r2@@clerk")
        yield store


async def write(store, shelf, actor, *ids):
    for id in ids:
        log = await store.claim(shelf, id)
        log.append(ValueKept("0", actor, 1.0, 1))
        log.describe(entry(id, "completed"))
        await log.release()


async def erase(store, runs, conversations=()):
    await Eraser(store, lambda ids: None).logs(runs, conversations)


async def test_inner_logs_go_and_those_that_only_look_alike_stay(store):
    await erase(store, ["r"], ["c"])
    assert set(await listed(store)) == {"r2", "r2@@0", "r@@mine"}
    assert set(await listed(store, "conversation")) == {"c@@mine", "@@r2@@clerk"}


@pytest.mark.parametrize(("shelf", "id"), [("run", "r@@0@@1"), ("conversation", "c@@clerk"), ("run", "r")])
async def test_none_goes_while_one_is_held(store, shelf, id):
    await store.claim(shelf, id)
    with pytest.raises(Busy):
        await erase(store, ["r"], ["c"])
    assert (len(await listed(store)), len(await listed(store, "conversation"))) == (6, 6)


async def test_a_contract_that_begins_meanwhile_is_not_left_behind(store, monkeypatch):
    erase_logs = store.erase

    async def after_a_contract(*arguments):
        await write(store, "run", "clerk@pool", "r@@late")
        await erase_logs(*arguments)

    monkeypatch.setattr(store, "erase", after_a_contract)
    with pytest.raises(Busy):
        await erase(store, ["r"])
    await erase(store, ["r"])
    assert set(await listed(store)) == {"r2", "r2@@0", "r@@mine"}
