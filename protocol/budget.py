"""What a run may spend, and what it has spent."""

from pydantic import Field

from remit.protocol.base import Message

DEFAULT_MODEL_CALLS = 1_000


class Budget(Message):
    """Limits for a run or a subtree; `cost` is in US dollars. An unset field inherits."""

    model_calls: int | None = Field(default=None, ge=0)
    tokens: int | None = Field(default=None, ge=0)
    cost: float | None = Field(default=None, ge=0)
    seconds: float | None = Field(default=None, gt=0)

    def over(self, base: "Budget | None") -> "Budget":
        """This budget, with its unset fields taken from `base`."""
        return self if base is None else base.model_copy(update=self.model_dump(exclude_none=True))

    def within(self, other: "Budget | None") -> "Budget":
        """The tighter of the two, field by field."""
        if other is None:
            return self
        mine, theirs = self.model_dump(exclude_none=True), other.model_dump(exclude_none=True)
        return Budget(**(mine | theirs | {name: min(mine[name], theirs[name]) for name in mine.keys() & theirs.keys()}))

    def share(self, fraction: float) -> "Budget":
        """A part of the calls, tokens and money. Time passes for all alike, so it is left to inherit."""
        return Budget(
            model_calls=self.model_calls and max(1, int(self.model_calls * fraction)),
            tokens=self.tokens and int(self.tokens * fraction),
            cost=self.cost and self.cost * fraction,
        )


class Usage(Message):
    """`input_tokens` includes cached tokens. `cost` leaves out the `unpriced_calls`."""

    model_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost: float = 0.0
    unpriced_calls: int = 0
    by_actor: dict[str, "Usage"] = Field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens
