"""The import rule, and what else keeps the layers apart. Each rule is also tried on a planted fault."""

import ast
import re
import runpy
import subprocess
import sys
import tomllib
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import pytest

import remit
from tests.imports import LAYERS, Source, last_name

ROOT = Path(__file__).parent.parent
# Each of these imports only those before it. `system` is the file actors/system.py.
ACTORS = ["journal", "models", "core", "tools", "mcp", "agent", "runs", "cluster", "system"]
MAX_FILES_IN_A_CYCLE = 5
ON_PUBLIC_CONTEXT = ["topologies", "actors/tools", "actors/mcp", "actors/agent/agent_tools.py", "remit/smart"]
# A user could have written these, and so also whatever else of remit/ they import.
ON_PUBLIC_NAMES = [
    "remit/a2a",
    "remit/inspector",
    "remit/report",
    "remit/serving/listening.py",
    "remit/serving/web",
    "remit/testing/evals.py",
    "remit/testing/reruns",
]
MIGRATION = "remit.actors.journal.format_1"
# Each file of the migration, and the modules of actors/journal/ that may import it.
CALLERS_OF_THE_MIGRATION = {
    "records": ["encoding"],
    "origins": ["origins"],
    "turns": ["turns", "journal", "pruning"],
    "sqlite_file": ["sqlite.database"],
    "sqlite_rows": ["sqlite.store", "sqlite.due_rows"],
    "nats_heads": ["nats.subject"],
    "nats_index": ["nats.listing"],
    "nats_tickets": ["nats.due"],
}
PUBLIC_MODULES = runpy.run_path(str(ROOT / "docs/build_reference.py"))["MODULES"]
OF_NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}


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


def calls_of_the_migration(source):
    """Each import of one of its files from outside it: that file, the importer, and the import."""
    return [
        (part, each.file.module.removeprefix("remit.actors.journal."), each)
        for each in source.imports
        if (part := part_of(each.module, MIGRATION)) and each.file.package != MIGRATION
    ]


def unlisted_calls_of_the_migration(source):
    calls = calls_of_the_migration(source)
    return [str(each) for part, caller, each in calls if caller not in CALLERS_OF_THE_MIGRATION.get(part, ())]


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


def reaches_past_the_public_names(source):
    pending = [file for file in source.files if any(map(file.path.is_relative_to, ON_PUBLIC_NAMES))]
    by_module = {file.module: file for file in source.files if file.path.suffix == ".py"}
    problems, seen = [], set()
    while pending:
        if (file := pending.pop()).path in seen:
            continue
        seen.add(file.path)
        for line, module, name in source.names_taken_by(file):
            if module in PUBLIC_MODULES and (name is None or name in import_module(module).__all__):
                continue
            if module in PUBLIC_MODULES or layer_of(module) != "remit" or module not in by_module:
                problems.append(f"{file.path}:{line} imports {module}" + (f".{name}" if name else ""))
            else:
                pending.append(by_module[module])
        for node in {*private_uses(file.tree), *private_attributes(file.tree), *private_overrides(file.tree)}:
            problems.append(f"{file.path}:{node.lineno} uses {ast.unparse(node).splitlines()[0]}")
    return sorted(problems)


def is_private_name(name):
    return name.startswith("_") and not name.endswith("__") and name not in OF_NAMED_TUPLES


def private_attributes(tree):
    """A file may use a private name only if it defines that name: as a method, in a class's body or on `self`."""
    own = set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.Name(name, ast.Store()):
                own.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                own.add(name)
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) | ast.Call(ast.Name("getattr" | "setattr"), [_, ast.Constant(name), *_]):
                if is_private_name(name) and name not in own:
                    yield node


def private_overrides(tree):
    """The methods that take the place of a private one of a public class."""
    modules = list(map(import_module, PUBLIC_MODULES))
    for cls in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        names = [last_name(base.value if isinstance(base, ast.Subscript) else base) for base in cls.bases]
        bases = [getattr(module, name) for module in modules for name in names if name in module.__all__]
        for method in (node for node in cls.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)):
            if is_private_name(method.name) and any(hasattr(base, method.name) for base in bases):
                yield method


def listed(title, imports):
    return "\n    ".join([f"{title}:", *map(str, imports)])


RULES = [
    imports_against_the_layers,
    imports_against_the_order_in_actors,
    strays_in_actors,
    wide_cycles,
    rings_in_the_front_door,
    unlisted_calls_of_the_migration,
    namesake_classes,
    uses_of_the_private_context,
    reaches_past_the_public_names,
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


def test_an_unlisted_call_of_the_migration_is_found(plant):
    call = "def load(): from remit.actors.journal.format_1 import records"
    callers = ["actors/journal/encoding.py", "actors/journal/format_1/turns.py", "actors/journal/turns.py"]
    source = plant({"actors/journal/format_1/records.py": ""} | dict.fromkeys(callers, call))
    assert unlisted_calls_of_the_migration(source) == [f"actors/journal/turns.py:1 imports {MIGRATION}.records"]


def test_each_listed_caller_of_the_migration_calls_it(source):
    expected = {(part, caller) for part, callers in CALLERS_OF_THE_MIGRATION.items() for caller in callers}
    assert expected <= {(part, caller) for part, caller, _ in calls_of_the_migration(source)}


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


ALLOWED = """
import remit
from remit import RunLog, System, records
from remit.records import Record
from remit.report import other

class Own(System):
    def _help(self, other):
        self._kept = other._kept, remit.Agent, records.Asked, self._help, entry._replace(), type(self).__name__
"""


@pytest.mark.parametrize(
    "fault",
    [
        "from remit.actors.system import System",
        "from ..protocol.messages import Outcome",
        "from remit.protocol import messages",
        "from remit import actors",
        "from remit.records import KINDS",
        "def load(): import remit.actors.system",
        "import_module('remit.actors.system')",
        "remit.actors.system",
        "ctx.task.run",
        "ctx._on_loop(print)",
        "system._open().services",
        "journal._store = None",
        "getattr(journal, '_store')",
        "class Nosy(System[int]):\n def _to_run(self, definition): ...",
    ],
)
@pytest.mark.parametrize("place", ["remit/report/page.py", "remit/shared/helper.py"])
def test_an_extra_that_reaches_inside_is_found_also_through_a_helper(plant, fault, place):
    files = dict.fromkeys(["actors/system.py", "protocol/messages.py", "remit/records.py", "remit/report/other.py"], "")
    files |= {
        "remit/report/page.py": ALLOWED + "from remit.shared.helper import aid\n",
        "remit/shared/helper.py": ALLOWED,
    }
    files["remit/cli/free.py"] = fault
    assert reaches_past_the_public_names(plant(files)) == []
    files[place] += fault
    assert {problem.partition(":")[0] for problem in reaches_past_the_public_names(plant(files))} == {place}


def test_what_is_held_to_public_names_exists():
    assert [path for path in ON_PUBLIC_NAMES if not (ROOT / path).exists()] == []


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
    assert f"{MIGRATION}.records" not in loaded
