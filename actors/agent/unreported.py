"""What a budget counts where a server reports no usage. If that were nothing, it would never be used up."""

from remit.actors.agent.bills import NO_USAGE
from remit.actors.agent.new_call import NewCall
from remit.actors.models.base import Listener, Model, Reply, Request
from remit.protocol.framing import as_json

_FIRST_COUNT = 1
"""The output tokens that a stream may report before it has written anything."""
_MOST_BYTES_IN_FIRST_COUNT = 200


class UnreportedUsage(Listener):
    """It listens to the tries of one request of a call."""

    def __init__(self, call: NewCall, model: Model, request: Request) -> None:
        self._call, self._model, self._most_written = call, model, request.max_tokens
        self._on_text, self._on_attempt = request.on_text, request.on_attempt
        request.on_text, request.on_attempt, request.on_billed = self._take_text, self._begin_try, self._take_bill
        self._listener, request.listener = request.listener, self
        self._streamed = 0
        """The bytes that the model has written in the current try, and that are in no bill."""

    def thinking(self, text: str) -> None:
        self._count(text)
        self._listener.thinking(text)

    def arguments(self, call_id: str, tool: str, text: str) -> None:
        self._count(text)
        self._listener.arguments(call_id, tool, text)

    def _take_text(self, text: str) -> None:
        self._count(text)
        self._on_text(text)

    def _count(self, text: str) -> None:
        self._streamed += len(text) if text.isascii() else len(text.encode(errors="replace"))

    def _begin_try(self, model: str) -> None:
        if self._streamed:
            self.bill_broken_try()
        if self._call.bills_so_far:
            self._call.bills.require_room()
        self._on_attempt(model)

    def _take_bill(self, used: Reply) -> None:
        if self._streamed > _MOST_BYTES_IN_FIRST_COUNT and used.output_tokens <= _FIRST_COUNT:
            used = self._guessed(used, self._streamed)
            self._call.bills.note_guess()
        self._streamed = 0
        self._call.bills.add(used)

    def bill_broken_try(self) -> None:
        """Call when a try has failed, and the server's own bill for it would have come."""
        if self._streamed > _MOST_BYTES_IN_FIRST_COUNT:
            self._take_bill(Reply([], "", self._model.name, 0, 0))
        self._streamed = 0

    def filled_in(self, reply: Reply) -> Reply:
        if reply.output_tokens > _FIRST_COUNT or not reply.provider:
            return reply
        # Not all of it need have come in deltas. A signature is long, but is not the model's writing.
        written = [block.get("text") or block.get("input") for block in reply.content]
        is_short = max(self._streamed, len(as_json(written))) <= _MOST_BYTES_IN_FIRST_COUNT
        if is_short and (reply.input_tokens or reply.output_tokens):
            return reply
        size = len(as_json(reply.content))
        return self._guessed(reply, size)._replace(detail=reply.detail or NO_USAGE, context_tokens=0)

    def _guessed(self, used: Reply, size: int) -> Reply:
        read, written = used.input_tokens or self._call.guess[0], min(self._most_written, size)
        # What was reported keeps its price, which is much lower for input that was read from the cache.
        added = self._model.worst_cost(read - used.input_tokens, max(0, written - used.output_tokens))
        cost = used.cost if added is None else added + (used.cost or 0.0)
        return used._replace(input_tokens=read, output_tokens=written, cost=cost)
