"""A recorded reply's tool calls, when the agent's tools or peers have changed since."""

from collections.abc import Mapping

from remit.actors.agent.offer import AgentOffer
from remit.actors.core.task import Task
from remit.actors.journal.records import BRANCHES
from remit.protocol.content import TRANSFER


def under_new_name(tool: str, offer: AgentOffer, renamed: Mapping[str, str]) -> str:
    """A call that names an actor which has been renamed is for that actor."""
    for prefix in () if tool in offer.tools else (TRANSFER, "agent__"):
        if tool.startswith(prefix) and (today := renamed.get(tool.removeprefix(prefix))):
            return prefix + today
    return tool


def batches_on_record(task: Task, batches: list[list[int]]) -> list[list[int]]:
    """Each batch of several calls takes a number, and which calls go together depends on the tools of the day.

    If the calls have all been made, and in other batches, they are gone through singly and those numbers are skipped.
    """
    log, number = task.run.log, task.count + 1
    while number <= log.highest_number(task.path):
        if (step := log.recorded(f"{task.path}.{number}")) and step.sort != BRANCHES:
            if number - task.count - 1 == sum(len(batch) > 1 for batch in batches):
                break
            task.count = number - 1
            return [[index] for batch in batches for index in batch]
        number += 1
    return batches
