"""The import rule, and what else keeps the layers apart. Each rule is also tried on a planted fault."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

import remit
from tests.imports import LAYERS, Source, last_name

ROOT = Path(__file__).parent.parent
# Each of these imports only those before it. `system` is the file actors/system.py.
ACTORS = ["journal", "models", "core", "tools", "mcp", "agent", "runs", "cluster", "system"]
MAX_FILES_IN_A_CYCLE = 5
ON_PUBLIC_CONTEXT = ["topologies", "actors/tools", "actors/mcp", "actors/agent/agent_tools.py", "remit/smart"]


@pytest.fixture(scope="module")
def source():
    return Source(ROOT)


def part_of(module, package):
    """The file or folder directly in `package` that holds `module`, or `None` if it is not in there."""
    return module.removeprefix(f"{package}.").partition(".")[0] if module.startswith(f"{package}.") else None


def layer_of(module):
    return part if (part := part_of(module, "remit")) in LAYERS else "remit"


def imports_against_the_layers(source):
    return [
        str(each)
        for each in source.imports
        if LAYERS.index(layer_of(each.module)) > LAYERS.index(layer_of(each.file.module))
    ]


def imports_against_the_order_in_actors(source):
    def rank(module):
        return ACTORS.index(part) if (part := part_of(module, "remit.actors")) in ACTORS else -1

    inside = [each for each in source.imports if layer_of(each.file.module) == "actors"]
    return [str(each) for each in inside if rank(each.module) > rank(each.file.module)]


def strays_in_actors(source):
    allowed = {"__init__.py", "system.py", *ACTORS[:-1]}
    inside = [file.path for file in source.files if file.path.parts[0] == "actors"]
    return [f"{path} is in none of {', '.join(ACTORS)}" for path in inside if path.parts[1] not in allowed]


def wide_cycles(source):
    problems = []
    for modules, imports in source.cycles().items():
        folders = sorted({str(source.paths[module].parent) for module in modules})
        if len(folders) > 1 or len(modules) > MAX_FILES_IN_A_CYCLE:
            problems.append(listed(f"a cycle of {len(modules)} files in {', '.join(folders)}", imports))
    return problems


def rings_in_the_front_door(source):
    """The parts of remit/ have no fixed order, but no two may need each other, even through different files."""
    rings = source.cycles(lambda module: part_of(module, "remit") if layer_of(module) == "remit" else None)
    return [listed(f"a ring of {', '.join(sorted(parts))}", imports) for parts, imports in rings.items()]


def namesake_classes(source):
    places = defaultdict(list)
    for file in source.files:
        for node in ast.walk(file.tree):
            if isinstance(node, ast.ClassDef) and file.path.suffix == ".py":
                places[node.name].append(f"{file.path}:{node.lineno}")
    return [f"{name} names the classes at {', '.join(found)}" for name, found in places.items() if len(found) > 1]


def uses_of_the_private_context(source):
    return [
        f"{file.path}:{node.lineno} uses {ast.unparse(node)}"
        for file in source.files
        if any(map(file.path.is_relative_to, ON_PUBLIC_CONTEXT))
        for node in private_uses(file.tree)
    ]


def private_uses(tree):
    """A context is whatever is annotated as one, or is named like `ctx` or `self._ctx`."""
    parameters = [node for node in ast.walk(tree) if isinstance(node, ast.arg) and node.annotation]
    annotated = {node.arg for node in parameters if re.match(r"'?Context\b", ast.unparse(node.annotation))}

    def is_private(owner, name):
        is_context = last_name(owner) in annotated or last_name(owner).rpartition("_")[2] == "ctx"
        return is_context and (name == "task" or name.startswith("_"))

    for node in ast.walk(tree):
        match node:
            case ast.alias(name="SCOPE") | ast.Attribute(attr="SCOPE"):
                yield node
            case ast.Attribute(owner, name) if is_private(owner, name):
                yield node
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(name), *_]) if is_private(owner, name):
                yield node


def listed(title, imports):
    return "\n    ".join([f"{title}:", *map(str, imports)])


RULES = [
    imports_against_the_layers,
    imports_against_the_order_in_actors,
    strays_in_actors,
    wide_cycles,
    rings_in_the_front_door,
    namesake_classes,
    uses_of_the_private_context,
]


@pytest.mark.parametrize("rule", RULES)
def test_the_source_has_no(rule, source):
    if problems := rule(source):
        pytest.fail("\n".join(problems), pytrace=False)


@pytest.fixture
def plant(tmp_path):
    def planted(files):
        for name, text in files.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            for folder in Path(name).parents[:-1]:
                (tmp_path / folder / "__init__.py").touch()
        return Source(tmp_path)

    return planted


@pytest.mark.parametrize(
    "hidden",
    [
        "import remit.actors.runs.late",
        "from remit.actors.runs.late import Late",
        "from remit.actors.runs import late",
        "from ..runs import late",
        "from remit import Late",
        "import remit",
        "if TYPE_CHECKING: from remit.actors.runs.late import Late",
        "def load(): from remit.actors.runs.late import Late",
        "importlib.import_module('remit.actors.runs.late')",
        "import_module('..runs.late', __package__)",
        "import_module(f'remit.actors.runs.{name}')",
        "loop.run_in_executor(None, import_module, 'remit.actors.runs.late')",
    ],
)
def test_an_import_is_found_however_it_is_written(plant, hidden):
    source = plant(
        {
            "actors/core/early.py": hidden,
            "actors/runs/late.py": "from remit.actors.core.early import Early",
            "remit/__init__.pyi": "from .actors.runs.late import Late as Late",
        }
    )
    wrong = "actors/core/early.py:1 imports remit.actors.runs.late"
    assert wrong in imports_against_the_order_in_actors(source)
    assert [cycle.split("\n    ") for cycle in wide_cycles(source)] == [
        [
            "a cycle of 2 files in actors/core, actors/runs:",
            wrong,
            "actors/runs/late.py:1 imports remit.actors.core.early",
        ]
    ]


def test_an_import_from_a_higher_layer_is_found(plant):
    files = {
        "protocol/low.py": "def load(): import remit.actors",
        "actors/system.py": "import remit.protocol.low",
        "topologies/__init__.pyi": "from ..high import High as High",
        "remit/high.py": "import remit.actors.system",
    }
    assert imports_against_the_layers(plant(files)) == [
        "protocol/low.py:1 imports remit.actors",
        "topologies/__init__.pyi:1 imports remit.high",
    ]


def test_a_cycle_through_the_init_of_a_package_is_found(plant):
    files = {"remit/a/one.py": "import remit.b.two", "remit/b/two.py": "", "remit/b/__init__.py": "import remit.a.one"}
    assert "remit/a/one.py:1 imports remit.b\n" in wide_cycles(plant(files))[0]


@pytest.mark.parametrize("size", [5, 6])
def test_a_cycle_in_one_folder_may_have_five_files(plant, size):
    source = plant({f"actors/core/m{n}.py": f"from . import m{(n + 1) % size}" for n in range(size)})
    assert len(wide_cycles(source)) == (size > 5)


def test_folders_that_need_each_other_are_found_where_no_files_do(plant):
    files = {"remit/a/top.py": "import remit.b.mid", "remit/b/mid.py": "import remit.a.low", "remit/a/low.py": ""}
    assert not wide_cycles(source := plant(files))
    assert rings_in_the_front_door(source)[0].startswith("a ring of a, b:")


def test_a_stray_file_and_a_namesake_are_found(plant):
    source = plant({"actors/loose.py": "class Twin: ...", "actors/system.py": "def make():\n    class Twin: ..."})
    assert [problem.split()[0] for problem in strays_in_actors(source)] == ["actors/loose.py"]
    assert namesake_classes(source) == ["Twin names the classes at actors/loose.py:1, actors/system.py:2"]


@pytest.mark.parametrize(
    "private",
    [
        "ctx.task.run",
        "self._ctx._log",
        "getattr(ctx, 'task')",
        "def use(context: Context[Shop]): context.task",
        "from remit.actors.core.scope import SCOPE",
        "scope.SCOPE.get()",
    ],
)
def test_a_use_of_the_private_context_is_found(plant, private):
    source = plant({"topologies/nosy.py": f"{private}\nctx.deps, step.task", "actors/core/own.py": private})
    assert [problem.split()[0] for problem in uses_of_the_private_context(source)] == ["topologies/nosy.py:1"]


def names_imported_in(source, layer):
    for file in source.files:
        for node in ast.walk(file.tree) if file.path.parts[0] == layer else ():
            if isinstance(node, ast.ImportFrom):
                yield from ((file.path, node.module or "", alias.name) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((file.path, alias.name, None) for alias in node.names)


def test_the_protocol_does_no_io(source):
    modules = {module for _, module, _ in names_imported_in(source, "protocol")}
    assert not modules & {"asyncio", "os", "socket", "sqlite3", "threading"}


def test_topologies_use_only_public_names(source):
    assert not [
        (path, name)
        for path, module, name in names_imported_in(source, "topologies")
        if module.startswith("remit.actors") and name not in remit.__all__
    ]


def test_every_package_is_shipped():
    shipped = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(path.parent.relative_to(ROOT).parts)
        for layer in LAYERS
        for path in (ROOT / layer).rglob("__init__.py")
    }
    assert {name if name.startswith("remit") else f"remit.{name}" for name in found} <= set(shipped)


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
