"""The hooks before a model call. What they make of its request is sent, and the agent remembers none of that."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from remit.actors.agent.offer import AgentOffer
from remit.actors.agent.transcript import Transcript
from remit.actors.core.context import Context
from remit.actors.core.copying import copy_of_data
from remit.actors.core.history import History
from remit.actors.core.hook_calls import call_hook, wait_to_call_hooks, wrong_value
from remit.actors.journal.ids import HIDDEN
from remit.actors.journal.records import VALUE, ValueKept
from remit.actors.journal.steps import Step, StepLog
from remit.actors.models.base import Model, Offer, Reply, Request, Settings, Turn, ignore_text
from remit.protocol.content import Block
from remit.protocol.framing import as_json

_Item = dict[str, Any]
_Pair = tuple[_Item, _Item]
_NO_PAIRS: dict[int, _Pair] = {}


class _Copies:
    """Hooks are shown copies of turns and tools, which they may change in place. All runs share an agent's tools.

    A copy is made when it is first read. Unless it is changed, it serves the transcript's next call too.
    """

    __slots__ = ("_earlier", "lent", "unchanged")

    def __init__(self, earlier: dict[int, _Pair]) -> None:
        self._earlier = earlier
        # Each has an original and its copy, by the original's `id`.
        self.lent: dict[int, _Pair] = {}
        self.unchanged: dict[int, _Pair] = {}

    def of(self, originals: Sequence[_Item]) -> list[_Item]:
        return [(self.lent.get(id(original)) or self._lend(original))[1] for original in originals]

    def _lend(self, original: _Item) -> _Pair:
        pair = self.unchanged.get(key := id(original)) or self._earlier.get(key)
        if pair is None or pair[1] != original:
            pair = original, copy_of_data(original, {})
        self.lent[key] = pair
        return pair

    def taken_back(self, request: Request) -> Request:
        """The request with each copy that was changed in the place of its original, and the original of any other."""
        settled: dict[int, _Item] = {}
        for key, pair in self.lent.items():
            original, shown = pair
            if shown == original:
                settled[id(shown)], self.unchanged[key] = original, pair
            else:
                settled[key] = shown
        self.lent = {}
        messages = _with(settled, request.transcript[: request.length])
        tools = _with(settled, request.offer.tools)
        return request if messages is None and tools is None else request.replace(messages=messages, tools=tools)


def _with(replacements: dict[int, _Item], items: Sequence[_Item]) -> list[_Item] | None:
    """`None` if no item has a replacement."""
    return None if replacements.keys().isdisjoint(map(id, items)) else [replacements.get(id(x), x) for x in items]


@dataclass(slots=True, eq=False)
class _ShownRequest(Request):
    copies: _Copies = field(kw_only=True, repr=False)

    @property
    def messages(self) -> list[Turn]:
        return self.copies.of(self.transcript[: self.length])

    @property
    def tools(self) -> list[Block]:
        return self.copies.of(self.offer.tools)


async def before_model(
    ctx: Context, id: str, transcript: Transcript, offer: AgentOffer, settings: Settings, model: Model
) -> tuple[Transcript, AgentOffer, Settings]:
    """It comes before any budget is held, since a hook may itself delegate."""
    task = ctx.task
    if not task.may_start():
        await wait_to_call_hooks(id)
    turns, wanted = transcript.turns, settings.output_limit(model)
    copies = _Copies(transcript.memo.get(_Copies, _NO_PAIRS))
    request: Request = _ShownRequest(
        task.actor_name, task.run.id, offer.sent, turns, len(turns), {}, settings, wanted, ignore_text, ignore_text,
        copies=copies,
    )  # fmt: skip
    for method in task.hooks.before_model:
        if (given := await call_hook(id, method, (ctx, request))) is not None:
            if not isinstance(given, Request):
                raise wrong_value(method, given, "a Request, as from request.replace(...)")
            request = given
        if copies.lent:
            request = copies.taken_back(request)
    if copies.unchanged:
        transcript.memo[_Copies] = copies.unchanged
    if request.transcript is not turns or request.length != len(turns):
        facts, transcript = transcript.facts, Transcript(History(request.transcript[: request.length]))
        transcript.facts = facts
    if request.offer is not offer.sent or offer.search:
        offer = _offer_after_hooks(offer, request.offer)
    if request.max_tokens != wanted:
        return transcript, offer, Settings(max_tokens=request.max_tokens).over(request.settings)
    return transcript, offer, request.settings


def _offer_after_hooks(offer: AgentOffer, vetted: Offer) -> AgentOffer:
    """Only a tool that has passed the hooks may be called. One that has not been searched for yet has not."""
    offer = copy.copy(offer)
    offer.hidden = _names_in([*offer.sent.tools, *offer.sent.deferred]) - _names_in(vetted.tools)
    if vetted is not offer.sent:
        offer.sent = vetted.changed()
        offer.size = len(as_json([vetted.system, vetted.tools]))
    return offer


def _names_in(specs: Sequence[Block]) -> frozenset[str]:
    return frozenset(spec["name"] for spec in specs if "name" in spec)


def note_hidden_calls(log: StepLog, call: Step, reply: Reply, hidden: frozenset[str]) -> None:
    """A model may call a tool that a hook took out of its request, as when its history has such calls."""
    if ids := [block["id"] for block in reply.content if block["type"] == "tool_use" and block["name"] in hidden]:
        log.step(VALUE, call.id + HIDDEN, call.actor, keyed=True).write(ValueKept, ids)
