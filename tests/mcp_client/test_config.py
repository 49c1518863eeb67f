import json

import pytest

from remit import Agent, DefinitionError, McpServer, load_mcp_servers, parse_mcp_servers

CONFIG = {
    "globalShortcut": "",
    "mcpServers": {
        "my files": {"command": "npx", "args": ["-y", "${ROOT}", "$ROOT", 8], "env": {"A": "${UNSET:-b}"}, "x": 1},
        "crm": {"type": "streamable-http", "url": "https://crm.example/sse", "headers": {"K": "${ROOT}"}},
        "old": {"serverUrl": "https://old.example/sse"},
        "off": {"command": "${UNSET}", "disabled": True},
    },
}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_common_file_loads_as_it_is(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setenv("ROOT", "/srv/${UNSET}")
    (path := tmp_path / "mcp.json").write_text(json.dumps(CONFIG, indent=2), encoding, newline=newline)
    files, crm, old = load_mcp_servers(path, timeout=5).values()
    assert (files.name, files.args, files.env) == ("my-files", ["-y", "/srv/${UNSET}", "$ROOT", "8"], {"A": "b"})
    assert (crm.transport, crm.headers, crm.timeout, old.transport) == ("http", {"K": "/srv/${UNSET}"}, 5, "sse")


def test_the_wrapper_is_optional():
    assert parse_mcp_servers({"time": {"command": "t"}})["time"].command == "t"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"mcpServers": {\n"a": {"command": "x"},\n}}', "mcp.json:3: this is not valid JSON"),
        ("[]", "expected"),
        ("[" * 100_000, "nested too deeply"),
        ('{"a": {"command": "${UNSET}"}}', "needs the environment variable UNSET"),
        ('{"a": {"command": "x", "args": "-y z"}}', "args must be a list"),
        ('{"a": {"type": "ws", "url": "ws://x"}}', "has the type 'ws'"),
        ('{"a": {}}', "either command="),
    ],
    ids=range(7),
)
def test_a_bad_file_names_the_cause(tmp_path, text, said):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(DefinitionError, match=said):
        load_mcp_servers(tmp_path / "mcp.json")


@pytest.mark.parametrize(
    ("define", "said"),
    [
        (lambda: McpServer("a", command="x", timeout=None), "timeout must be of type int or float, not None"),
        (lambda: McpServer("a", command="x", headers={"a": "b"}), "go with url="),
        (lambda: McpServer("a", url="crm.example"), "must start with http"),
        (lambda: McpServer("a", url="http://x.example", headers={"K": "a\nb"}), "line break"),
        (lambda: Agent("a", mcp=["time"]), "not an McpServer"),
        (lambda: Agent("a", mcp=[server := McpServer("s", command="x"), server]), "twice"),
    ],
)
def test_a_bad_definition_names_the_cause(define, said):
    with pytest.raises(DefinitionError, match=said):
        define()
