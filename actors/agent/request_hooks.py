"""The hooks before a model call. What they make of its request is sent, and the agent remembers none of that."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import is_
from typing import Any

from remit.actors.agent.offer import AgentOffer
from remit.actors.agent.transcript import Transcript
from remit.actors.core.context import Context
from remit.actors.core.copying import copy_of_data
from remit.actors.core.history import History
from remit.actors.core.hook_calls import HookFailed, call_hook, wait_to_call_hooks, wrong_value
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

    __slots__ = ("_earlier", "_lent", "lists", "unchanged")

    def __init__(self, earlier: dict[int, _Pair]) -> None:
        self._earlier = earlier
        # Each has an original and its copy, by the original's `id`.
        self._lent: dict[int, _Pair] = {}
        self.unchanged: dict[int, _Pair] = {}
        self.lists: dict[int, tuple[Sequence[_Item], list[_Item]]] = {}

    def of(self, originals: Sequence[_Item], length: int) -> list[_Item]:
        """The same list for as long as one hook runs."""
        if id(originals) not in self.lists:
            shown = [(self._lent.get(id(each)) or self._lend(each))[1] for each in originals[:length]]
            self.lists[id(originals)] = originals, shown
        return self.lists[id(originals)][1]

    def _lend(self, original: _Item) -> _Pair:
        pair = self.unchanged.get(key := id(original)) or self._earlier.get(key)
        if pair is None or pair[1] != original:
            pair = original, copy_of_data(original, {})
        self._lent[key] = pair
        return pair

    def taken_back(self, request: Request) -> Request:
        """The request with each copy that was changed in the place of its original, and the original of any other."""
        settled: dict[int, _Item] = {}
        for key, pair in self._lent.items():
            original, shown = pair
            if shown == original:
                settled[id(shown)], self.unchanged[key] = original, pair
            else:
                settled[key] = shown
        messages = self._changed(request.transcript, request.length, settled)
        tools = self._changed(request.offer.tools, len(request.offer.tools), settled)
        self._lent, self.lists = {}, {}
        return request if messages is None and tools is None else request.replace(messages=messages, tools=tools)

    def _changed(self, originals: Sequence[_Item], length: int, settled: dict[int, _Item]) -> list[_Item] | None:
        """What the hook has made of this list, or `None` if that is the same."""
        items = self.lists[id(originals)][1] if id(originals) in self.lists else originals[:length]
        items = [settled.get(id(item), item) for item in items]
        return None if len(items) == length and all(map(is_, items, originals)) else items


@dataclass(slots=True, eq=False)
class _ShownRequest(Request):
    copies: _Copies = field(kw_only=True, repr=False)

    @property
    def messages(self) -> list[Turn]:
        return self.copies.of(self.transcript, self.length)

    @property
    def tools(self) -> list[Block]:
        return self.copies.of(self.offer.tools, len(self.offer.tools))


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
        if copies.lists:
            try:
                request = copies.taken_back(request)
            except (TypeError, KeyError) as error:
                raise HookFailed(f"{method.label} left a message or a tool that is malformed: {error!r}") from error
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
    if names := hidden.intersection(block["name"] for block in reply.content if block["type"] == "tool_use"):
        log.step(VALUE, call.id + HIDDEN, call.actor, keyed=True).write(ValueKept, sorted(names))
