"""A support desk behind HTTP. Start it with `python examples/service/app.py [PORT]`.

It has no authentication, so it listens on loopback only. Whoever can reach /answers can approve a payment.
"""

import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import Literal

import anyio
import uvicorn
from desk import DATA, desk, model
from fastapi import FastAPI, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

import remit
from remit import Outcome, Run, System

system = System(desk, model=model, journal=DATA / "desk.db", drain=2)
STATUS_CODES = {
    remit.NotFound: 404,
    remit.Busy: 409,
    remit.AlreadyAnswered: 409,
    remit.DefinitionError: 422,
    remit.Overloaded: 429,
    remit.Closed: 503,
}


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with system:
        await system.recover()
        yield


app = FastAPI(lifespan=lifespan)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])


class Message(BaseModel):
    """Sending a message again with the same `run_id` joins its run, so a client can always retry."""

    text: str = Field(max_length=20_000)
    conversation: str | None = None
    run_id: str | None = None
    if_busy: Literal["queue", "reject", "interrupt"] = "queue"


class Reply(BaseModel):
    approve: bool | None = None
    text: str | None = None


@app.exception_handler(remit.RemitError)
async def refuse(request: Request, error: remit.RemitError) -> JSONResponse:
    return JSONResponse({"error": str(error)}, STATUS_CODES.get(type(error), 500))


async def accept(message: Message) -> Run:
    run = system.start(message.text, conversation=message.conversation, run_id=message.run_id, if_busy=message.if_busy)
    await run.accepted()
    return run


def as_json(message: BaseModel) -> str:
    """Tracebacks are for the log, not for clients."""
    return message.model_dump_json(exclude={"failure": True, "outcome": {"failure"}})


class EventStream(StreamingResponse):
    """A run's events, server-sent. The run is cancelled if its client goes away first."""

    def __init__(self, run: Run) -> None:
        super().__init__(self.events(), media_type="text/event-stream")
        self.run, self.finished = run, False

    async def events(self) -> AsyncIterator[str]:
        async for event in self.run.events():
            self.finished = event.kind == "run_finished"
            yield f"event: {event.kind}\ndata: {as_json(event)}\n\n"

    async def __call__(self, scope, receive, send) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(self.stream_then_stop, send, group.cancel_scope)
            await self.listen_for_disconnect(receive)
            group.cancel_scope.cancel()
        # Not reached when the server shuts down, which leaves the run to be recovered.
        if not self.finished and self.run.started:
            with suppress(remit.Closed):
                await self.run.cancel()

    async def stream_then_stop(self, send, scope: anyio.CancelScope) -> None:
        await self.stream_response(send)
        scope.cancel()


@app.post("/chat")
async def chat(message: Message) -> StreamingResponse:
    return EventStream(await accept(message))


@app.post("/runs", status_code=202)
async def submit(message: Message) -> dict[str, str]:
    """Start a run that needs no listener. Once this has answered, no crash can lose it."""
    return {"run_id": (await accept(message)).id}


@app.get("/runs/{run_id}", response_model_exclude={"failure"})
async def look_up(run_id: str) -> Outcome | None:
    """How the run ended or what it waits for, or null while it works."""
    return await system.journal.outcome(run_id)


@app.post("/answers/{question_id}", response_model_exclude={"failure"})
async def answer(question_id: str, reply: Reply) -> Outcome:
    return await system.answer(question_id, approve=reply.approve, text=reply.text)


@app.get("/health")
async def health() -> dict[str, int | bool]:
    return state_at(int(time.monotonic() * 4))


@lru_cache(maxsize=1)
def state_at(quarter_second: int) -> dict[str, int | bool]:
    """A snapshot lists every live run, so frequent probes share one."""
    snapshot = system.snapshot()
    return {"ok": all(actor.is_up for actor in snapshot.actors.values()), "live_runs": len(snapshot.live_runs)}


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8000
    uvicorn.run(app, host="127.0.0.1", port=port, access_log=False, timeout_graceful_shutdown=1)
