"""What the NATS store's calls cost in a large namespace, on a server at 127.0.0.1.

    python -m benchmarks.nats_store [--old 0] [--runs 100000] [--timers 1000000] [--held 10000] [--servers 1]

Half of the runs have finished, and half sleep. The timers beyond theirs are tickets without a log. Before them
come the `--old` finished runs, which are written in bulk with one message of records each.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
from time import perf_counter, time

from benchmarks.nats_servers import Servers
from remit import Journal, Question
from remit.actors.journal.encoding import pack_alone
from remit.actors.journal.nats.labels import is_principal, key_of, labels_of, subject_of
from remit.actors.journal.nats.store import NatsStore
from remit.actors.journal.nats.subject import Head, LogSubject
from remit.actors.journal.nats.tickets import DueQueues, RunTicket
from remit.actors.journal.records import ValueKept
from remit.actors.journal.store import FullEntry, Wanted

MONTH = 30 * 86_400


async def store_run(store, id, status, due=None, asked=(), release=True):
    log, now, principal = await store.claim("run", id), time(), f"user {random.randrange(1_000)}"
    for each in dict.fromkeys(("running", status)):
        entry = FullEntry(id, each, "desk", "desk", None, "A title", now, now, principal)
        entry.due, entry.asked = due, asked
        log.append(ValueKept("0", "desk", now, "text " * 40))
        log.describe(entry)
        await log.flush()
    if release:
        await log.release()


async def for_each(count, work):
    numbers = iter(range(count))

    async def worker():
        for number in numbers:
            await work(number)

    await asyncio.gather(*(worker() for _ in range(100)))


def report(name, seconds):
    print(
        f"{name:<48}{statistics.median(seconds) * 1e3:9.1f} ms median{max(seconds) * 1e3:9.1f} ms at most", flush=True
    )


async def timed(name, call, repeats=40):
    seconds = []
    for _ in range(repeats):
        began = perf_counter()
        await call()
        seconds.append(perf_counter() - began)
    report(name, seconds)


async def fill_in_bulk(wire, count):
    """Nobody else writes, so the sequences are known without waiting for each acknowledgement."""
    last = (await wire.js.stream_info(wire.logs)).state.last_seq
    body = await wire.wrap(pack_alone(ValueKept("0", "desk", time(), "text " * 40)))
    for number in range(count):
        log, now, pointers = LogSubject(wire, "run", f"old {number}"), time(), {}
        entry = FullEntry(log.id, "completed", "desk", "desk", None, "A title", now, now, f"user {number % 1_000}")
        for label in labels_of("run", entry):
            pointer = json.dumps([log.key, now, [now, *entry.spent] if is_principal(label) else []]).encode()
            pointers[label] = [last + 1, last := last + 2]
            for _ in range(2):
                await wire.nc.publish(subject_of(wire, "run", label), pointer)
        headers, last = {"Remit-Head": log._as_header(Head(None, entry, 0, pointers))}, last + 1
        if number % 500 and number < count - 1:
            await wire.nc.publish(log.address, body, headers=headers)
        else:
            assert (await wire.js.publish(log.address, body, headers=headers, timeout=60)).seq == last


async def fill(store, runs, timers):
    def far_off():
        return time() + 3_600 + random.uniform(0, MONTH)

    async def run(number):
        if number % (runs // 20) == 0:
            question = Question(id=f"{number}:0", kind="question", actor="desk", prompt="Go on?")
            await store_run(store, str(number), "waiting", asked=[(time(), question)])
        else:
            await store_run(store, str(number), *(("completed",) if number % 2 else ("waiting", far_off())))

    async def timer(number):
        ticket = RunTicket(log=key_of(f"t{number}"), sequence=1, actor=key_of("desk"), due=far_off())
        await tickets.file(ticket, time(), str(number))

    tickets, began = DueQueues(store.wire), perf_counter()
    await for_each(runs, run)
    print(f"{runs:,} runs stored, {runs / (perf_counter() - began):,.0f} a second", flush=True)
    await for_each(timers - runs // 2, timer)


async def take(store, id):
    while id not in [entry.id for entry in await store.take_due(Wanted(["desk"], time(), 10))]:
        await asyncio.sleep(0.01)


async def measure(store, other, held):
    journal, late, taken = Journal(other), [], []
    await timed("runs(limit=20)", lambda: journal.runs(limit=20))
    for status in ("completed", "waiting", "running"):
        await timed(f"runs(status={status!r}, limit=20)", lambda status=status: journal.runs(status=status, limit=20))
    await timed("runs(principal=..., limit=20)", lambda: journal.runs(principal="user 7", limit=20), 10)
    await timed("the inbox, with 20 questions", journal.questions, 10)
    await timed("inner_conversations", lambda: other.inner_conversations("c"))
    await timed("usage(principal=...)", lambda: journal.usage(principal="user 7"), 10)
    await timed("pruning when nothing is old", lambda: journal.prune(86_400), 10)
    await for_each(held, lambda number: store_run(store, f"held {number}", "running", release=False))
    await timed("take_due with nothing due", lambda: other.take_due(Wanted(["desk"], time(), 10)))
    for id in map("due {}".format, range(10)):
        await store_run(store, id, "running")
        began = perf_counter()
        await take(other, id)
        taken.append(perf_counter() - began)
        await store_run(other, id, "waiting", due := time() + random.uniform(0.5, 1.5))
        await take(other, id)
        late.append(time() - due)
        await store_run(other, id, "completed")
    report("take_due with one run due", taken)
    report("a timer is late by, asking every 10 ms", late)
    await timed("one mail and its receipt", lambda: store.send(other.node, b"x" * 100), 1_000)
    await timed("10,000 mails, 100 at a time", lambda: for_each(10_000, lambda _: store.send(other.node, b"x")), 1)
    oldest = [str(number) for number in range(1, 1_000, 2)]
    await timed("erasing 500 of the oldest runs", lambda: other.delete("run", oldest), 1)
    await store.wire.nc.close()
    began, orphans = perf_counter(), set()
    while len(orphans) < held:
        ids = {entry.id for entry in await other.take_due(Wanted(["desk"], time(), 100))} - orphans
        if ids and not orphans:
            report("a dead node's first run is offered after", [perf_counter() - began])
        orphans |= ids
        await asyncio.gather(*(other.claim("run", id) for id in ids), asyncio.sleep(0.01))
    report(f"and the last of {held:,} is claimed after", [perf_counter() - began])


async def main(url, options):
    store, other = NatsStore(url), NatsStore(url)
    async with Journal(store), Journal(other):
        await fill_in_bulk(store.wire, options.old)
        await fill(store, options.runs, options.timers)
        await measure(store, other, options.held)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"old": 0, "runs": 100_000, "timers": 1_000_000, "held": 10_000, "servers": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Servers(folder, options.servers) as servers:
        asyncio.run(main(servers.url, options))
