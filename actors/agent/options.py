"""The types of `Agent`'s options."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from remit.actors.core.definition import Definition
from remit.actors.core.options import CommonOptions
from remit.actors.models.base import Model, Settings
from remit.actors.tools.base import Tool, Toolset

if TYPE_CHECKING:
    from remit.actors.mcp.server import Servers

HistorySource = Literal["none", "messages", "child", "orchestrator"]
HistoryTarget = Literal["none", "child", "orchestrator"]
ResultChars = Annotated[int, Field(ge=1_000)]
WindowShare = Annotated[float, Field(gt=0, le=1), "It is a share of the context window, such as 0.8."]


class AgentOptions(CommonOptions, total=False):
    """All of `Agent`'s keywords but `output`, for its overloads. A test holds them to the constructor's."""

    model: str | Model | None
    fallback: str | Model | Sequence[str | Model] | None
    settings: Settings | None
    tools: Iterable[Callable[..., Any] | Tool | Toolset]
    mcp: Servers
    agents: Iterable[Definition] | None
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
