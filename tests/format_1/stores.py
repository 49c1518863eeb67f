"""Copies of what SQLite and NATS hold, taken and put back without Remit's help."""

import json
import lzma
import os
import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path

import nats

from remit import Cluster

FOLDER = Path(__file__).parent
NAMESPACE = "NAMESPACE"
"""Stands in a dump for the namespace that it was taken from."""


@cache
def load(name):
    return json.loads(lzma.decompress((FOLDER / f"{name}.json.xz").read_bytes()))


def save(name, value):
    (FOLDER / f"{name}.json.xz").write_bytes(lzma.compress(json.dumps(value, indent=0).encode(), preset=9))


class SqliteFile:
    kind = "sqlite"

    def __init__(self, folder):
        self.path = folder / f"{os.urandom(6).hex()}.db"

    def store(self):
        return self.path

    def system_options(self, pools, **cluster_settings):
        return {"journal": self.path}

    async def dump(self):
        with closing(sqlite3.connect(self.path)) as sql:
            marks = ("application_id", "user_version", "journal_mode")
            pragmas = [f"PRAGMA {mark} = {sql.execute(f'PRAGMA {mark}').fetchone()[0]};" for mark in marks]
            return [*pragmas, *sql.iterdump()]

    async def restore(self, statements):
        with closing(sqlite3.connect(self.path)) as sql:
            sql.executescript("\n".join(["PRAGMA synchronous = OFF;", *statements]))


class NatsNamespace:
    kind = "nats"

    def __init__(self, url):
        self.url, self.namespace = url, f"t{os.urandom(6).hex()}"

    def store(self):
        return Cluster(self.url, namespace=self.namespace).store()

    def system_options(self, pools, **cluster_settings):
        settings = {"work": True, "pools": pools, "lease": 1.0} | cluster_settings
        return {"cluster": Cluster(self.url, namespace=self.namespace, **settings)}

    async def dump(self):
        """The journal, the work queue and the object store, each with its settings and its durable consumers."""
        names = [f"{self.namespace}_log", f"{self.namespace}_work", f"OBJ_{self.namespace}"]
        async with await nats.connect(self.url) as client:
            streams = [await _dump_stream(client, name) for name in names]
        return json.loads(json.dumps(streams).replace(self.namespace, NAMESPACE))

    async def restore(self, streams):
        async with await nats.connect(self.url) as client:
            for stream in json.loads(json.dumps(streams).replace(NAMESPACE, self.namespace)):
                await _restore_stream(client, stream)


async def _api(client, subject, request=None):
    reply = await client.request(f"$JS.API.{subject}", json.dumps(request).encode() if request else b"", timeout=30)
    answer = json.loads(reply.data)
    assert "error" not in answer, (subject, answer)
    return answer


async def _dump_stream(client, name):
    info, messages = await _api(client, f"STREAM.INFO.{name}"), []
    for _ in range(info["state"]["messages"]):
        after = messages[-1]["sequence"] if messages else 0
        stored = await client.jetstream().get_msg(name, seq=after + 1, subject=">", next=True)
        message = {"sequence": stored.seq, "subject": stored.subject, "headers": stored.headers}
        # An object's description names its bucket, so it is kept as text, in which the namespace can be replaced.
        body = stored.data or b""
        messages.append(message | ({"text": body.decode()} if ".M." in stored.subject else {"hex": body.hex()}))
    consumers = [each["config"] for each in (await _api(client, f"CONSUMER.LIST.{name}"))["consumers"]]
    return {
        "config": info["config"],
        "consumers": [config for config in consumers if config.get("durable_name")],
        "last_sequence": info["state"]["last_seq"],
        "messages": messages,
    }


async def _restore_stream(client, stream):
    """Messages point to earlier ones by sequence, so each gets its old one. A gap is filled, then opened again."""
    config, jetstream = stream["config"], client.jetstream(timeout=30)
    name, messages = config["name"], {message["sequence"]: message for message in stream["messages"]}
    await _api(client, f"STREAM.CREATE.{name}", config)
    for sequence in range(1, stream["last_sequence"] + 1):
        if message := messages.get(sequence):
            ack = await jetstream.publish(message["subject"], body_of(message), headers=message["headers"])
        else:
            ack = await jetstream.publish(config["subjects"][0].replace(">", "gap"))
            await _api(client, f"STREAM.MSG.DELETE.{name}", {"seq": ack.seq, "no_erase": True})
        assert ack.seq == sequence
    for consumer in stream["consumers"]:
        request = {"stream_name": name, "config": consumer}
        await _api(client, f"CONSUMER.DURABLE.CREATE.{name}.{consumer['durable_name']}", request)


def body_of(message):
    return message["text"].encode() if "text" in message else bytes.fromhex(message["hex"])
