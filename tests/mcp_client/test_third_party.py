import json
import os
import subprocess
from pathlib import Path

import pytest

from remit import Agent, McpServer, System, load_mcp_servers
from tests.mcp_client.servers import calls, installed, relay

EVERYTHING = Path(__file__).parents[2] / ".node/node_modules/.bin/mcp-server-everything"


async def test_time_and_git_from_a_config_file(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    servers = {
        "time": {"command": installed("mcp-server-time"), "args": ["--local-timezone", "UTC"]},
        "git": {"command": installed("mcp-server-git"), "args": ["--repository", str(tmp_path)]},
    }
    (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    async with System(Agent("a", mcp=load_mcp_servers(tmp_path / ".mcp.json")), model=relay()) as system:
        noon = calls("time__convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo")
        assert (await system.run(noon)).output.count("T21:00:00+09:00") == 1
        assert ".mcp.json" in (await system.run(calls("git__git_status", repo_path=str(tmp_path)))).output


@pytest.mark.skipif(
    not (EVERYTHING.exists() or os.environ.get("REMIT_REQUIRE_EVERYTHING")),
    reason="@modelcontextprotocol/server-everything is not installed; .ci/run installs it",
)
async def test_everything():
    seen, server = [], McpServer("all", command=EVERYTHING, args=["stdio"])
    async with System(Agent("a", mcp=[server]), model=relay(seen)) as system:
        assert (await system.run(calls("all__echo", message="hi"))).output == "Echo: hi"
        assert 'from="all"' in seen[0].system
        weather = await system.run(calls("all__get-structured-content", location="Chicago"))
        assert "temperature" in json.loads(weather.output)
        await system.run(calls("all__get-tiny-image"))
        assert seen[-1].messages[-1]["content"][0]["content"][1]["type"] == "image"
        run = system.start(calls("all__trigger-long-running-operation", duration=0.1, steps=2))
        assert 0.5 in [event.fraction async for event in run.events() if event.kind == "progress"]
        [question] = (await system.run(calls("all__trigger-elicitation-request"))).waiting
        assert "Ann" in (await system.answer(question.id, text='{"name": "Ann"}')).output
        read = await system.run(calls("all__read_resource", uri="demo://resource/dynamic/text/7"))
        assert read.output.startswith("Resource 7")
        assert "Oslo" in (await system.mcp.get_prompt("all", "args-prompt", {"city": "Oslo"})).text
