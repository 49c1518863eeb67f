"""How a tool's result tells the model that a person changed the call's arguments."""

from typing import Any

from remit.actors.journal.ids import APPROVAL
from remit.actors.journal.steps import StepLog
from remit.protocol.framing import as_text

EDITED = "A person changed the arguments"
"""How the result of a tool call begins if its approval edited it. What the tool gave follows from the second line."""


def with_notice_of_edit(log: StepLog, id: str, text: str, arguments: Any) -> str:
    """`arguments` are those that came out of the hooks. No others are quoted, since a hook may have redacted them."""
    if arguments == log.summary.answers[id + APPROVAL].arguments:
        return f"{EDITED} to {as_text(arguments)}, and approved that.\n{text}"
    return f"{EDITED}, and a rule then made them {as_text(arguments)}.\n{text}"


def as_the_tool_gave(log: StepLog, id: str, text: str) -> str:
    """The result of the call at `id`, without that notice."""
    approval = log.summary.answers.get(id + APPROVAL)
    is_edited = approval is not None and approval.arguments is not None and text.startswith(EDITED)
    return text.partition("\n")[2] if is_edited else text
