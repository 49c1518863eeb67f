"""Imports the code that a command line or a card names."""

import importlib.util
import sys
import traceback
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from remit.protocol.errors import DefinitionError, RemitError, suggest


def import_source(source: str, target: str, folder: Path = Path()) -> ModuleType:
    """`source` is a file or a module, looked for from `folder`. `target` is what the user wrote, for errors."""
    path = folder / source
    is_file = source.endswith(".py")
    if not (path.is_file() if is_file else all(part.isidentifier() for part in source.split("."))):
        raise _missing(path)
    # As with `python file.py` and `python -m module`, the code can import its neighbours.
    # An installed module has none here, and a stray `yaml.py` in the folder must not then be run in a library's place.
    if is_file or PathFinder.find_spec(source.partition(".")[0], [str(folder.resolve())]):
        sys.path.insert(0, str(path.resolve().parent if is_file else folder.resolve()))
    try:
        return _import_file(path) if is_file else importlib.import_module(source)
    except Exception as error:
        if not is_file and isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise _missing(path, "module, file or folder") from None
        cause = str(error) if isinstance(error, RemitError) else f"{type(error).__name__}: {error}"
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
        raise DefinitionError(f"cannot load {target}: {place}{cause}") from error


def imported(source: str) -> ModuleType | None:
    """The module that was last made from this file, if any."""
    path = Path(source).resolve()
    for name in (f"remit_target_{path.stem}", *reversed(list(sys.modules))) if source.endswith(".py") else ():
        file = name.endswith(path.stem) and getattr(sys.modules.get(name), "__file__", None)
        if file and Path(file).resolve() == path:
            return sys.modules[name]
    return None


def _import_file(path: Path) -> ModuleType:
    # The journal stores outputs by their class's module, so the file gets the name that importing it would give.
    name = path.stem
    if name in sys.modules or name in sys.stdlib_module_names:
        name = f"remit_target_{name}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _missing(path: Path, what: str = "file or folder") -> DefinitionError:
    beside = sorted(str(each) for each in path.parent.glob("[!.]*")) if path.parent.is_dir() else []
    return DefinitionError(f"there is no {what} {str(path)!r}. {suggest(str(path), beside) if beside else ''}".strip())
