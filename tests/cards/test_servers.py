import json
from pathlib import Path

import pytest

from remit import DefinitionError, System, load_cards
from remit.testing import ScriptedModel, ToolCall
from tests.cards.helpers import SERVER, card, offered, write

USER = {"a.md": card("servers: [notes]")}


def config(entry):
    return {"fast-agent.yaml": f"logger: {{level: error}}\nmcp:\n  servers:\n    notes: {entry}\n"}


def server(**options):
    return load_cards("team", **options)["a"].members()[0]


async def test_a_server_beside_the_cards_runs_with_its_env_and_the_cards_filter(monkeypatch):
    monkeypatch.setenv("WORD", "two words")
    write(config(json.dumps({"target": SERVER, "env": {"GREETING": "${WORD}"}})))
    write({"a.md": card("servers: [notes]\ntools: {notes: [var*]}\nresources: {notes: []}")})
    model = ScriptedModel(a=[ToolCall("notes__variable", {"name": "GREETING"}), "Done"])
    async with System(load_cards("team").default, model=model) as system:
        assert (await system.run("Go")).ok
    assert offered(model.requests[0]) == {"notes__variable"} and "two words" in model.requests[1].last_text


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("{target: \"run 'a b' ${WORD}\"}", {"command": "run", "args": ["a b", "two words"]}),
        (
            "{command: run, args: [--port, 80], env: {A: true, B: 1}}",
            {"args": ["--port", "80"], "env": {"A": "true", "B": "1"}},
        ),
        ("{target: 'run\xa0pasted'}", {"command": "run", "args": ["pasted"]}),
        ("{target: 'https://example.com/mcp?x', access_token: t}", {"headers": {"Authorization": "Bearer t"}}),
        ("{url: 'https://example.com/a', transport: sse, read_timeout_seconds: 5}", {"transport": "sse", "timeout": 5}),
    ],
)
def test_ways_to_write_a_server(entry, expected, monkeypatch):
    monkeypatch.setenv("WORD", "two words")
    write(USER | config(entry))
    assert {name: getattr(server(), name) for name in expected} == expected


def test_a_list_of_targets_with_a_secrets_file_and_a_default_model():
    write(
        USER
        | {
            "fastagent.config.yaml": "default_model: haiku\nmcp: {targets: [{name: notes, target: r, env: {A: a}}]}",
            "fastagent.secrets.yaml": "mcp: {servers: {notes: {env: {KEY: k}}}}",
        }
    )
    assert server().env == {"A": "a", "KEY": "k"} and load_cards("team")["a"].model == "haiku"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{targt: run}", "notes.targt: there is no such field. Did you mean 'target'"),
        ("{target: run, roots: [{uri: 'file:///a'}]}", "notes.roots: Remit cannot hold a server to roots"),
        ('{target: "run \'a"}', "notes.target: this cannot be split"),
        ("{env: {A: a}}", "notes: .*give either command"),
    ],
)
def test_a_wrong_server(entry, message):
    write(USER | config(entry))
    with pytest.raises(DefinitionError, match=f"team/fast-agent.yaml:4: mcp.servers.{message}"):
        server()


def test_a_config_in_the_current_folder_needs_to_be_named_or_agreed_to():
    write(USER)
    write(config("{target: run this}"), ".")
    for options in ({}, {"agree": lambda question: False}):
        with pytest.raises(DefinitionError, match=r"a\.md:2: servers\.0: .*--config fast-agent\.yaml"):
            server(**options)
    assert server(agree=lambda question: "run this" in question).command == "run"
    assert server(config="fast-agent.yaml").command == "run"
    write(config("{target: beside}"))
    assert server().command == "beside"


def test_the_current_folder_counts_as_named_when_it_holds_the_cards():
    write(USER | config("{target: run}"), ".")
    assert load_cards(Path.cwd() / "a.md").default.members()[0].command == "run"


def test_a_server_with_a_cards_name_is_renamed_unless_a_role_could_miss_it():
    write(config("{target: run}") | {"notes.md": card("servers: [notes]")})
    assert load_cards("team").default.members()[0].name == "notes-mcp"
    write({"top.md": card("agents: [notes]\nrole: {must_not: [notes__erase]}")})
    with pytest.raises(DefinitionError, match="a card is named 'notes' too"):
        load_cards("team")


def test_a_shell_that_the_config_puts_in_a_sandbox_is_refused():
    write({"a.md": card("shell: true"), "fast-agent.yaml": "default_environment: docker"})
    with pytest.raises(DefinitionError, match=r"fast-agent\.yaml:1: default_environment"):
        load_cards("team")
