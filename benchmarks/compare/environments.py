"""Each contestant's own virtual environment under `.bench/`, and the clean process in which a figure is taken."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
BENCH = ROOT / ".bench"
SDK = "anthropic[aiohttp]==2.25.0"
OPENAI_SDK = "openai==3.77.0"
LANGCHAIN = ["langchain-anthropic==1.9.3", "langchain-openai==1.8.11"]
WEB = ["ag-ui-protocol", "fastapi", "httptools", "uvicorn"]
TRIAL_SECONDS = 300


class Contestant(NamedTuple):
    """One that is not a peer is shown for scale."""

    label: str
    requirements: list[str]
    is_peer: bool = True


CONTESTANTS = {
    # Remit's own code is imported from the work tree.
    "remit": Contestant("Remit", ["-r", str(ROOT / "pyproject.toml"), SDK, OPENAI_SDK, *WEB], is_peer=False),
    "agent_framework": Contestant("Agent Framework", ["agent-framework-core==1.26.0"]),
    "agno": Contestant("agno", ["agno==3.1.10", "jsonpatch", SDK, OPENAI_SDK, *WEB]),
    "autogen": Contestant("AutoGen", ["autogen-agentchat==0.7.5"]),
    "dbos": Contestant("DBOS", ["dbos==3.9.0"]),
    "fast_agent": Contestant("fast-agent", ["fast-agent-mcp==0.10.48"]),
    "langgraph": Contestant(
        "LangGraph", ["langgraph==1.3.6", "langgraph-checkpoint-sqlite==3.2.0", *LANGCHAIN, SDK, OPENAI_SDK]
    ),
    "openai_agents": Contestant("OpenAI Agents", ["openai-agents==0.30.0", OPENAI_SDK, "aiohttp"]),
    "pydantic_ai": Contestant("Pydantic AI", ["pydantic-ai-slim[anthropic,openai]==2.85.0", SDK, OPENAI_SDK, *WEB]),
    "floor": Contestant("aiohttp and `json.loads` alone", ["aiohttp", "httptools", "uvicorn"], is_peer=False),
    "sdk": Contestant("the SDK's raw stream alone", [SDK, OPENAI_SDK, "httptools", "uvicorn"], is_peer=False),
    "no_agent": Contestant("Remit with no agent", ["-r", str(ROOT / "pyproject.toml")], is_peer=False),
}
# Those of benchmarks/postgres.py.
SERVER_CONTESTANTS = {
    "remit": Contestant("Remit", [*CONTESTANTS["remit"].requirements, "asyncpg"]),
    "dbos": CONTESTANTS["dbos"],
    "langgraph": Contestant(
        "LangGraph", ["langgraph==1.3.6", "langgraph-checkpoint-postgres==3.3.1", "psycopg[binary,pool]"]
    ),
    "temporal": Contestant("Temporal's development server, on SQLite, for scale only", ["temporalio==1.38.0"]),
}

# DBOS and fast-agent, used as libraries, report nothing unless they are configured to.
NO_TELEMETRY = {
    "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true",
    "AGNO_TELEMETRY": "false",
    "AUTOGEN_DISABLE_RUNTIME_TRACING": "true",
    "DO_NOT_TRACK": "1",
    "ENABLE_INSTRUMENTATION": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


class Failed(Exception):
    """An installation or a trial did not finish."""


def output_of(*command: str | Path, **options) -> str:
    try:
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout.strip()
    except subprocess.CalledProcessError as error:
        raise Failed(error.stderr.strip() or str(error)) from None
    except subprocess.TimeoutExpired as error:
        raise Failed(str(error)) from None


def uv(*arguments: str | Path, **options) -> str:
    return output_of(sys.executable, "-m", "uv", *arguments, **options)


def find_python(request: str) -> str:
    # pyenv keeps all but its selected version off PATH.
    pyenv = sorted(map(str, Path.home().glob(".pyenv/versions/*/bin")), reverse=True)
    path = os.pathsep.join([os.environ["PATH"], *pyenv])
    try:
        return uv("python", "find", "--system", "--no-project", request, env=os.environ | {"PATH": path})
    except Failed:
        raise Failed(f"No Python matches {request}. Run `uv python install 3.13`, or pass --python PATH.") from None


def install(name: str, python: str, version: str, among: dict[str, Contestant] = CONTESTANTS) -> Path:
    """Bring a contestant's environment up to date, and return its interpreter."""
    folder = BENCH / version / name
    uv("venv", "--allow-existing", "--python", python, folder)
    uv("pip", "install", "--compile-bytecode", "--python", folder, "psutil", *among[name].requirements)
    return folder / "bin" / "python"


def take_figures(workload: str, name: str, python: Path, server: str = "") -> dict[str, float]:
    """The workload's figure, and those of any that are taken with it, by their names.

    The child inherits no key, proxy, tracing endpoint or home folder, and is free to cache bytecode.
    """
    # The system's temporary folder may be in memory, where fsync is free.
    with tempfile.TemporaryDirectory(dir=BENCH) as folder:
        env = {key: os.environ[key] for key in ("PATH", "LD_LIBRARY_PATH") if key in os.environ}
        env |= NO_TELEMETRY | {"HOME": folder, "PYTHONPATH": str(ROOT)}
        command = [python, "-m", "benchmarks.compare.workloads", workload, name, str(time.time()), server]
        output_of(*command, cwd=folder, env=env, timeout=TRIAL_SECONDS)
        return json.loads(Path(folder, "figures").read_text())
