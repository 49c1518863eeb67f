"""The inspector's pages. None of them changes anything."""

from dataclasses import asdict
from typing import Annotated, Any, get_args

from fastapi import APIRouter, HTTPException, Query, Request, Response
from starlette.responses import RedirectResponse

from remit import NotFound, sent_request
from remit.inspector.actions import new_conversation
from remit.inspector.chats import chat_turns
from remit.inspector.listing import RunFilter, runs_page
from remit.inspector.site import STATIC, OnSite, RunLinks, Site, address
from remit.records import ArtifactKept, ModelReplied
from remit.report.folding import Fold
from remit.report.page import Palette, indented
from remit.report.timeline import Timeline, page_in
from remit.report.topology import TopologyMap
from remit.serving.web.shown import RunStatus

router = APIRouter()
_QUESTIONS_ON_A_PAGE = 25
_CONVERSATIONS_LISTED = 40
# With `sandbox` the page has an origin of its own, and so neither the inspector's cookie nor its pages.
_TOOL_PAGE_POLICY = (
    "sandbox allow-scripts; default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src data: blob:; font-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'self'"
)
# A content policy does not hold back WebRTC. The empty list does, in a browser that knows this header.
_TOOL_PAGE_HEADERS = {"Content-Security-Policy": _TOOL_PAGE_POLICY, "Connection-Allowlist": "();webrtc=block"}


@router.get("/")
async def runs(request: Request, site: OnSite, wanted: Annotated[RunFilter, Query()]) -> Response:
    page = await runs_page(site.journal, wanted)
    return site.page(request, "runs.html", page=page, wanted=dict(wanted), statuses=get_args(RunStatus))


@router.get("/run")
async def run(request: Request, site: OnSite, id: str) -> Response:
    timeline = Timeline(await site.journal.log(id))
    return site.page(request, "run.html", **_drawn(site, timeline), map=TopologyMap(timeline, site.root_of(timeline)))


@router.get("/fold")
async def fold(request: Request, site: OnSite, id: str, first: str, count: Annotated[int, Query(ge=1)]) -> Response:
    timeline = Timeline(await site.journal.log(id))
    for siblings in (timeline.roots, *(row.children for row in timeline.steps)):
        for place, row in enumerate(siblings):
            if row.path == first:
                opened = Fold(siblings[place : place + count]).opened()
                return site.page(request, "fold.html", **_drawn(site, timeline), items=opened)
    raise NotFound(f"run {id!r} has no step {first!r}")


def _drawn(site: Site, run: Timeline) -> dict[str, Any]:
    colours = Palette().learn(run, site.root_of(run))
    return {"run": run, "colours": colours, "links": RunLinks(run.submission.run_id)}


@router.get("/call")
async def call(
    request: Request, site: OnSite, id: str, step: str, until: Annotated[int | None, Query(ge=1)] = None
) -> Response:
    log = await site.journal.log(id)
    sent, timeline = await sent_request(site.journal, log, step), Timeline(log)
    calls = {row.path: row for row in timeline.in_time_order if row.kind == "model"}
    if step not in calls:
        raise NotFound(f"run {id!r} has no model call {step!r}")
    reply = next((each for each in reversed(log.records) if isinstance(each, ModelReplied) and each.step == step), None)
    shown = {"sent": sent, "reply": reply, "row": calls[step], "calls": [*calls], "until": until}
    return site.page(request, "call.html", **_drawn(site, timeline), **shown)


@router.get("/call.json")
async def call_as_json(site: OnSite, id: str, step: str) -> Response:
    sent = await sent_request(site.journal, await site.journal.log(id), step)
    return Response(
        indented({key: value for key, value in asdict(sent).items() if value}), media_type="application/json"
    )


@router.get("/frame")
async def frame(request: Request, site: OnSite, id: str, step: str) -> Response:
    if request.headers.get("sec-fetch-dest") == "document":  # In a tab of its own, it could go on to any site.
        raise HTTPException(403, "A tool's page is shown only in its frame, on the page of its run.")
    for record in await site.journal.records(id):
        if isinstance(record, ArtifactKept) and record.step == step and (page := page_in(record.artifact)):
            return Response(page.data, headers=_TOOL_PAGE_HEADERS, media_type="text/html")
    raise NotFound(f"run {id!r} has no page at step {step!r}")


@router.get("/inbox")
async def inbox(request: Request, site: OnSite, skip: Annotated[int, Query(ge=0)] = 0) -> Response:
    questions = await site.journal.questions()
    waiting = {entry.id: entry for entry in await site.journal.runs(status="waiting")} if questions else {}
    shown = questions[skip : skip + _QUESTIONS_ON_A_PAGE]
    return site.page(request, "inbox.html", questions=shown, total=len(questions), skip=skip, waiting=waiting)


@router.get("/inbox/count")
async def inbox_count(site: OnSite) -> int:
    return len(await site.journal.questions())


@router.get("/chat")
async def chat(request: Request, site: OnSite, id: str = "") -> Response:
    journal = site.journal
    listed = await journal.conversations(limit=_CONVERSATIONS_LISTED)
    if not id and (site.actors or listed):
        return RedirectResponse(address("/chat", id=new_conversation() if site.actors else listed[0].id), 303)
    try:
        turns = await chat_turns(journal, id)
    except NotFound:
        if id and not site.actors:
            raise
        turns = []
    colours, own = Palette(), {turn.queued.step for turn in turns}
    for turn in turns:
        if turn.run:
            colours.learn(turn.run, site.root_of(turn.run))
    spawned = [entry.id for entry in await journal.runs(conversation=id, status="waiting") if entry.id not in own]
    outcomes = [await journal.outcome(each) for each in spawned]
    asked = [question for each in outcomes if each for question in each.waiting if question.needs_person]
    return site.page(request, "chat.html", id=id, turns=turns, listed=listed, colours=colours, background=asked)


@router.get("/static/{name}")
async def static(site: OnSite, name: str) -> Response:
    if name not in site.files:
        raise NotFound(f"there is no file {name!r}")
    return Response(site.files[name], headers={"Cache-Control": "private, max-age=86400"}, media_type=STATIC[name])
