"""Before a command exits, it sees its background work through, since closing its system would cut that off."""

import asyncio
from collections.abc import Collection, Iterable

from rich.console import Console

from remit import NotFound, Outcome, Question, RemitError, RunLog, System
from remit.console.render import Renderer, say
from remit.text import one_line


async def finish_background(
    system: System, console: Console, run_ids: Iterable[str], told: Collection[str]
) -> list[Question]:
    """Wait until these runs, all that came from them and all others in this process have ended or wait.

    It shows how each has ended, and gives what the others wait for, except for the runs that have been `told` of.
    """
    open_runs, done, announced = dict.fromkeys(run_ids), set[str](), set[str]()
    while True:
        live = system.snapshot().live_runs
        queue, working, waiting = [*open_runs, *live], list[str](), list[Question]()
        open_runs = {}
        for id in queue:
            if id in done or id in open_runs:
                continue
            log = await _log_of(system, id)
            if log is None and id not in live:
                continue  # It was deleted, or a crash kept it from being sent.
            outcome = log.outcome if log else None
            queue += log.spawned if log else ()
            if log and log.has_ended and log.report_id:
                queue.append(log.report_id)
            if log and outcome is not None and outcome.status != "waiting" and id not in live:
                done.add(id)
                if id not in told:
                    say(console, f"{_title(log)} has ended.", "dim")
                    Renderer(console, system=system).outcome(outcome)
                continue
            open_runs[id] = None
            if outcome is None or id in live:
                working.append(id)
                if log and outcome is None and id not in announced:
                    announced.add(id)
                    say(console, f"{_title(log)} is under way. Waiting for it; Ctrl-C leaves it cut off.", "dim")
            elif id not in told:
                waiting += [question for question in outcome.waiting if question.run_id == id]
        if not working:
            if not system.snapshot().live_runs:
                break
            await system.until_idle()  # One has woken since the look above.
        for id, result in zip(working, await _resume_all(system, working), strict=True):
            if isinstance(result, RemitError):
                done.add(id)
                say(console, f"Run {id} is left unfinished: {result}", "red")
    if waiting:
        say(console, "Background work is left waiting:", "yellow")
    return waiting


async def _resume_all(system: System, run_ids: list[str]) -> list[Outcome | RemitError]:
    """Resuming joins a run that is live, here or in another process."""

    async def resume(id: str) -> Outcome | RemitError:
        try:
            return await system.resume(id)
        except RemitError as error:
            return error

    return await asyncio.gather(*map(resume, run_ids))


async def _log_of(system: System, run_id: str) -> RunLog | None:
    try:
        return await system.journal.log(run_id)
    except NotFound:
        return None


def _title(log: RunLog) -> str:
    sent = log.submission
    if sent.is_report:
        return f"The report {sent.run_id}"
    return f"{'Background work' if sent.origin else 'Run'} {sent.run_id}, {one_line(sent.goal, 60)},"
