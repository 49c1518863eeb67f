"""Reads who imports whom from the source, however the import is written. `test_layout.py` holds the rules."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib.util import resolve_name
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

LAYERS = ["protocol", "actors", "topologies", "remit"]


class File(NamedTuple):
    path: Path
    """Relative to the repository."""
    module: str
    tree: ast.Module

    @property
    def package(self) -> str:
        return self.module if self.path.stem == "__init__" else self.module.rpartition(".")[0]

    @property
    def is_lazy_stub(self) -> bool:
        return self.path.name == "__init__.pyi"


class Import(NamedTuple):
    file: File
    line: int
    module: str

    def __str__(self) -> str:
        return f"{self.file.path}:{self.line} imports {self.module}"


class Source:
    """The four layers under `root`, with every import from one of their modules to another.

    A package with an `__init__.pyi` loads each name on first use. So the stub's imports are counted against whoever
    takes a name from the package: one name leads to its module, and the package as a whole leads to all of them.
    """

    def __init__(self, root: Path) -> None:
        self.files = [_read(root, path) for layer in LAYERS for path in _paths(root / layer)]
        self.paths = {file.module: file.path for file in self.files if file.path.suffix == ".py"}
        self._lazy_names = {file.module: _names_in_stub(file) for file in self.files if file.is_lazy_stub}
        self.imports = [each for file in self.files for each in self._imports_of(file)]

    def names_taken_by(self, file: File) -> Iterator[tuple[int, str, str | None]]:
        """The line, the module and the name of all that it takes from Remit. A whole module has no name."""
        for node in ast.walk(file.tree):
            taken: list[tuple[str, str | None]] = []
            match node:
                case ast.Import():
                    taken = [(alias.name, None) for alias in node.names]
                case ast.ImportFrom():
                    taken = [(_absolute(node, file), alias.name) for alias in node.names]
                case ast.Attribute(ast.Name("remit"), name):
                    taken = [("remit", name)]
                case ast.Call():
                    taken = [(module, None) for module in self._loaded_by(node, file)]
            for module, name in taken:
                if module.partition(".")[0] == "remit":
                    is_module = f"{module}.{name}" in self.paths
                    yield (node.lineno, f"{module}.{name}", None) if is_module else (node.lineno, module, name)

    def _imports_of(self, file: File) -> Iterator[Import]:
        for node in ast.walk(file.tree):
            modules = set()
            for module in self._named_by(node, file):
                # Python also runs each package above the module, except those that the importer is already in.
                modules |= {module} | (set(_packages_above(module)) - {file.package, *_packages_above(file.package)})
            for module in sorted(modules):
                if module in self.paths and module != file.module:
                    yield Import(file, node.lineno, module)

    def _named_by(self, node: ast.AST, file: File) -> Iterator[str]:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from self._whole(alias.name)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield from self._member(_absolute(node, file), alias.name)
        elif isinstance(node, ast.Call):
            for module in self._loaded_by(node, file):
                yield from self._whole(module)

    def _whole(self, module: str) -> Iterator[str]:
        yield module
        yield from self._lazy_names.get(module, {}).values()

    def _member(self, module: str, name: str) -> Iterator[str]:
        if f"{module}.{name}" in self.paths:
            yield from self._whole(f"{module}.{name}")
        elif name in self._lazy_names.get(module, {}):
            yield from (module, self._lazy_names[module][name])
        else:
            yield from self._whole(module)

    def _loaded_by(self, call: ast.Call, file: File) -> Iterator[str]:
        """The module in `import_module(name)`, or in a call that passes both on, as `to_thread` does."""
        parts = [call.func, *call.args, *(keyword.value for keyword in call.keywords)]
        for loader, name in pairwise(parts):
            if last_name(loader) not in ("import_module", "__import__"):
                continue
            if isinstance(name, ast.Constant):
                yield resolve_name(name.value, file.package)
            elif isinstance(name, ast.JoinedStr):
                # A field of an f-string stands for any one part of a module's name.
                written = "".join(part.value if isinstance(part, ast.Constant) else "*" for part in name.values)
                pattern = re.escape(resolve_name(written, file.package)).replace(r"\*", r"\w+")
                yield from (module for module in self.paths if re.fullmatch(pattern, module))

    def cycles(self, unit: Callable[[str], str | None] = lambda module: module) -> dict[frozenset[str], list[Import]]:
        """Each largest group of modules that all reach each other, with the imports between them.

        `unit` can put several modules under one name, such as their folder's, or leave a module out with `None`.
        """
        edges = [
            (start, end, each)
            for each in self.imports
            if not each.file.is_lazy_stub
            and (start := unit(each.file.module))
            and (end := unit(each.module))
            and start != end
        ]
        graph = defaultdict(set)
        for start, end, _ in edges:
            graph[start].add(end)
        reach = {start: _reachable(graph, start) for start in list(graph)}
        found = defaultdict(list)
        for start, end, each in edges:
            if start in reach.get(end, ()):
                found[frozenset(other for other in reach[start] if start in reach.get(other, ()))].append(each)
        return found


def last_name(node: ast.AST) -> str:
    """The `c` of `c` or of `a.b.c`, and empty for any other expression."""
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _paths(folder: Path) -> list[Path]:
    # `remit/` has links to the other three layers, which must not be read twice.
    paths = [path for path in folder.rglob("*.py*") if path.suffix in (".py", ".pyi")]
    return sorted(path for path in paths if not (folder / path.relative_to(folder).parts[0]).is_symlink())


def _read(root: Path, path: Path) -> File:
    parts = path.relative_to(root).with_suffix("").parts
    module = ".".join(parts if parts[0] == "remit" else ("remit", *parts)).removesuffix(".__init__")
    return File(path.relative_to(root), module, ast.parse(path.read_text(encoding="utf-8")))


def _absolute(node: ast.ImportFrom, file: File) -> str:
    return resolve_name("." * node.level + (node.module or ""), file.package)


def _names_in_stub(stub: File) -> dict[str, str]:
    statements = [node for node in stub.tree.body if isinstance(node, ast.ImportFrom)]
    return {alias.asname or alias.name: _absolute(node, stub) for node in statements for alias in node.names}


def _packages_above(module: str) -> Iterator[str]:
    while module := module.rpartition(".")[0]:
        yield module


def _reachable(graph: dict[str, set[str]], start: str) -> set[str]:
    seen, pending = set(), [start]
    while pending:
        new = graph[pending.pop()] - seen
        seen |= new
        pending += new
    return seen
