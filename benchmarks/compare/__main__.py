"""Run Remit and its peers in turn on the same work, and print a Markdown table. Progress goes to standard error."""

import argparse
import sys
import tomllib

from benchmarks.compare.environments import CONTESTANTS, ROOT, Failed, find_python, install, output_of, take_figure
from benchmarks.compare.report import Figures, number, report
from benchmarks.compare.workloads import WORKLOADS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    for short, option, choices in (("-w", "--workloads", list(WORKLOADS)), ("-c", "--contestants", list(CONTESTANTS))):
        parser.add_argument(
            short, option, nargs="+", choices=choices, default=choices, metavar="NAME", help="any of %(choices)s"
        )
    parser.add_argument("-r", "--repeat", type=int, default=3, help="processes for each timing (default: %(default)s)")
    parser.add_argument(
        "--python", default=">=3.12", help="a version or a path (default: %(default)s, which fast-agent needs)"
    )
    options = parser.parse_args()
    if options.repeat < 1:
        parser.error("--repeat must be at least 1")
    return options


def versions(names: list[str]) -> list[str]:
    remit = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    pins = {pin.replace("==", " ") for name in names for pin in CONTESTANTS[name].requirements if "==" in pin}
    return [f"remit {remit}", *sorted(pins)]


def main() -> int:
    options = parse()
    figures: Figures = {
        workload: {name: [] for name in ("remit", *WORKLOADS[workload].peers.split()) if name in options.contestants}
        for workload in options.workloads
    }
    python = find_python(options.python)
    version = output_of(python, "-c", "import platform; print(platform.python_version())")
    sqlite = output_of(python, "-c", "import sqlite3; print(sqlite3.sqlite_version)")
    names = sorted({name for row in figures.values() for name in row})
    print(f"Installing {', '.join(names)} for Python {version}", file=sys.stderr)
    pythons = {name: install(name, python, version) for name in names}

    failed = set()
    for workload, row in figures.items():
        # Contestants take turns within a repeat, so that a busy spell on the machine does not fall on one of them.
        for name in list(row) * (1 if WORKLOADS[workload].steady else options.repeat):
            if (workload, name) in failed:
                continue
            try:
                if workload == "start-up" and not row[name]:
                    take_figure(workload, name, pythons[name])  # Fills the bytecode and file caches.
                row[name].append(take_figure(workload, name, pythons[name]))
                print(f"{workload}, {name}: {number(row[name][-1])}", file=sys.stderr)
            except Failed as error:
                print(f"{workload}, {name} failed:\n{error}", file=sys.stderr)
                failed.add((workload, name))
                row[name].clear()
    print(report(figures, [f"Python {version}", f"SQLite {sqlite}", *versions(names)], options.repeat))
    return 1 if failed else 0


try:
    sys.exit(main())
except Failed as error:
    sys.exit(str(error))
