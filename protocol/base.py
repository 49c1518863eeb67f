"""The base of every message."""

from pydantic import BaseModel, ConfigDict


class Message(BaseModel):
    """Frozen, and strict about unknown fields. Validators are built on first use, to keep start-up short."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
