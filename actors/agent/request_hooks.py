"""The hooks before a model call. What they make of its request is sent, and the agent remembers none of that."""

from __future__ import annotations

import copy
from functools import cached_property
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


class _ShownRequest(Request):
    """A hook may change its messages and tools in place. They are copies, since all runs share an agent's tools.

    Each is made when it is first read, and is then in the object's `__dict__`, which holds nothing else.
    """

    @cached_property
    def messages(self) -> list[Turn]:
        return copy_of_data(self.transcript[: self.length], {})  # type: ignore[no-any-return]

    @cached_property
    def tools(self) -> list[Block]:
        return copy_of_data([*self.offer.tools], {})  # type: ignore[no-any-return]

    def replace(self, **parts: Any) -> Request:
        """What was changed in place is kept, unless it is replaced."""
        originals = {"messages": self.transcript[: self.length], "tools": [*self.offer.tools]}
        edited = {name: read for name, read in vars(self).items() if read != originals[name]}
        changed = super().replace(**edited | {name: part for name, part in parts.items() if part is not None})
        vars(changed).clear()
        return changed


async def before_model(
    ctx: Context, id: str, transcript: Transcript, offer: AgentOffer, settings: Settings, model: Model
) -> tuple[Transcript, AgentOffer, Settings]:
    """It comes before any budget is held, since a hook may itself delegate."""
    task = ctx.task
    if not task.may_start():
        await wait_to_call_hooks(id)
    turns, wanted = transcript.turns, settings.output_limit(model)
    request: Request = _ShownRequest(
        task.actor_name, task.run.id, offer.sent, turns, len(turns), {}, settings, wanted, ignore_text, ignore_text
    )
    for method in task.hooks.before_model:
        if (given := await call_hook(id, method, (ctx, request))) is not None:
            if not isinstance(given, Request):
                raise wrong_value(method, given, "a Request, as from request.replace(...)")
            request = given
        if getattr(request, "__dict__", None):
            request = request.replace()
    if request.transcript is not turns or request.length != len(turns):
        facts, transcript = transcript.facts, Transcript(History(request.transcript[: request.length]))
        transcript.facts = facts
    if request.offer is not offer.sent:
        offer = copy.copy(offer)
        offer.hidden = _names_in(offer.sent) - _names_in(request.offer)
        offer.sent = request.offer.changed()
        offer.size = len(as_json([offer.sent.system, offer.sent.tools]))
    if request.max_tokens != wanted:
        return transcript, offer, Settings(max_tokens=request.max_tokens).over(request.settings)
    return transcript, offer, request.settings


def _names_in(offer: Offer) -> frozenset[str]:
    return frozenset(spec["name"] for spec in offer.tools if "name" in spec)


def note_hidden_calls(log: StepLog, call: Step, reply: Reply, hidden: frozenset[str]) -> None:
    """A model may call a tool that a hook took out of its request, as when its history has such calls."""
    called = {block["name"] for block in reply.content if block["type"] == "tool_use"}
    if refused := sorted(called & hidden):
        log.step(VALUE, call.id + HIDDEN, call.actor, keyed=True).write(ValueKept, refused)
