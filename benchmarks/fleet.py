"""The example service on four processes that share one store, through deploys, kills, freezes and outages.

python -m benchmarks.fleet [--store sqlite|postgres|nats] [--deploys 50]

Each deploy is a `kill -9` of one process, which comes back with other code. Meanwhile processes are frozen, the store's
server is killed and restarted, and the model provider goes down. The exit status is 1 if a check fails,
such as that a run goes on within 15 s of each fault that strikes it.
"""

import argparse
import asyncio
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

from benchmarks.fleet_customers import Customers
from benchmarks.fleet_takeovers import LONGEST_TAKEOVER, Timeline, figures_of
from benchmarks.nats_servers import Servers
from benchmarks.postgres_server import PostgresServer
from benchmarks.service import Service
from remit import Journal

APP = Path(__file__).with_name("fleet_app.py")
OUTAGE_SECONDS = 10
# On SQLite a frozen process keeps its runs. Elsewhere it stays frozen until their takeover is overdue.
FROZEN_SECONDS = {"sqlite": 12, "postgres": LONGEST_TAKEOVER + 2, "nats": LONGEST_TAKEOVER + 2}


class Fleet:
    def __init__(self, folder, store, processes, seed):
        self.folder, self._store, self._chance = folder, store, random.Random(seed)
        self._services = [Service(folder, app=APP) for _ in range(processes)]
        self._up, self._thawed = set(), asyncio.Event()
        self._thawed.set()
        self.payments, self.done = self._services[0].payments, Counter()
        self.timeline = Timeline(folder)

    async def open(self, stack):
        self.journal, self._server = self.folder / "desk.db", None
        if self._store != "sqlite":
            self._server = stack.enter_context(Servers(self.folder) if self._store == "nats" else PostgresServer())
            self.journal = self._server.url
        for service in self._services:
            service.settings |= {"DESK_JOURNAL": str(self.journal), "DESK_RELEASE": "0"}
            service.settings["PYTHONPATH"] = os.pathsep.join(sys.path)  # The app imports from `benchmarks`.
        self._up |= {*await asyncio.gather(*map(stack.enter_async_context, self._services))}

    def any(self):
        """As behind a load balancer, which takes a moment to notice that a process has gone."""
        return self._chance.choice([each for each in self._services if each in self._up] or self._services).http

    async def nobody_frozen(self):
        if not self._thawed.is_set():
            await self._thawed.wait()
            await asyncio.sleep(1)

    async def upset(self, deploys):
        async with asyncio.TaskGroup() as faults:
            for number in range(deploys):
                await asyncio.sleep(self._chance.uniform(0.5, 2))
                if number % 10 == 2:
                    faults.create_task(self._freeze())
                elif number % 20 == 6:
                    faults.create_task(self._outage())
                elif number % 20 == 9 and self._server:
                    await asyncio.to_thread(self._restart_server)
                await self._deploy(number + 1)

    def _take_one(self):
        self._up.remove(service := self._chance.choice([each for each in self._services if each in self._up]))
        return service

    async def _deploy(self, release):
        (service := self._take_one()).kill()
        self.timeline.process_has_stopped(service.process.pid)
        service.settings["DESK_RELEASE"] = str(release)
        await service.start()
        self._up.add(service)
        self.done["deploys"] += 1

    async def _freeze(self):
        await self._thawed.wait()
        self._thawed.clear()
        (service := self._take_one()).process.send_signal(signal.SIGSTOP)
        self.timeline.process_has_stopped(service.process.pid)
        await asyncio.sleep(FROZEN_SECONDS[self._store])
        service.process.send_signal(signal.SIGCONT)
        self._up.add(service)
        self._thawed.set()
        self.done["freezes"] += 1

    async def _outage(self):
        (self.folder / "outage").touch()
        await asyncio.sleep(OUTAGE_SECONDS)
        (self.folder / "outage").unlink(missing_ok=True)
        self.done["provider outages"] += 1

    def _restart_server(self):
        if self._store == "nats":
            self._server.by_name["n0"].kill()
            self._server.by_name["n0"].wait()
            self._server.start("n0")
        else:
            self._server.kill()
            self._server.start()
        self.timeline.server_is_back()
        self.done["server restarts"] += 1


async def judge(fleet, customers):
    """What only the journal and the bank can tell."""
    payments, faults = fleet.payments(), customers.faults
    to_pay = {order for order, kind in customers.orders.items() if kind != "reminder"}
    faults["orders never paid"] = len(to_pay - payments.keys())
    faults["orders paid twice"] = sum(count > 1 for count in payments.values())
    pauses = []
    async with Journal(fleet.journal) as journal:
        faults["runs stranded"] = len(stranded := await journal.runs(status=["running", "queued", "waiting"]))
        for entry in stranded[:5]:
            print(entry, await journal.messages(entry.conversation), file=sys.stderr)
        news = Counter()
        for conversation in customers.conversations:
            answers = [each["content"] for each in await journal.messages(conversation) if each["role"] == "assistant"]
            news.update(answer for answer in answers if answer.startswith("There is news."))
        for entry in await journal.runs():
            records = await journal.records(entry.id)
            if records[-1].kind == "ended" and not (outcome := records[-1].outcome).ok:
                print(f"{entry.id}: {outcome.status}, {outcome.failure!r}", file=sys.stderr)
            ends = Counter(record.step for record in records if record.kind == "answer")
            faults["timers fired or questions answered twice"] += sum(count > 1 for count in ends.values())
            pauses += fleet.timeline.pauses_of(entry, records)
    expected = sum(kind in ("return", "reminder") for kind in customers.orders.values())
    faults["background results that came twice"] = sum(count > 1 for count in news.values())
    faults["background results that never came"] = expected - len(news)
    late = [pause for pause in pauses if pause.longest_takeover > LONGEST_TAKEOVER]
    faults[f"takeovers that took over {LONGEST_TAKEOVER} seconds"] = len(late)
    for pause in late[:5]:
        print(pause, file=sys.stderr)
    return figures_of(pauses)


async def measure(folder, store, deploys, clients=12, processes=4, seed=0):
    """Gives what was done, and the faults."""
    began = time.monotonic()
    async with AsyncExitStack() as stack:
        await (fleet := Fleet(folder, store, processes, seed)).open(stack)
        customers = Customers(fleet, seed)
        shoppers = [asyncio.create_task(customers.shop()) for _ in range(clients)]
        await fleet.upset(deploys)
        customers.is_open = False
        done, stuck = await asyncio.wait(shoppers, timeout=90)
        customers.faults["customers left waiting"] = len(stuck)
        for shopper in stuck:
            shopper.cancel()
        for shopper in done:
            shopper.result()
        takeovers = await judge(fleet, customers)
    figures = {"seconds": round(time.monotonic() - began), "messages accepted": len(customers.orders)}
    return figures | fleet.done | customers.counts | takeovers, customers.faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", choices=["sqlite", "postgres", "nats"], default="sqlite")
    parser.add_argument("--deploys", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="an empty folder in which to keep the files and logs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        figures, faults = asyncio.run(measure(args.folder or Path(folder), args.store, args.deploys, seed=args.seed))
    print(*(f"{name}: {figure}" for name, figure in (figures | dict(faults)).items()), sep="\n")
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
