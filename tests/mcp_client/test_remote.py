"""Against the SDK's own server, over loopback."""

import asyncio
import socket
import threading
import webbrowser
from contextlib import contextmanager
from typing import Annotated

import httpx2
import pytest
import uvicorn
from mcp.client.oauth import BearerAuth
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response

from remit import Agent, AnthropicModel, DefinitionError, McpServer, OpenAIModel, Role, System
from remit.testing import ApiStandIn
from tests.mcp_client.servers import calls, eventually, names, relay


class Seats(BaseModel):
    seats: int


def how_many() -> Elicit[Seats]:
    return Elicit("How many seats?", Seats)


def box_office():
    server = MCPServer("box office", log_level=None)

    @server.tool()
    async def whoami(ctx: Context) -> str:
        return ctx.request_context.request.headers.get("authorization", "nobody").removeprefix("Bearer token-of-")

    @server.tool()
    async def book(wanted: Annotated[Seats, Resolve(how_many)]) -> str:
        return f"booked {wanted.seats}"

    @server.tool()
    async def big() -> str:
        return "x" * 1_500_000

    @server.tool()
    async def grow(ctx: Context) -> str:
        server.add_tool(lambda: "new", name="new")
        await ctx.notify_tools_changed()
        return "grown"

    return server


@contextmanager
def serving(app, port=0):
    listener = socket.create_server(("127.0.0.1", port))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, log_level="critical", timeout_graceful_shutdown=0.05))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()
        listener.close()


@pytest.fixture(scope="module")
def urls():
    with serving(box_office().streamable_http_app()) as http, serving(box_office().sse_app()) as sse:
        yield {"stateless": f"{http}/mcp", "handshake": f"{http}/mcp", "sse": f"{sse}/sse"}


def office(urls, kind="stateless", **options):
    return McpServer("box", url=urls[kind], protocol="legacy" if kind == "handshake" else "auto", **options)


def bearer(user):
    return {"Authorization": f"Bearer token-of-{user}"}


@pytest.mark.parametrize("kind", ["stateless", "handshake", "sse"])
async def test_each_user_sends_their_own_headers_and_none_is_journaled(urls, kind, tmp_path):
    agent, users = Agent("a", mcp=[office(urls, kind, headers=bearer)]), ["ann", "bob"] * 3
    async with System(agent, model=relay(), journal=tmp_path / "j.db") as system:
        outcomes = await asyncio.gather(*(system.run(calls("box__whoami"), deps=user) for user in users))
        assert [outcome.output for outcome in outcomes] == users
        [question] = (await system.run(calls("box__book"), deps="ann")).waiting
        assert (await system.answer(question.id, text='{"seats": 3}', deps="ann")).output == "booked 3"
        assert len((await system.run(calls("box__big"), deps="ann")).artifacts[0].content) == 1_500_000
        assert (await system.mcp.servers())[0].state == "idle"
    assert not any(b"token-of" in file.read_bytes() for file in tmp_path.iterdir() if file.is_file())


@pytest.mark.parametrize("kind", ["stateless", "handshake"])
async def test_runs_that_share_an_http_connection_may_ask_at_once(urls, kind):
    async with System(Agent("a", mcp=[office(urls, kind)]), model=relay()) as system:
        asked = await asyncio.gather(*(system.run(calls("box__book")) for _ in range(3)))
        for seats, outcome in enumerate(asked):
            assert (await system.answer(outcome.waiting[0].id, text=str(seats))).output == f"booked {seats}"


async def test_a_users_idle_connection_is_closed_and_made_again(urls, monkeypatch):
    monkeypatch.setattr("remit.actors.mcp.connection.IDLE_SECONDS", 0.05)
    async with System(Agent("a", mcp=[office(urls, headers=bearer)]), model=relay()) as system:
        tasks = asyncio.all_tasks()
        for _ in range(2):
            assert (await system.run(calls("box__whoami"), deps="ann")).output == "ann"
            await eventually(lambda: asyncio.all_tasks() <= tasks)


async def test_the_sdks_auth_is_used(urls):
    async with System(Agent("a", mcp=[office(urls, auth=BearerAuth("token-of-cy"))]), model=relay()) as system:
        assert (await system.run(calls("box__whoami"))).output == "cy"


@pytest.mark.parametrize(
    ("headers", "said"),
    [(lambda deps: bearer("a\r\nX-Admin: 1"), "line break"), (lambda deps: deps.token, "AttributeError")],
)
async def test_bad_headers_are_reported_and_not_sent(urls, headers, said):
    async with System(Agent("a", mcp=[office(urls, headers=headers)]), model=relay()) as system:
        [caveat] = (await system.run("hi")).caveats
    assert said in caveat and "token-of" not in caveat


async def test_a_stateless_question_is_answered_after_a_restart(urls, tmp_path):
    agent = Agent("a", mcp=[office(urls)])
    async with System(agent, model=relay(), journal=tmp_path / "j.db") as system:
        [question] = (await system.run(calls("box__book"))).waiting
    async with System(agent, model=relay(), journal=tmp_path / "j.db") as system:
        assert (await system.answer(question.id, text="4")).output == "booked 4"


async def test_a_stateless_server_tells_of_new_tools(urls):
    seen = []
    async with System(Agent("a", mcp=[office(urls)]), model=relay(seen)) as system, asyncio.timeout(20):
        await system.run(calls("box__grow"))
        while "box__new" not in names(seen[-1]):
            await asyncio.sleep(0.005)
            await system.run("hi")


@pytest.mark.parametrize(("path", "protocol"), [("mcp", "auto"), ("mcp", "legacy"), ("sse", "auto")])
async def test_a_remote_server_that_was_restarted_serves_the_next_call(path, protocol):
    app = MCPServer.sse_app if path == "sse" else MCPServer.streamable_http_app
    first = serving(app(box_office()))
    url = first.__enter__()
    async with System(
        Agent("a", mcp=[McpServer("box", url=f"{url}/{path}", protocol=protocol)]), model=relay()
    ) as system:
        try:
            assert (await system.run(calls("box__whoami"))).output == "nobody"
        finally:
            await asyncio.to_thread(first.__exit__, None, None, None)
        # The server's end is in the socket by now. A call that is sent before the client has read it is in doubt.
        for _ in range(100):
            await asyncio.sleep(0)
        with serving(app(box_office()), int(url.rpartition(":")[2])):
            assert (await system.run(calls("box__whoami"))).output == "nobody"
            await system.mcp.detach("box")


async def test_a_new_users_connections_start_together():
    app, arrived = box_office().streamable_http_app(), set()

    async def meeting(scope, receive, send):
        arrived.add(scope.get("query_string"))
        while scope["type"] == "http" and not {b"x", b"y"} <= arrived:
            await asyncio.sleep(0.005)
        await app(scope, receive, send)

    with serving(meeting) as url:
        servers = [McpServer(name, url=f"{url}/mcp?{name}", headers=bearer, start_timeout=10) for name in "xy"]
        async with System(Agent("a", mcp=servers), model=relay()) as system:
            assert (await system.run("hi", deps="ann")).caveats == ()


async def test_oauth_signs_in_once_with_a_browser(monkeypatch):
    app, visits = box_office().streamable_http_app(), []

    async def guarded(scope, receive, send):
        if scope["type"] != "http" or (request := Request(scope, receive)).headers.get("authorization"):
            return await app(scope, receive, send)
        path, query = request.url.path, request.query_params
        response = Response(status_code=401, headers={"WWW-Authenticate": "Bearer"})
        if "protected-resource" in path:
            response = JSONResponse({"resource": f"{url}/mcp", "authorization_servers": [url]})
        elif "authorization-server" in path:
            about = {f"{name}_endpoint": f"{url}/{name}" for name in ("authorization", "token", "registration")}
            about |= {"response_types_supported": ["code"], "code_challenge_methods_supported": ["S256"]}
            response = JSONResponse({"issuer": url, **about})
        elif path == "/registration":
            response = JSONResponse(await request.json() | {"client_id": "remit"}, 201)
        elif path == "/authorization":
            response = RedirectResponse(f"{query['redirect_uri']}?code=1&state={query['state']}")
        elif path == "/token":
            response = JSONResponse({"access_token": "token-of-dee", "token_type": "Bearer"})
        await response(scope, receive, send)

    def browse(address, *_, **__):
        visits.append(threading.Thread(target=lambda: httpx2.get(address, follow_redirects=True, trust_env=False)))
        visits[-1].start()
        return True

    monkeypatch.setattr(webbrowser, "open", browse)
    with serving(guarded) as url:
        server = McpServer("box", url=f"{url}/mcp", auth="oauth", start_timeout=10)
        async with System(Agent("a", mcp=[server]), model=relay()) as system:
            assert (await system.mcp.servers())[0].error is None
            await system.mcp.reconnect("box")
            assert (await system.run(calls("box__whoami"))).output == "dee"
    [visit] = visits
    visit.join()


async def test_a_refused_key_is_named_but_not_shown():
    async def refuse(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})

    with serving(refuse) as url:
        servers = [McpServer(path, url=f"{url}/{path}?key=sk-0123456789") for path in ("mcp", "sse")]
        async with System(Agent("a", mcp=servers), model=relay()) as system:
            caveats = (await system.run("hi")).caveats
    assert len(caveats) == 2 and all("401" in caveat and "sk-0123" not in caveat for caveat in caveats)


def managed(**options):
    return McpServer("crm", url="https://crm.example/mcp", managed=True, **({"headers": bearer} | options))


async def test_a_managed_server_goes_to_the_provider_with_the_users_token(tmp_path):
    with ApiStandIn() as api:
        model = AnthropicModel("sonnet", api_key="key", base_url=api.url)
        async with System(Agent("a", mcp=[managed()]), model=model, journal=tmp_path / "j.db") as system:
            assert (await system.run("hi", deps="ann", conversation="c")).ok
            other = OpenAIModel("gpt-5", api_key="key", base_url=f"{api.url}/v1")
            assert "no MCP connector" in (await system.run("hi", deps="ann", model=other)).error
    assert api.requests[0].body["mcp_servers"][0]["authorization_token"] == "token-of-ann"
    assert not any(b"token-of" in file.read_bytes() for file in tmp_path.iterdir() if file.is_file())


async def test_a_managed_servers_calls_can_be_sent_back_after_it_is_detached():
    used = {"type": "mcp_tool_use", "id": "m1", "name": "find", "server_name": "crm", "input": {}}
    with ApiStandIn([[used, {"type": "mcp_tool_result", "tool_use_id": "m1", "content": []}, "None."], "Bye."]) as api:
        agent = Agent("a", mcp=[McpServer("crm", url=f"{api.url}/mcp", managed=True)])
        async with System(agent, model=AnthropicModel("sonnet", api_key="key", base_url=api.url)) as system:
            await system.run("Find", conversation="c")
            await system.mcp.detach("crm")
            assert (await system.run("Thanks", conversation="c")).output == "Bye."
    assert "mcp_servers" not in api.requests[1].body and "mcp-client" in api.requests[1].headers["anthropic-beta"]


async def test_a_role_binds_a_managed_server_or_withholds_it():
    role, server = Role(role_id="clerk", must_not=["*delete*"]), managed()
    named = Agent("named", mcp=[server.filtered(tools=["delete_all", "find"])], role=role)
    async with System(Agent("whole", mcp=[server], role=role), named, model=relay()) as system:
        assert "withheld" in (await system.run("hi", deps="ann")).caveats[0]
    with ApiStandIn() as api:
        async with System(named, model=AnthropicModel("sonnet", api_key="key", base_url=api.url)) as system:
            await system.run("hi", deps="ann")
        seen = api.requests[0].body["tools"]
    assert (seen[0]["default_config"], seen[0]["configs"]) == ({"enabled": False}, {"find": {"enabled": True}})


@pytest.mark.parametrize(
    "define",
    [
        lambda: managed(approval=True),
        lambda: managed().filtered(tools="get_*"),
        lambda: Agent("a", mcp=[managed(headers={"X-Key": "k"})]),
    ],
)
def test_what_cannot_be_enforced_on_a_managed_server_is_refused(define):
    with pytest.raises(DefinitionError, match="managed"):
        define()
