"""Options are checked against their annotations, and are never changed by it."""

import inspect
import re
import subprocess
import sys
from datetime import timedelta
from enum import StrEnum
from pathlib import Path

import pytest

from remit import (
    Agent,
    Cluster,
    DefinitionError,
    Journal,
    McpServer,
    MemoryStore,
    Settings,
    Supervision,
    System,
    Worker,
    Workflow,
    tool,
    topologies,
    workflow,
)
from remit.topologies import Chain, ExecutorReviewer, Maker, Map, Orchestrator, Parallel, Peers, PlannerExecutor, Router

A, B = Agent("a"), Agent("b")
ECHO = Worker("echo", lambda contract: contract.goal)
URL = "nats://127.0.0.1:4222"


def look_up(key: str) -> str:
    return key


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: Agent("a", 3),
            "Agent('a'): instruction must be of type str, or a function, not 3. A function is called with the context.",
        ),
        (lambda: Agent(name="a", max_turns=0), "Agent('a'): max_turns must be at least 1, not 0."),
        (lambda: Agent("a", max_turns=True), "Agent('a'): max_turns must be of type int (a whole number), not True."),
        (lambda: Agent("a", model=3), "Agent('a'): model must be of type str or Model, not 3."),
        (lambda: Agent("a", fallback=["opus", 3]), "Agent('a'): fallback holds 3, which is not of type str or Model."),
        (lambda: Agent("a", agents=B), "Agent('a'): agents must be a list, not Agent('b')."),
        (lambda: Agent("a", pool=3), "Agent('a'): pool must be of type str, not 3."),
        (
            lambda: Agent("a", compact_at=80),
            "Agent('a'): compact_at must be more than 0 and at most 1, not 80. "
            "It is a share of the context window, such as 0.8.",
        ),
        (lambda: Worker("w", str, "yes"), "Worker('w'): idempotent must be of type bool, not 'yes'."),
        (lambda: Chain("c", "ab"), "Chain('c'): steps must be a list, not 'ab'."),
        (lambda: Chain("c", [A, "b"]), "Chain('c'): steps holds 'b', which is not an Agent, Worker or Workflow."),
        (lambda: Chain("c", iter("b")), "Chain('c'): steps holds 'b', which is not an Agent, Worker or Workflow."),
        (lambda: Map("m", A, timeout=0), "Map('m'): timeout must be more than 0, not 0."),
        (lambda: Map("m", A, quorom=2), "Map('m'): there is no option 'quorom'. Did you mean 'quorum'?"),
        (lambda: Router("r", [A], defualt=B), "Router('r'): there is no option 'defualt'. Did you mean 'default'?"),
        (lambda: Router("r", [A], route="a"), "Router('r'): route must be a function, not 'a'."),
        (
            lambda: Parallel("p", [A], "b"),
            "Parallel('p'): fan_in must be an Agent, Worker or Workflow, or a function, not 'b'.",
        ),
        (
            lambda: ExecutorReviewer("e", A, B, gate=True),
            "ExecutorReviewer('e'): gate must be a function, or 'human', not True.",
        ),
        (
            lambda: Peers("p", [A, B], return_policy={"b": "retrun"}),
            "Peers('p'): return_policy has 'retrun', which is unknown. Did you mean 'return'?",
        ),
        (
            lambda: McpServer("s", url="http://x.example", transport="see"),
            "McpServer('s'): transport has 'see', which is unknown. Did you mean 'sse'?",
        ),
        (lambda: tool(look_up, reads=["db", 1]), "tool 'look_up': reads holds 1, which is not of type str."),
        (lambda: Settings(extra=[]), "Settings: extra must be of type dict, not []."),
        (lambda: Supervision(within=float("nan")), "Supervision: within must be at least 0, not nan."),
        (
            lambda: Supervision("one_for_al"),
            "Supervision: strategy has 'one_for_al', which is unknown. Did you mean 'one_for_all'?",
        ),
        (lambda: System(ECHO, jornal="x.db"), "System: there is no option 'jornal'. Did you mean 'journal'?"),
        (
            lambda: System(ECHO, deps={}),
            "System: deps must be a function, not {}. "
            "It is called with the run's principal. Pass a value to run(deps=).",
        ),
        (
            lambda: System(ECHO, deps=lambda: "shop"),
            "System: deps must be a function of one argument, not one of (). "
            "It is called with the run's principal. Pass a value to run(deps=).",
        ),
        (
            lambda: Router("r", [A, B], route=lambda ctx, contract: "a"),
            "Router('r'): route must be a function of one argument, not one of (ctx, contract).",
        ),
        (
            lambda: PlannerExecutor("p", [A], accept=lambda report: True),
            "PlannerExecutor('p'): accept must be a function of 2 arguments, not one of (report).",
        ),
        (lambda: Cluster(URL, replicas=9), "Cluster: replicas must be from 1 to 5, not 9."),
    ],
)
def test_an_error_names_the_subject_the_option_what_it_takes_and_what_was_given(make, message):
    with pytest.raises(DefinitionError) as caught:
        make()
    assert str(caught.value) == message


async def test_the_calls_of_a_system_and_a_journal_are_checked():
    async with System(ECHO) as system:
        for call, message in [
            (lambda: system.run("x", if_busy="rejct"), "run: if_busy has 'rejct', which is unknown. Did you mean"),
            (lambda: system.answer("r:0", approve="no"), "answer: approve must be of type bool, not 'no'."),
            (lambda: system.resume(3), "resume: run_id must be of type str, not 3."),
            (lambda: system.cancel(None), "cancel: run_id must be of type str, not None."),
            (lambda: system.journal.runs(limit=-1), "runs: limit must be at least 0, not -1."),
            (lambda: system.journal.runs(status=["wating"]), "Did you mean 'waiting'?"),
            (lambda: system.journal.prune(timedelta(days=-1)), "prune: older_than must be at least 0"),
            (lambda: system.journal.prune("1d"), "older_than must be of type int or float or timedelta, not '1d'."),
        ]:
            with pytest.raises(DefinitionError, match=re.escape(message)):
                await call()
    assert inspect.iscoroutinefunction(System.answer)


async def test_the_looser_forms_are_accepted():
    Agent("a", fallback="opus", agents=None, compact_at=1, child_timeout_sec=5, include_root=Path(), max_parallel=None)
    ExecutorReviewer("e", A, B, acceptance="It is short.", required_evidence={"tests"}, gate="human")
    Maker("m", A, red_flag_pattern=re.compile("x"))
    Orchestrator("o", {"a": A}.values(), plan_iterations=-1)
    Peers("p", (A, B), allowed_handoffs={"a": "b", "b": {"a": "Back to you."}}, final_owner="b")
    McpServer("s", command=Path("x"), args=["--port", 80], env={"DEBUG": 1}, approval="write_*")
    Cluster([URL], pools="gpu", lease=1, name="passed to the client")
    System(ECHO, fallback="opus", drain=0)
    tool(look_up, reads=["db"], writes=(), timeout=1)
    async with Journal(MemoryStore()) as journal:
        assert await journal.runs(status="waiting") == []
        assert await journal.prune(timedelta(0)) == await journal.prune(0) == 0


def test_a_value_is_neither_converted_nor_used_up():
    assert Chain("c", (step for step in (A, B))).steps == (A, B)
    assert type(Parallel("p", [A], timeout=5).timeout) is int
    assert Settings(extra=(extra := {"top_k": 1})).extra is extra


@pytest.mark.parametrize("options", [{"command": ["x", "SECRET"]}, {"command": "x", "env": ["KEY=SECRET"]}])
def test_an_error_does_not_show_a_servers_secrets(options):
    with pytest.raises(DefinitionError) as caught:
        McpServer("s", **options)
    assert "SECRET" not in str(caught.value)


def test_a_users_workflow_is_checked_only_for_the_common_options():
    class Mine(Workflow):
        def __init__(self, name: str, rounds: int = 1, **options):
            super().__init__(name, **options)

    class Impatient(Workflow):
        retries = -1

    assert Mine("m", rounds="many", writer=A).members() == [A]
    with pytest.raises(DefinitionError, match=r"Mine\('m'\): there is no option 'round'. Did you mean 'rounds'"):
        Mine("m", round=2)
    with pytest.raises(DefinitionError, match="retries must be at least 0"):
        Impatient("i")


CLASSES = [Agent, Worker, McpServer, System, Cluster, *(getattr(topologies, name) for name in topologies.__all__)]


@pytest.mark.parametrize("cls", [c for c in CLASSES if c in (System, Cluster) or hasattr(c, "handle")])
def test_no_option_takes_just_anything(cls):
    """Annotations are read on first use, so one that cannot be read would show only when its option is given."""
    required = {"name": "x", "fn": str, "url": URL, "root": A, "worker": A, "generator": A, "executor": A}
    required |= {"evaluator": B, "reviewer": B} | {key: [A] for key in ("agents", "fan_out", "peers", "executors")}
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    arguments = {each.name: required[each.name] for each in named if each.default is each.empty}
    for option in {each.name for each in named} - {"auth"}:
        with pytest.raises(DefinitionError):
            cls(**({"command": "x"} if cls is McpServer else {}) | arguments | {option: object()})


def test_a_plain_run_loads_neither_pydantics_plugins_nor_the_codec():
    code = """
import sys
from remit import Agent, Budget, System
from remit.testing import ScriptedModel
with System(Agent("a", "text"), model=ScriptedModel(a="Done."), budget=Budget(tokens=9_000), max_live_runs=5) as system:
    assert system.wait(system.run("Go.")).ok
assert not {"pydantic.plugin._loader", "remit.protocol.codec", "remit.protocol.events"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_text_of_a_subclass_is_submitted_as_plain_text():
    Word = StrEnum("Word", ["go", "user", "tenant"])
    seen = []

    @workflow
    async def look(ctx, contract):
        [message] = ctx.earlier_messages
        seen.extend([contract.goal, ctx.principal, ctx.run_id, *message.values()])

    async with System(look) as system:
        history = [{"role": Word.user, "content": Word.go}]
        await system.run(Word.go, principal=Word.tenant, run_id=Word.go, conversation="c", history=history)
    assert seen == ["go", "tenant", "go", "user", "go"]
    assert set(map(type, seen)) == {str}
