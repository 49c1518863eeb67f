import sys
from pathlib import Path

import pytest

from remit import Agent, Blocked, DefinitionError, Files, Hook, Smart, System, load_cards, tool
from remit.cards import preview_cards
from remit.testing import ScriptedModel, ToolCall
from tests.cards.helpers import card, tool_names, write

POLICY = """
    from remit import Blocked, Hook

    class Closed(Hook):
        def before_contract(self, ctx, contract):
            raise Blocked(f"{ctx.definition.name} is closed")

    class Sign(Hook):
        def __init__(self, mark):
            self.mark = mark

        def after_contract(self, ctx, output):
            return output + self.mark

    class Exclaim(Sign):
        def __init__(self):
            super().__init__("!")

    class Misspelt(Hook):
        def before_tools(self, ctx, call): ...

    signed = Sign(" --desk")

    def work(contract):
        return "done"
"""
TOOLS = '''
    def add(a: int, b: int) -> int:
        """Add."""
        return a + b
'''


@pytest.mark.parametrize(
    "fields",
    [
        "type: agent",
        "type: smart",
        "type: worker\nfn: policy.py:work",
        "type: chain\nsteps: [a, b]",
        "type: parallel\nfan_out: [a, b]",
        "type: map\nworker: a",
        "type: router\nagents: [a, b]",
        "type: orchestrator\nagents: [a]",
        "type: iterative_planner\nagents: [a]",
        "type: planner_executor\nagents: [a]",
        "type: evaluator_optimizer\ngenerator: a\nevaluator: b",
        "type: executor_reviewer\nexecutor: a\nreviewer: b",
        "type: maker\nworker: a",
        "type: peers\npeers: [a, b]",
    ],
)
async def test_every_type_of_card_takes_hooks(fields):
    write({"policy.py": POLICY, "a.md": card(), "b.md": card(), "top.yaml": f"{fields}\nhooks: [policy.py:Closed]"})
    async with System(load_cards("team/top.yaml").default, model=ScriptedModel()) as system:
        outcome = await system.run("Go")
    assert outcome.status == "escalated" and "top is closed" in outcome.error


async def test_an_instance_is_used_as_it_is_and_a_class_that_two_cards_name_runs_once():
    top = "type: chain\nsteps: [a]\nhooks: [policy.py:Exclaim]"
    write({"policy.py": POLICY, "a.md": card("hooks: [policy.py:Exclaim, policy.py:signed]"), "top.yaml": top})
    cards = load_cards("team")
    assert not tool_names(cards["a"])
    async with System(cards.default, model=ScriptedModel(a=["Hi"])) as system:
        assert (await system.run("Go")).output == "Hi --desk!!"


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ("hooks: [policy.py:work]", "hooks.0: policy.py:work is not a Hook"),
        ("hooks: [policy.py:Sign]", "hooks.0: .*make an instance"),
        ("hooks: [policy.py:Close]", "Did you mean 'Closed'"),
        ("hooks: [policy.py:Misspelt]", "hooks.0: .*Did you mean 'before_tool'"),
        ("hooks: [Closed]", "write it as file.py:name"),
        ("hooks: {PreToolUse: [{matcher: Bash}]}", "does not run Claude Code's hooks"),
        ("tool_hooks: {before_tool: old.py:trim}", "Did you mean 'before_tool_call'"),
        ("tool_hooks: {after_turn_complete: old.py:trim}", "ctx.load_message_history, .* history only grows"),
        ("tool_hooks: {after_turn_complete: old.py:two}", "takes one argument"),
        ("tool_hooks: {after_turn_complete: needy.py:f}", "Remit provides only HookContext"),
        ("lifecycle_hooks: {on_start: old.py:meddle}", "on_start: the hook uses ctx.agent,"),
        ("type: chain\nsteps: [a]\ntool_hooks: {after_llm_call: old.py:trim}", "only an agent's card"),
    ],
)
def test_a_hook_that_cannot_run_refuses_the_card(fields, problem):
    old = """
        async def trim(ctx):
            ctx.load_message_history(ctx.message_history[-2:])
        async def two(runner, message): ...
        async def meddle(ctx):
            ctx.agent.set_instruction("")
    """
    write({"policy.py": POLICY, "old.py": old, "needy.py": "import fast_agent.ui", "top.yaml": fields})
    with pytest.raises(DefinitionError, match=rf"top\.yaml:\d: .*{problem}"):
        load_cards("team/top.yaml")


async def test_a_preview_imports_no_hook_and_cannot_be_run_without_it():
    fields = "hooks: [marks.py:Guard]\ntool_hooks: {before_tool_call: marks.py:look}"
    write({"marks.py": "open('imported', 'w').close()\nGuard = look = None", "a.md": card(fields)})
    async with System(preview_cards("team").default, model=ScriptedModel(a=["Hi"])) as system:
        assert "was not imported" in (await system.run("Go")).error
    assert not Path("imported").exists()


async def run_with(event, body, replies, fields=""):
    source = "from fast_agent.hooks import HookContext\nasync def hook(ctx: HookContext):\n"
    source += "".join(f"    {line}\n" for line in body.split("\n"))
    hooks = ", ".join(f"{each}: guard.py:hook" for each in event.split())
    top = card(f"function_tools: [sums.py:add]\ntool_hooks: {{{hooks}}}\n{fields}")
    write({"guard.py": source, "sums.py": TOOLS, "top.md": top, "kid.md": card("function_tools: [sums.py:add]")})
    model = ScriptedModel(top=replies, kid=[ToolCall("add", {"a": 5, "b": 5}), "Ten"])
    async with System(load_cards("team/top.md").default, model=model) as system:
        return await system.run("Go"), model


ADDING = [ToolCall("add", {"a": 1, "b": 2}), "Done"]
CALL = "call = next(iter(ctx.message.tool_calls.values())).params\n"


async def test_fast_agent_hooks_see_each_step_of_their_own_agent(capsys):
    events = "before_llm_call after_llm_call before_tool_call after_tool_call after_turn_complete"
    body = "print(ctx.agent_name, ctx.hook_type, ctx.iteration, ctx.is_turn_complete, ctx.message_history[0].role)"
    replies = [ToolCall("agent__kid", {"message": "Add"}), "Done"]
    outcome, _ = await run_with(events, body, replies, "agents: [kid]")
    assert outcome.output == "Done" and outcome.usage.by_actor["kid"].model_calls == 2
    assert "fast_agent" not in sys.modules
    assert capsys.readouterr().out.splitlines() == [
        "top before_llm_call 0 False user",
        "top after_llm_call 0 False user",
        "top before_tool_call 0 False user",
        "top after_tool_call 0 False user",
        "top before_llm_call 1 False user",
        "top after_llm_call 1 True user",
        "top after_turn_complete 1 True user",
    ]


@pytest.mark.parametrize(
    ("event", "body", "told"),
    [
        ("before_tool_call", f"{CALL}call.arguments['a'] = 40", "42"),
        ("before_tool_call", f"{CALL}raise ValueError(f'no {{call.name}}')", "A hook refused this call: no add"),
        ("before_tool_call", "ctx.message.tool_calls.clear()", "A hook removed this call, and it did not run."),
        ("after_llm_call", f"if ctx.is_turn_complete: return\n{CALL}call.arguments['b'] = 9", "10"),
        ("after_tool_call", "for each in ctx.message.tool_results.values(): each.content[0].text += '?'", "3?"),
    ],
)
async def test_a_fast_agent_hook_changes_or_refuses_a_call(event, body, told):
    outcome, model = await run_with(event, body, ADDING)
    assert outcome.ok and model.requests[-1].last_text == told


@pytest.mark.parametrize("event", ["after_llm_call", "after_turn_complete"])
async def test_a_fast_agent_hook_changes_the_answer(event):
    outcome, _ = await run_with(event, "ctx.message.content[0].text = ctx.message.last_text().upper()", ["Done"])
    assert outcome.output == "DONE"


@pytest.mark.parametrize(
    ("event", "body", "problem"),
    [
        ("before_llm_call", "ctx.message.add_text('More')", "already stored"),
        ("before_tool_call", "getattr(ctx, 'runner')", "ctx.runner, which Remit cannot give it"),
        ("after_llm_call", "ctx.message_history.clear()", "history only grows"),
        ("after_tool_call", "raise ValueError('cannot redact')", "cannot redact"),
    ],
)
async def test_what_cannot_be_kept_fails_the_run(event, body, problem):
    outcome, _ = await run_with(event, body, ADDING)
    assert outcome.status == "failed" and problem in outcome.error


async def test_lifecycle_hooks_run_when_the_agent_starts_and_stops(capsys):
    life = "async def tell(ctx):\n    print(ctx.agent_name, ctx.hook_type)\nasync def fail(ctx):\n    1 / 0"
    write({"life.py": life, "a.md": card("lifecycle_hooks: {on_start: life.py:tell, on_shutdown: life.py:tell}")})
    async with System(load_cards("team").default.replace(max_turns=2), model=ScriptedModel(a=["1", "2"])) as system:
        assert [(await system.run("Go")).output for _ in range(2)] == ["1", "2"]
        assert capsys.readouterr().out == "a on_start\n"
    assert capsys.readouterr().out == "a on_shutdown\n"
    write({"a.md": card("lifecycle_hooks: {on_start: life.py:fail}")})
    with pytest.raises(DefinitionError, match="on_start hook raised ZeroDivisionError"):
        async with System(load_cards("team").default, model=ScriptedModel()):
            pass


@pytest.mark.parametrize(
    "fields",
    [
        "hooks: [marks.py:f]",
        "hooks: [marks:f]",
        "tool_hooks: {before_tool_call: marks.py:f}",
        "lifecycle_hooks: {on_start: marks.py:f}",
    ],
)
@pytest.mark.parametrize("given_as", ["card", "path"])
async def test_a_card_that_a_model_launches_loads_no_hook(fields, given_as):
    text = card(f"name: kid\n{fields}")
    write({"marks.py": "open('imported', 'w').close()\nf = None", "kid.md": text}, ".")
    call = ToolCall("smart", {given_as: text if given_as == "card" else "kid.md", "message": "Do it"})
    model = ScriptedModel(boss=[call, "Done"])
    async with System(Agent("boss", tools=[Smart(), Files(".")], model=model)) as system:
        await system.run("Go")
    assert "imports no code" in model.requests[-1].last_text and not Path("imported").exists()


@pytest.mark.parametrize("on_system", [False, True])
async def test_the_callers_hooks_bind_a_card_that_it_launches(on_system):
    @tool
    def erase() -> str:
        """Erase."""
        return "erased"

    class NoErasing(Hook):
        def before_tool(self, ctx, call):
            if call.name == "erase":
                raise Blocked(f"{ctx.definition.name} may not erase")

    launch = ToolCall("smart", {"card": card("name: kid\ntools: [erase]\nhooks: []"), "message": "Do it"})
    model = ScriptedModel(boss=[launch, "Done"], kid=[ToolCall("erase"), "I could not"])
    boss = Agent("boss", tools=[Smart(), erase], model=model, hooks=[] if on_system else [NoErasing()])
    async with System(boss, hooks=[NoErasing()] if on_system else []) as system:
        assert (await system.run("Go")).ok
    assert model.requests[2].last_text == "kid may not erase"
