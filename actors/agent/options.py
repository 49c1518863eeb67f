"""The types of `Agent`'s options."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from remit.actors.core.context import Context
from remit.actors.core.definition import Definition
from remit.actors.core.options import CommonOptions
from remit.actors.models.base import Model, Settings
from remit.actors.tools.base import Tool, Toolset
from remit.protocol.options import PositiveSeconds, check_options

if TYPE_CHECKING:
    from remit.actors.mcp.server import Servers

HistorySource = Literal["none", "messages", "child", "orchestrator"]
HistoryTarget = Literal["none", "child", "orchestrator"]
ResultChars = Annotated[int, Field(ge=1_000)]
WindowShare = Annotated[float, Field(gt=0, le=1), "It is a share of the context window, such as 0.8."]


@dataclass(frozen=True)
class AgentTool:
    """An entry of `agents=`, with more to say than the actor does. `approval` and `expires` are as for `tool`.

    `when(ctx)`, sync or async, decides whether it is offered for a contract, and again whether each call goes ahead.
    """

    agent: Definition
    _: KW_ONLY
    name: str | None = None
    description: str | None = None
    approval: bool | Callable[..., Any] = False
    expires: PositiveSeconds | Annotated[timedelta, Field(gt=timedelta(0))] | None = None
    when: Callable[[Context[Any]], bool | Awaitable[bool]] | None = None

    described_as = "an AgentTool"

    def __post_init__(self) -> None:
        check_options("AgentTool", AgentTool, vars(self))


class AgentOptions(CommonOptions, total=False):
    """All of `Agent`'s keywords but `output`, for its overloads. A test holds them to the constructor's."""

    model: str | Model | None
    fallback: str | Model | Sequence[str | Model] | None
    settings: Settings | None
    tools: Iterable[Callable[..., Any] | Tool | Toolset]
    mcp: Servers
    agents: Iterable[Definition | AgentTool] | None
    child_timeout_sec: float | None
    history_source: HistorySource
    history_merge_target: HistoryTarget
    max_turns: int
    output_retries: int
    max_parallel: int | None
    include_root: str | os.PathLike[str] | None
    placeholders: Mapping[str, object] | None
    max_result_chars: int | None
    compact_at: float | None
    use_history: bool
    messages: Sequence[Mapping[str, str]]
