"""Writes the fixtures in this folder. It runs only on the release that wrote format 1, from a clean checkout of that:

    cd OLD_CHECKOUT && PYTHONPATH=THIS_CHECKOUT .venv/bin/python -m tests.format_1.write [SCENARIO ...]

Names limit it to those scenarios, and leave the others' fixtures as they are. `sqlite.json.xz` and `nats.json.xz` hold
the journals, and `expected.json.xz` what that release made of them. Read one with `xzcat`.
"""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import traceback
import zlib
from base64 import b64decode
from pathlib import Path

import nats

import remit
from benchmarks.nats_servers import Servers
from remit.testing import replay
from tests.format_1.observing import (
    UNFINISHED,
    add_a_turn,
    finish,
    open_system,
    own_runs,
    read,
    result_of,
)
from tests.format_1.scenarios import SCENARIOS, die_at_the_gate, leave_a_dead_letter
from tests.format_1.stores import FOLDER, NatsNamespace, SqliteFile, body_of, load, save
from tests.format_1.world import World

RELEASE = "60e0bb3"
CHECKOUT = Path(remit.__file__).parent.parent
# Remit keeps 8 KiB of a message for headers, so a block of over 4 KiB goes to the object store.
MAX_PAYLOAD = 12_288


def require_the_release():
    def git(*arguments):
        return subprocess.check_output(["git", "-C", CHECKOUT, *arguments], text=True)

    assert git("rev-parse", "HEAD").startswith(RELEASE), f"remit was imported from {CHECKOUT}, which is not {RELEASE}"
    assert not git("status", "--porcelain"), f"{CHECKOUT} has changes"


def keep_folders_out_of_tracebacks():
    """A stored failure holds its traceback."""
    original = traceback.format_exception

    def format_exception(*arguments, **options):
        return [re.sub(r'File "[^"]*/', 'File "', line) for line in original(*arguments, **options)]

    traceback.format_exception = format_exception


def decoded(kind, dump):
    """Every piece of a dump, with its hex, base64 and compression undone."""
    yield json.dumps(dump).encode()
    if kind == "sqlite":
        blocks = [bytes.fromhex(text) for text in re.findall(r"X'(\w*)'", "\n".join(dump))]
    else:
        log, *others = (stream["messages"] for stream in dump)
        yield from (b64decode(each["headers"]["Remit-Head"]) for each in log if each["headers"])
        blocks = [body_of(each)[1:] for each in log] + [body_of(each) for stream in others for each in stream]
    for block in blocks:
        is_compressed = block[4:5] == b"z" and zlib.crc32(block[4:]).to_bytes(4) == block[:4]
        yield zlib.decompress(block[5:]) if is_compressed else block


def require_no_paths(pieces):
    folders = [CHECKOUT, FOLDER.parent.parent, Path.home(), sys.prefix, sys.base_prefix, tempfile.gettempdir()]
    for piece in pieces:
        for text in [*(f"{folder}/" for folder in folders), 'File "/']:
            assert text.encode() not in piece, f"{text} is in {piece!r:.2000}"


async def send_what_is_no_ticket(system, place):
    """It becomes the other kind of dead letter."""
    async with await nats.connect(place.url) as client:
        await client.jetstream().publish(f"{place.namespace}.work.default", b"not a ticket")
    while len(await system.journal.runs(status=["dead_letter"])) < 2:
        await asyncio.sleep(0.01)


async def until_the_queue_is_empty(place):
    """A worker spends a run's ticket a moment after the run's outcome is known."""
    async with await nats.connect(place.url) as client:
        while (await client.jetstream().stream_info(f"{place.namespace}_work")).state.messages:
            await asyncio.sleep(0.01)


async def write_journal(scenario, new_place, folder):
    dump = None
    for process in scenario.processes:
        place, world = await new_place(dump), World(folder, writing=True)
        settings = {"patience": 0.5} if process is leave_a_dead_letter else {}
        async with open_system(scenario, world, place, **settings) as system:
            await process(system, world)
            if process is die_at_the_gate:
                # A copy of a live journal is what a process that was killed just now would leave.
                dump = await place.dump()
                continue
            if process is leave_a_dead_letter:
                await send_what_is_no_ticket(system, place)
            if place.kind == "nats":
                await until_the_queue_is_empty(place)
        dump = await place.dump()
    return dump


async def observe(scenario, new_place, folder, dump):
    place = await new_place(dump)
    expected = {"read": await read(place), "replayed": {}}
    runs = expected["read"]["runs"]
    assert any(run["status"] in UNFINISHED for run in runs), "no run is left unfinished"
    # A pinned contract's steps are in another run's log, which `replay` does not read.
    for run in [] if scenario.pools else own_runs(runs):
        if run["status"] == "dead_letter":
            continue
        try:
            outcome = await replay(scenario.build(World(folder)), place.store(), run["id"])
        except remit.ReplayError:
            # The release does not replay a run that is under way, or that waits inside a tool.
            if run["status"] not in UNFINISHED:
                raise
        else:
            expected["replayed"][run["id"]] = result_of(outcome)
    async with open_system(scenario, world := World(folder), await new_place(dump)) as system:
        expected["denied"] = await finish(system, scenario, world, runs, approve=False)
    async with open_system(scenario, world := World(folder), place) as system:
        expected["approved"] = await finish(system, scenario, world, runs, approve=True)
    async with open_system(scenario, world := World(folder), place) as system:
        expected["later"] = await add_a_turn(system, world)
    return expected


async def write(scenario, kind, url, folder):
    async def new_place(dump):
        place = SqliteFile(folder) if kind == "sqlite" else NatsNamespace(url)
        if dump is not None:
            await place.restore(dump)
        return place

    async with asyncio.timeout(30):
        dump = await write_journal(scenario, new_place, folder)
        expected = await observe(scenario, new_place, folder, dump)
    if (scenario.name, kind) == ("value_in_the_object_store", "nats"):
        assert dump[-1]["messages"], "nothing went to the object store"
    require_no_paths([*decoded(kind, dump), json.dumps(expected).encode()])
    return dump, expected


def main(names):
    require_the_release()
    keep_folders_out_of_tracebacks()
    files = {name: load(name) if names else {} for name in ("sqlite", "nats", "expected")}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (config := folder / "nats.conf").write_text(f"max_payload: {MAX_PAYLOAD}\n")
        with Servers(folder, 1, "-c", str(config)) as servers:
            for name in names or SCENARIOS:
                for kind in SCENARIOS[name].stores:
                    print(name, "on", kind, flush=True)
                    dump, expected = asyncio.run(write(SCENARIOS[name], kind, servers.url, folder))
                    files[kind][name] = dump
                    files["expected"].setdefault(name, {})[kind] = expected
    for name, content in files.items():
        save(name, content)


if __name__ == "__main__":
    main(sys.argv[1:])
