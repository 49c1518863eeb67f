"""Lists and searches files.

This runs as a child process, which can be killed: a model's pattern can keep `re` busy for ever while it holds the GIL.
The request is JSON on stdin; the answer is a JSON list on stdout, or a message on stderr and a failing status.
"""

import json
import os
import re
import signal
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

SHOWN_CHARACTERS = 300
Rules = list[tuple[str, GitIgnoreSpec]]  # Each .gitignore above a file, with its folder, outermost first.


def scan(root: Path, start: Path, glob: str | None, pattern: str | None, max_bytes: int) -> Iterator[str]:
    start.stat()
    if pattern is None and glob is None and start.is_dir():
        for entry in _entries(start):
            yield os.path.relpath(entry, root) + ("/" if entry.is_dir(follow_symlinks=False) else "")
        return
    expression = None if pattern is None else re.compile(pattern)
    wanted = GitIgnoreSpec.from_lines(_alternatives(glob.removeprefix("./"))) if glob else None
    above = [rule for folder in reversed(start.parents) if folder.is_relative_to(root) for rule in _rules_in(folder)]
    for file in _walk(start, above) if start.is_dir() else [start]:
        name = str(file.relative_to(root))
        if wanted and not (wanted.match_file(name) or wanted.match_file(file.relative_to(start))):
            continue
        if expression is None:
            yield name
        else:
            yield from _matches(file, name, expression, max_bytes)


def _alternatives(glob: str) -> list[str]:
    """`*.{ts,tsx}` as two globs."""
    if not (group := re.search(r"\{([^{}]*,[^{}]*)\}", glob)):
        return [glob]
    before, after = glob[: group.start()], glob[group.end() :]
    return list(islice((each for part in group[1].split(",") for each in _alternatives(before + part + after)), 64))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted(entries, key=lambda entry: entry.name)


def _walk(folder: Path, rules: Rules) -> Iterator[Path]:
    """Regular files that git would not ignore. Links are not followed, so the walk cannot leave the root."""
    rules = rules + _rules_in(folder)
    for entry in _entries(folder) if os.access(folder, os.R_OK | os.X_OK) else ():
        is_folder = entry.is_dir(follow_symlinks=False)
        if entry.name == ".git" or _ignored(entry.path + ("/" if is_folder else ""), rules):
            continue
        if is_folder:
            yield from _walk(Path(entry), rules)
        elif entry.is_file(follow_symlinks=False):
            yield Path(entry)


def _rules_in(folder: Path) -> Rules:
    file = folder / ".gitignore"
    if not os.path.isfile(file) or file.is_symlink() or not os.access(file, os.R_OK):
        return []
    patterns: list[Any] = []
    for line in file.read_text("utf-8-sig", "replace").splitlines():
        try:
            patterns += GitIgnoreSpec.from_lines([line]).patterns
        except ValueError:
            continue  # As in git, a malformed line matches nothing.
    return [(os.path.join(folder, ""), GitIgnoreSpec(patterns))]


def _ignored(path: str, rules: Rules) -> bool:
    for folder, spec in reversed(rules):
        if (verdict := spec.check_file(path.removeprefix(folder)).include) is not None:
            return verdict
    return False


def _matches(file: Path, name: str, expression: re.Pattern[str], max_bytes: int) -> Iterator[str]:
    if not file.is_file() or not os.access(file, os.R_OK):
        return
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        if "\0" in stream.read(8192):
            return
        if file.stat().st_size > max_bytes:
            yield f"{name}: not searched, since it is over {max_bytes:,} bytes"
            return
        stream.seek(0)
        for number, line in enumerate(stream, 1):
            if found := expression.search(line := line.removesuffix("\n")):
                if len(line) > SHOWN_CHARACTERS:
                    line = f"…{line[max(0, found.start() - SHOWN_CHARACTERS // 3) :][:SHOWN_CHARACTERS]}…"
                yield f"{name}:{number}:{line}"


if __name__ == "__main__":
    root, start, glob, pattern, max_bytes, limit, seconds = json.load(sys.stdin)
    signal.setitimer(signal.ITIMER_REAL, seconds)  # SIGALRM has no handler, so it ends even a busy process.
    try:
        lines = islice(scan(Path(root), Path(start), glob, pattern, max_bytes), limit)
        json.dump([line.encode(errors="replace").decode() for line in lines], sys.stdout)
    except (re.error, OverflowError) as error:
        sys.exit(f"The pattern is not a valid regular expression: {error}.")
    except (OSError, ValueError, RecursionError) as error:
        sys.exit(str(error))
