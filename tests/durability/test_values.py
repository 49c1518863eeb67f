"""A resumed handler is given the same values as the first one was."""

import threading
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, ConfigDict, Field, HttpUrl, PrivateAttr, RootModel, model_validator

from remit import System, Worker, workflow


class Swapped(BaseModel):
    source: str = Field(alias="target")
    target: str = Field(alias="source")


class Patch(BaseModel):
    model_config = ConfigDict(extra="allow")
    cls: str = "standard"
    note: str | None = None


class Priced(BaseModel):
    cents: int
    _tax: int = 0

    def model_post_init(self, _):
        self.cents += 1

    @model_validator(mode="after")
    def tax(self):
        self._tax = self.cents // 5
        return self


class Tags(RootModel[list[str]]):
    _seen: int = 3


class Guarded(BaseModel):
    _lock = PrivateAttr(default_factory=threading.Lock)


@dataclass
class Line:
    count: int

    def __post_init__(self):
        self.total = self.count * 2


CASES = {
    "aliases": (Swapped(source="a", target="b"), repr),
    "unset fields": (Patch(note=None, more=1), lambda patch: patch.model_dump(exclude_unset=True)),
    "private attributes": (Priced(cents=99), lambda priced: (priced.cents, priced._tax)),
    "root model": (Tags(["a"]), lambda tags: (tags.model_dump(), tags._seen)),
    "a lock": (Guarded(), lambda guarded: guarded._lock.locked()),
    "derived attributes": (Line(2), vars),
    "time zone": (datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")), repr),
    "collections": ([Counter("aab"), defaultdict(list, a=[1]), OrderedDict(a=1), deque([1], 2)], repr),
    "url": (HttpUrl("https://example.com/a"), repr),
}


@pytest.mark.parametrize(("value", "look"), CASES.values(), ids=CASES)
async def test_a_value_comes_back_as_it_was(path, value, look):
    @workflow(members=[Worker("source", lambda contract: value)])
    async def flow(ctx, contract):
        made = await ctx.delegate("source", "make it")
        await ctx.ask("Go on?")
        return made

    async with System(flow, journal=path) as system:
        [question] = (await system.run("go")).waiting
    async with System(flow, journal=path) as system:
        output = (await system.answer(question.id, text="yes")).output
    assert output is not value and look(output) == look(value)
