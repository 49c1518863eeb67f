import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import remit

ROOT = Path(__file__).parent.parent
LAYERS = ["protocol", "actors", "topologies", "remit"]


def imports(layer):
    for path in (ROOT / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield from ((path, node.module, alias.name) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((path, alias.name, None) for alias in node.names)


def test_imports_run_one_way():
    for rank, layer in enumerate(LAYERS[:-1]):
        allowed = tuple(f"remit.{lower}" for lower in LAYERS[: rank + 1])
        assert not [
            (path, module)
            for path, module, _ in imports(layer)
            if module.split(".")[0] == "remit" and not module.startswith(allowed)
        ]


def test_the_protocol_does_no_io():
    assert not {module for _, module, _ in imports("protocol")} & {"asyncio", "os", "socket", "sqlite3", "threading"}


def test_topologies_use_only_public_names():
    assert not [
        (path, name)
        for path, module, name in imports("topologies")
        if module.startswith("remit.actors") and name not in remit.__all__
    ]


def test_every_package_is_shipped():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(path.parent.relative_to(ROOT).parts)
        for layer in LAYERS
        for path in (ROOT / layer).rglob("__init__.py")
    }
    assert {name if name.startswith("remit") else f"remit.{name}" for name in found} <= set(listed)


def test_a_plain_agent_loads_only_what_it_uses():
    code = """
import sys
from remit import Agent, System
from remit.testing import FunctionModel
System(Agent("a"), model=FunctionModel(lambda request: "hi")).run_sync("hello")
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    unused = ("mcp", "agent.compact", "agent.media", "tools.function", "agent.agent_tools", "tools.workspace")
    assert not [name for name in loaded if name.startswith(tuple(f"remit.actors.{part}" for part in unused))]
