"""What is done with a stored journal: once by the code that wrote it, and again by the tests, which compare the two."""

import dataclasses
import enum
import hashlib

from pydantic import BaseModel

from remit import Journal, System
from tests.format_1.scenarios import CONVERSATION, start
from tests.format_1.world import LATER

UNFINISHED = ("running", "waiting", "queued", "dead_letter")
MOST_QUESTIONS = 10


def plain(value):
    """`value` as JSON data that still shows its classes."""
    if isinstance(value, enum.Enum):
        return {"class": type(value).__name__, "name": value.name}
    if isinstance(value, BaseModel):
        return {"class": type(value).__name__} | plain(dict(value))
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"class": type(value).__name__} | plain(fields)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return f"{len(value)} bytes, SHA-256 {hashlib.sha256(value).hexdigest()}"
    return value


def without_new_fields(found, known):
    """`found`, less the fields that its objects have gained since `known` was written."""
    if isinstance(found, dict) and isinstance(known, dict):
        kept = [key for key in found if key in known or "class" not in known]
        return {key: without_new_fields(found[key], known.get(key)) for key in kept}
    if isinstance(found, list) and isinstance(known, list):
        return [*map(without_new_fields, found, known), *found[len(known) :]]
    return found


def fields_of(value, *names):
    return {name: plain(getattr(value, name)) for name in names}


def listing(entries):
    fields = ("id", "status", "actor", "owner", "conversation", "title", "created", "updated")
    return [fields_of(entry, *fields) for entry in entries]


def result_of(outcome):
    """The parts of an outcome that a new wording of Remit's prompts leaves as they are, unlike the count of tokens."""
    fields = ("status", "output", "error", "caveats", "artifacts", "evidence_refs", "final_owner", "handoffs")
    return fields_of(outcome, *fields) | {"model_calls": outcome.usage.model_calls}


def open_system(scenario, world, place, **cluster_settings):
    root = scenario.build(world)
    return System(root, drain=0, **world.system_options, **place.system_options(scenario.pools, **cluster_settings))


async def read(place):
    async with Journal(place.store()) as journal:
        runs, conversations = await journal.runs(), await journal.conversations()
        return {
            "runs": listing(runs),
            "conversations": listing(conversations),
            "waiting runs": listing(await journal.runs(status=["waiting"])),
            "runs of the conversation": listing(await journal.runs(conversation=CONVERSATION)),
            "events": {run.id: plain(await journal.events(run.id)) for run in runs},
            "outcomes": {run.id: plain(await journal.outcome(run.id)) for run in runs},
            "histories": {each.id: plain(await journal.histories(each.id)) for each in conversations},
            "turns": {each.id: plain(await journal.turns(each.id)) for each in conversations},
        }


def own_runs(runs):
    """Of a listing, oldest first, the runs that a user started. The others are pinned contracts."""
    return [run for run in reversed(runs) if "@@" not in run["id"]]


async def finish(system, scenario, world, runs, *, approve):
    """Take each unfinished run of a listing to its end, with the same answer to every question."""
    results, questions = {}, []
    for id in [run["id"] for run in own_runs(runs) if run["status"] in UNFINISHED]:
        outcome = await system.resume(id)
        for _ in range(MOST_QUESTIONS):
            if outcome.status != "waiting":
                break
            question = outcome.waiting[0]
            if question.kind == "unknown_effect" and scenario.waits_inside_a_tool:
                outcome = await system.answer(question.id, approve=True)
                continue
            questions.append(fields_of(question, "kind", "actor", "tool", "arguments"))
            # To an unknown effect, a text would be the effect's result.
            text = None if question.kind == "unknown_effect" else "#yes" if approve else "#no"
            outcome = await system.answer(question.id, approve=approve, text=text)
        results[id] = result_of(outcome)
    return {"results": results, "questions": questions} | tally_of(world)


async def add_a_turn(system, world):
    outcome = await start(system, LATER)
    while outcome.status == "waiting":
        outcome = await system.answer(outcome.waiting[0].id, approve=True)
    return fields_of(outcome, "status", "output", "final_owner") | tally_of(world)


def tally_of(world):
    """Sorted, since branches run in any order."""
    return {"effects": sorted(world.effects), "model calls": sorted(world.model_calls)}
