"""The turn in which a spawned run's outcome reaches its conversation."""

from remit.actors.core.budgets import less, spent_in
from remit.actors.core.doubts import doubts_added_by
from remit.actors.core.run_state import RunState
from remit.actors.journal.new_ids import report_id
from remit.protocol.framing import as_text
from remit.protocol.messages import Note, Outcome, Submission

_GOAL = (
    "This is no message from the user. The background work {id} has {ending}. What it gave is in the note. "
    "Tell the user what they need to know of it."
)


def report_of(run: RunState, outcome: Outcome) -> Submission:
    """Its id is fixed, so sending it again only joins it. With a time to start, it queues behind a turn that waits."""
    sent, retries, records = run.submission, run.log.summary.retries, run.log.stored.records
    origin = sent.origin
    assert origin is not None
    result = as_text(outcome.output) if outcome.ok else outcome.error or outcome.status
    # The id tells apart results that read alike, also where the note comes without the report's goal.
    lines = [f"Work: {sent.run_id}", f"Asked: {sent.goal[:2_000]}", f"Result: {result}"]
    text = "\n".join([*lines, *(f"Caveat: {caveat}" for caveat in outcome.caveats)])
    return Submission(
        run_id=report_id(sent.run_id, retries),
        to=origin.to,
        goal=_GOAL.format(id=sent.run_id, ending="completed" if outcome.ok else f"ended as {outcome.status}"),
        context=(Note(source=origin.tool or sent.to, text=text, kind="result"),),
        conversation=origin.conversation,
        budget=origin.budget,
        to_give=sent.to_give and less(sent.to_give, *spent_in(records)),
        at=run.services.now(),
        doubts=doubts_added_by(run),
        **{name: getattr(sent, name) for name in ("model", "settings", "principal", "has_deps", "trace")},
    )
