"""Outcomes, usage, tool calls and times in plain words."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import unified_diff
from time import localtime, strftime
from typing import Any

from remit.protocol.budget import Usage
from remit.protocol.messages import Outcome
from remit.text import count, harmless, one_line

MARKS = {
    "running": ("●", "cyan"),
    "completed": ("✓", "green"),
    "failed": ("✗", "red"),
    "escalated": ("▲", "yellow"),
    "waiting": ("?", "yellow"),
    "cancelled": ("■", "yellow"),
}
_STOPS = {
    "handoff_depth": "The supervisor stopped the handoffs",
    "budget": "The budget ran out",
    "max_turns": "The agent ran out of turns",
    "deadline": "Time ran out",
}
# Comparing lines takes quadratic time, so a larger edit is shown as all of the old text, then all of the new.
_MAX_COMPARED_LINES = 400


def why_stopped(outcome: Outcome) -> str:
    """Why a run did not complete; empty if its status says it all."""
    if (failure := outcome.failure) is None or outcome.status == "cancelled":
        return ""
    return f"{_STOPS[failure.kind]}: {failure.message}" if failure.kind in _STOPS else outcome.error or failure.message


def ownership(outcome: Outcome) -> str:
    owner = f"final owner {outcome.final_owner}" if outcome.final_owner else f"owner {outcome.current_owner}"
    return f"{owner} · depth {outcome.handoff_depth}" if outcome.handoffs else owner


def spending(usage: Usage) -> str:
    tokens = count(usage.tokens, "token") if usage.tokens else ""
    return " · ".join(filter(None, [count(usage.model_calls, "model call"), tokens, cost(usage)]))


def cost(usage: Usage) -> str:
    """Empty if no call had a known price."""
    is_priced = usage.model_calls > usage.unpriced_calls
    return f"{'at least ' if usage.unpriced_calls else ''}${usage.cost:.4f}" if is_priced else ""


def total(usages: Iterable[Usage]) -> Usage:
    listed = list(usages)
    fields = Usage.model_fields.keys() - {"by_actor"}
    return Usage.model_validate({name: sum(getattr(usage, name) for usage in listed) for name in fields})


def call_line(tool: str, arguments: Mapping[str, Any]) -> str:
    if _change(tool, arguments) is not None:
        return one_line(f"{tool} {arguments.get('path', '')}")
    return one_line(f"{tool}({', '.join(f'{name}={_json(value)}' for name, value in arguments.items())})", 160)


def argument_lines(tool: str, arguments: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Every argument in full, as lines with their style. A change to a file is a diff."""
    used, _ = _change(tool, arguments) or ((), ())
    for name, value in arguments.items():
        if name not in used:
            yield harmless(f"{name}: {value if isinstance(value, str) else _json(value)}"), ""
    yield from diff_lines(tool, arguments)


def diff_lines(tool: str, arguments: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for line in (_change(tool, arguments) or ((), ()))[1]:
        yield harmless(line), {"+": "green", "-": "red"}.get(line[:1], "dim")


def _change(tool: str, arguments: Mapping[str, Any]) -> tuple[Sequence[str], Sequence[str]] | None:
    """For a call that writes files: the arguments that hold the change, and its lines."""
    if tool == "apply_patch":
        return ["input"], str(arguments.get("input", "")).split("\n")
    if tool == "write_text_file":
        return ["content"], [f"+{line}" for line in str(arguments.get("content", "")).removesuffix("\n").split("\n")]
    if tool != "edit_file":
        return None
    used = ["old_string", "new_string"]
    old, new = (str(arguments.get(name, "")).split("\n") for name in used)
    if len(old) + len(new) > _MAX_COMPARED_LINES:
        return used, [*(f"-{line}" for line in old), *(f"+{line}" for line in new)]
    return used, list(unified_diff(old, new, lineterm="", n=_MAX_COMPARED_LINES))[3:]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def when(time: float) -> str:
    return strftime("%Y-%m-%d %H:%M", localtime(time))


def columns(rows: Iterable[Sequence[str]]) -> str:
    """Rows as lines of aligned text."""
    cells = [[one_line(cell, 200) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
