"""The types of `Agent`'s options."""

from typing import Annotated, Literal

from pydantic import Field

HistorySource = Literal["none", "messages", "child", "orchestrator"]
HistoryTarget = Literal["none", "child", "orchestrator"]
ResultChars = Annotated[int, Field(ge=1_000)]
WindowShare = Annotated[float, Field(gt=0, le=1), "It is a share of the context window, such as 0.8."]
