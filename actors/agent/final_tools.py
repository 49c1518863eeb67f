"""Which call of a reply, if any, gives the agent's answer."""

from collections.abc import Collection, Sequence

from remit.actors.core.edits import as_the_tool_gave
from remit.actors.core.task import Task
from remit.actors.journal.records import VALUE, ValueKept
from remit.protocol.content import Block, ToolResult


def final_result(
    task: Task, final: Collection[str], calls: Sequence[Block], ids: Sequence[str], results: Sequence[ToolResult]
) -> tuple[str, str] | None:
    """The step and the text of the first successful call of one of the `final` tools.

    The choice is recorded, so that making a tool final, or no longer so, changes nothing that has happened.
    """
    log = task.run.log
    if not (final or log.recorded(f"{ids[0]}.z")):
        return None
    step = log.step(VALUE, f"{ids[0]}.z", task.actor_name)
    if (kept := step.last(ValueKept)) is None:
        finals = (index for index, call in enumerate(calls) if call["name"] in final)
        chosen = next((index for index in finals if not (results[index].is_error or results[index].unknown)), None)
        if chosen is None or task.ended_before or log.left_out(task.path, task.count):
            return None
        kept = step.write(ValueKept, chosen)
    return ids[kept.value], as_the_tool_gave(log, ids[kept.value], results[kept.value].text)
