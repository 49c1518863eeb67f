"""`/runs`, with the inbox and the conversations that runs belong to."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Header, HTTPException, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator

from remit import Closed, Event, Media, NotFound, Question, Run, work_reported_by
from remit.serving.web.bodies import body_of, invalid
from remit.serving.web.refusals import REFUSALS, refusal_for
from remit.serving.web.run_lists import ListedRun, RunList
from remit.serving.web.shown import RunResult, RunStatus, as_json, event_json, shown_outcome
from remit.serving.web.streams import READ_EVERY, EventStream, until_disconnected
from remit.serving.web.visits import Visit, Visiting, visit_of

router = APIRouter(generate_unique_id_function=lambda route: route.name, responses=REFUSALS)
_STREAM: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "Server-sent events. Each has its `seq` as `id`, its `kind` as `event`, and JSON as `data`.",
        "content": {"text/event-stream": {"schema": {"type": "string"}}},
    }
}
# Such an id is made for one principal, whose message could not start if another had taken it.
_OF_A_MESSAGE = re.compile(r"(a2a-)?[bcdfghjkmnpqrstv]{16}-")
_MOST_LISTED = 1_000
_REPORT_POLL_SECONDS = 0.05, 2.0
Wait = Annotated[float, Query(ge=0, le=300, description="Seconds to wait for the run to end, or to wait itself.")]
_WAIT: TypeAdapter[float] = TypeAdapter(Wait)
SignalKey = Annotated[
    str | None, Header(min_length=1, max_length=255, description="The same signal again with this key does nothing.")
]
Listed = Annotated[int, Query(ge=1, le=_MOST_LISTED)]


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid")


class NewRun(RequestBody):
    """The same request with the same `run_id` joins its run, so it can always be sent again."""

    goal: str | dict[str, Any] | list[Any]
    conversation: str | None = None
    run_id: str | None = None
    to: str | None = None
    if_busy: Literal["queue", "reject", "interrupt"] = "queue"
    at: AwareDatetime | None = None
    attachments: list[Media] = []

    @field_validator("run_id")
    @classmethod
    def _fits_a_path(cls, id: str | None) -> str | None:
        if id is not None and ("/" in id or id in (".", "..") or work_reported_by(id)):
            raise ValueError("it must have no slash, be more than dots, and not be another run's id with -result")
        if id is not None and _OF_A_MESSAGE.match(id):
            raise ValueError("it begins like the ids that are made for messages over AG-UI and A2A. Choose another")
        return id


class NewAnswer(RequestBody):
    """`arguments` replace those of the call that is approved."""

    approve: bool | None = Field(default=None, strict=True)
    text: str | None = None
    arguments: dict[str, Any] | None = None


class NewSignal(RequestBody):
    name: str
    data: Any = None


class NewSteering(RequestBody):
    text: str = Field(pattern=r"\S")


class RunDetails(RunResult):
    """Background work has `spawned_by`, and its result will be the turn `reported_by`."""

    goal: str | None = None
    actor: str | None = None
    conversation: str | None = None
    spawned_by: str | None = None
    reported_by: str | None = None


class ConversationSoFar(BaseModel):
    """The finished turns, each message with a `role` and a `content`."""

    messages: list[dict[str, str]]
    next_owner: str


async def submit(request: Request, new: NewRun, wait: Wait = 0) -> Response:
    """Start a run. Once this has answered, no crash can lose it. `Accept: text/event-stream` gives its events."""
    visit = await visit_of(request)
    if wait or _wants_events(request):
        visit.reserve_stream()
    options = dict(vars(new))
    run = await visit.start(options.pop("goal"), **options)
    return await _reply(request, visit, run, wait, joined=not run.started)


class _SubmitRoute(APIRoute):
    """FastAPI describes it, and leaves the reading of its request to `body_of`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        async def handle(request: Request) -> Response:
            try:
                wait = _WAIT.validate_python(request.query_params.get("wait", 0))
            except ValidationError as error:
                raise invalid(error, "query", "wait") from None
            return await submit(request, await body_of(request, NewRun), wait)

        return handle


router.add_api_route(
    "/runs",
    submit,
    methods=["POST"],
    status_code=202,
    response_model=RunDetails,
    responses=_STREAM,
    route_class_override=_SubmitRoute,
)


@router.get("/runs", response_model=list[ListedRun])
async def list_runs(
    request: Request,
    visit: Visiting,
    status: Annotated[list[RunStatus] | None, Query()] = None,
    conversation: str | None = None,
    limit: Listed = 100,
    page: Annotated[str | None, Query(pattern=r"^[0-9]{1,12}\.[0-9]{1,20}:")] = None,
) -> Response:
    """Newest first. Background work is listed under the conversation that began it.

    If there are more, the `Link` header has the address of the next page.
    """
    runs, next_page = await RunList(visit.system.journal).page(status, conversation, limit, page)
    response = _json(runs)
    if next_page is not None:
        query = request.url.include_query_params(page=next_page).query
        response.headers["Link"] = f'<{_runs_path(request)}?{query}>; rel="next"'
    return response


@router.get("/runs/{run_id:path}/events", response_class=Response, responses=_STREAM | {204: {}})
async def follow(
    visit: Visiting,
    run_id: str,
    after: Annotated[int, Query(ge=0, lt=2**63)] = 0,
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**63)] = None,
    through_waits: bool = False,
) -> Response:
    """The events after `Last-Event-ID`, or else `after`, until the run ends or waits. 204 says that none is left."""
    visit.reserve_stream()
    after = after if last_event_id is None else last_event_id
    try:
        outcome = await visit.system.journal.outcome(run_id)
    except NotFound:
        if (work := work_reported_by(run_id)) is None or not await _will_report(visit, work, run_id):
            raise
        return _stream(visit, _report_events(visit, work, run_id, after, through_waits))
    events = visit.system.watch(run_id, after=after, through_waits=through_waits, every=READ_EVERY)
    if outcome is None or (through_waits and outcome.status == "waiting"):
        return _stream(visit, events)
    # A browser connects again whenever a stream ends, until it is given 204.
    first = await anext(events, None)
    return Response(status_code=204) if first is None else _stream(visit, events, first)


@router.get("/runs/{run_id:path}", response_model=RunDetails)
async def read(visit: Visiting, run_id: str) -> Response:
    """How a run ended, or what it waits for."""
    return _json(await _details(visit, run_id))


@router.post("/runs/{run_id:path}/signal", status_code=204)
async def signal(visit: Visiting, run_id: str, new: NewSignal, idempotency_key: SignalKey = None) -> None:
    """Give `data` to the run's `ctx.wait_for(name)`, now or when it next asks."""
    await visit.signal(run_id, new.name, new.data, key=idempotency_key)


@router.post("/runs/{run_id:path}/steer", status_code=204)
async def steer(visit: Visiting, run_id: str, new: NewSteering) -> None:
    """Give the run's owner a message before its next model call."""
    async with visit.unless_ended(run_id):
        await visit.system.steer(run_id, new.text)


@router.post("/runs/{run_id:path}/cancel", response_model=RunResult)
async def cancel(visit: Visiting, run_id: str) -> Response:
    """A run that had ended keeps its outcome."""
    return _json(shown_outcome(await visit.system.cancel(run_id), visit.caller))


@router.post("/runs/{run_id:path}/retry", status_code=202, response_model=RunDetails, responses=_STREAM)
async def retry(request: Request, visit: Visiting, run_id: str, wait: Wait = 0) -> Response:
    """Go on with a failed run from the step that failed. That may repeat an effect, so it is a kind of approval."""
    if not visit.caller.may_approve:
        raise HTTPException(403, "Only a caller with the right to approve may retry a run.")
    if wait or _wants_events(request):
        visit.reserve_stream()
    return await _reply(request, visit, await visit.system.start_retry(run_id), wait, joined=False)


@router.get("/questions", response_model=list[Question])
async def inbox(visit: Visiting, limit: Listed = _MOST_LISTED) -> Response:
    """The open questions of all waiting runs, oldest first. An id is the run's id, a colon and a step."""
    return _json((await visit.system.journal.questions())[:limit])


@router.post("/questions/{question_id:path}/answer", status_code=202, response_model=RunDetails, responses=_STREAM)
async def answer(request: Request, visit: Visiting, question_id: str, new: NewAnswer, wait: Wait = 0) -> Response:
    """Answer a question, and let its run go on. `Accept: text/event-stream` gives the events from there."""
    if wait or _wants_events(request):
        visit.reserve_stream()
    run = await visit.answer(await visit.question(question_id), **dict(new))
    return await _reply(request, visit, run, wait, joined=False)


@router.get("/conversations/{conversation:path}", response_model=ConversationSoFar)
async def read_conversation(visit: Visiting, conversation: str) -> Response:
    messages = await visit.system.journal.messages(conversation)
    if visit.actors:
        owner = await visit.system.next_owner(conversation, to=visit.actors[0])
    else:  # An inspector that only reads has no definitions to ask.
        turns = await visit.system.journal.turns(conversation)
        owner = (turns[-1][1].current_owner or turns[-1][1].actor) if turns else ""
    return _json({"messages": messages, "next_owner": owner})


def _wants_events(request: Request) -> bool:
    return "text/event-stream" in request.headers.get("accept", "").lower()


async def _reply(request: Request, visit: Visit, run: Run, wait: float, *, joined: bool) -> Response:
    response: Response
    if _wants_events(request):
        events = visit.system.watch(run.id, every=READ_EVERY) if joined else run.events(every=READ_EVERY)
        response = _stream(visit, events)
    else:
        if wait:
            await _wait_for(run, wait, request)
        response = _json(await _details(visit, run.id), 202)
    response.raw_headers.append((b"location", f"{_runs_path(request)}/{quote(run.id, safe='')}".encode()))
    return response


def _runs_path(request: Request) -> str:
    return f"{quote(request.scope.get('root_path', ''))}/runs"


async def _wait_for(run: Run, seconds: float, request: Request) -> None:
    """A client that has left must not keep its place among the open streams."""
    ending, leaving = asyncio.ensure_future(run), asyncio.ensure_future(until_disconnected(request.receive))
    try:
        await asyncio.wait([ending, leaving], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if ending.done():
            with suppress(Closed):
                ending.result()
    finally:
        ending.cancel()
        leaving.cancel()


async def _details(visit: Visit, run_id: str) -> dict[str, Any]:
    log = await visit.system.journal.log(run_id)
    sent, outcome = log.submission, log.outcome
    if outcome is not None:
        standing = shown_outcome(outcome, visit.caller)
    else:
        status = await RunList(visit.system.journal).status_under_way(run_id, sent.conversation)
        standing = dict(RunResult(run_id=run_id, status=status))
    return standing | {
        "goal": sent.goal,
        "actor": sent.to,
        "conversation": sent.reports_to,
        "spawned_by": sent.origin and sent.origin.run_id,
        "reported_by": log.report_id,
    }


async def _will_report(visit: Visit, work: str, run_id: str) -> bool:
    """Whether this is the turn that will report background work which has not ended, or has only just."""
    with suppress(NotFound):
        return (await visit.system.journal.log(work)).report_id == run_id
    return False


async def _report_events(visit: Visit, work: str, run_id: str, after: int, through_waits: bool) -> AsyncIterator[Event]:
    await visit.system.result(work)
    pause, longest = _REPORT_POLL_SECONDS
    # The turn is sent as the work ends, perhaps by another process. If it never shows, `watch` says so.
    while pause < longest:
        with suppress(NotFound):
            await visit.system.journal.records(run_id)
            break
        await asyncio.sleep(pause)
        pause *= 2
    async for event in visit.system.watch(run_id, after=after, through_waits=through_waits, every=READ_EVERY):
        yield event


def _stream(visit: Visit, events: AsyncIterator[Event], first: Event | None = None) -> EventStream:
    def frame(event: Event) -> bytes:
        return b"id: %d\nevent: %b\ndata: %b\n\n" % (event.seq, event.kind.encode(), event_json(event, visit.caller))

    async def frames() -> AsyncIterator[bytes]:
        try:
            if first is not None:
                yield frame(first)
            async for event in events:
                yield frame(event)
        except Exception as error:
            status, reason, _ = refusal_for(error)
            yield b"event: stream_error\ndata: %b\n\n" % as_json({"error": reason, "status": status})

    return EventStream(frames(), visit.limits.keep_alive)


def _json(value: Any, status: int = 200) -> Response:
    return Response(as_json(value), status, {"Cache-Control": "no-store"}, "application/json")
