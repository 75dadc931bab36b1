"""Programs rely on each command's exit code and JSON keys. A release may add keys, and never takes one away.

golden/ holds what release 0.2.0 answered, and what was added later. `GOLDEN=NAME` writes what is new to a further file.
"""

import json
import os
import shlex
import signal
from pathlib import Path

import pytest

from tests.workspace import ROOT

GOLDEN = Path(__file__).with_name("golden")
NORM = "csrc/cpu/norm.cpp"
SERVE = ROOT / "tests/verify/data/serve.py"
SMALL = [f"--size={name}=128" for name in ("tokens", "hidden", "intermediate", "matrix", "length")]
TYPES = {bool: "boolean", int: "number", float: "number", str: "text", list: "list", dict: "object"}


def keys(value, path=""):
    """Each key, and its type unless it is null."""
    yield path
    if value is not None:
        yield f"{path} is {TYPES[type(value)]}"
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from keys(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from keys(inner, f"{path}[]")


class Tour:
    def __init__(self, workspace):
        self.w, self.facts = workspace, set()
        workspace.real_processes = True

    def ask(self, name, *arguments, after=()):
        done = self.w.run(*arguments, "--json", *after, code=None)
        self.note(name, done.returncode, json.loads(done.stdout))

    def note(self, name, code, report):
        self.facts |= {f"{name}: {fact}" for fact in (f"exit {code}", *keys(report)) if fact}
        if "error" in report:
            self.facts.add(f"{name}: error {report['error']['kind']}")


def first_day(tour, port):
    w = tour.w
    tour.ask("init over a config", "init")
    tour.ask("init", "--config", w.root / "new.toml", "init", "--preset=cpu", f"--python={w.python}")
    tour.ask("doctor", "doctor")
    w.write("service.log", "ImportError: undefined symbol: _ZN2at4sumE")
    tour.ask("doctor --explain", "doctor", "--explain", "service.log")
    tour.ask("an unknown option", "rebuild", "--no-such-option")
    tour.ask("status before a build", "status")
    tour.ask("verify before a build", "verify")
    tour.ask("rollback before a build", "rollback")
    tour.ask("dry run before a build", "rebuild", "--dry-run")
    tour.ask("an unknown target", "rebuild", "_nothing")
    tour.ask("bench configure", "bench", "configure", "--runs=1")


def edit_loop(tour, port):
    w = tour.w
    tour.ask("rebuild", "rebuild", "--name=first")
    w.edit(NORM, "MARK(3)", "MARK(30)")
    w.append("tiny/ops.py", "EDITED = 1")
    tour.ask("status after an edit", "status")
    tour.ask("audit after an edit", "audit")
    tour.ask("dry run", "rebuild", "--dry-run")
    tour.ask("rebuild --no-install", "rebuild", "--no-install")
    for name in ("rebuild from the store", "idle rebuild", "second idle rebuild"):
        tour.ask(name, "rebuild")
    tour.ask("idle try", "try")
    for command in ("status", "history", "audit", "kernels", "verify"):
        tour.ask(command, command)
    tour.ask("kernels --diff", "kernels", "--diff=first")
    tour.ask("show", "show", "2")
    tour.ask("show --html", "show", "2", "--html", w.root / "page.html")
    tour.ask("an unknown build", "show", "9")
    watch = w.start("watch", "--json")
    line = watch.stdout.readline()
    watch.send_signal(signal.SIGINT)
    tour.note("watch", 0, json.loads(line))
    last = watch.communicate()[0]
    tour.note("watch after Ctrl-C", watch.returncode, json.loads(last))
    tour.ask("use", "use", "first")
    tour.ask("rollback", "rollback")
    w.append(NORM, "int more;")
    tour.ask("try", "try")
    tour.ask("try with a command", "try", after=["--", w.python, "-c", "import tiny; exit(3)"])
    w.append(NORM, "mistake")
    tour.ask("a compile error", "rebuild")
    tour.ask("ops compile with an error", "ops", "compile")
    tour.ask("ops repro of a compile", "ops", "repro", NORM, "-o", w.root / "repro")
    tour.ask("gc --dry-run", "gc", "--dry-run")
    tour.ask("gc", "gc", "--keep=0")
    tour.ask("restore", "restore")


def benchmark(tour, port):
    w = tour.w
    w.configure(service={"command": shlex.join(map(str, [w.python, SERVE, "serve", port])), "port": port})
    w.rebuild()
    w.edit(NORM, "MARK(3)", "MARK(30)")
    w.rebuild()
    results = w.root / "results.json"
    workload = ["--results", results, "--", w.python, SERVE, "ask", port, results]
    tour.ask("run", "run", after=workload)
    tour.ask("a failed run", "run", after=["--", "false"])
    tour.ask("compare", "compare", "1", "2", "--runs=2", after=workload)
    tour.ask("a failed compare", "compare", "1", "2", after=["--", "false"])
    tour.ask("show with runs", "show", "2")


def operators(tour, port):
    w = tour.w
    tour.ask("ops compile", "ops", "compile", "_C")
    tour.ask("ops coverage", "ops", "coverage", "aten::mm", *SMALL)
    tour.ask("ops repro", "ops", "repro", "aten::mm", "-o", w.root / "repro", *SMALL)
    tour.ask("ops kv", "ops", "kv", "--context=16", "--size=batch=1", *SMALL)
    tour.ask("ops kv --trace", "ops", "kv", "--trace", ROOT / "tests/ops/data/trace-h200.json")
    w.write("plan.toml", '[devices]\nname = "another card"\ncount = 1')
    tour.ask("ops accept", "ops", "accept", "plan.toml", "--gate=G1")


@pytest.mark.parametrize("part", [first_day, edit_loop, benchmark, operators])
def test_exit_codes_and_json_keys_stay(cpu, port, request, part):
    if part in (edit_loop, benchmark):
        request.getfixturevalue("alone")
    part(tour := Tour(cpu), port)
    files = list(GOLDEN.glob(f"{part.__name__}-*.txt"))
    promised = {fact for file in files for fact in file.read_text().splitlines()}
    implied = {fact.rpartition(" is ")[0] for fact in tour.facts}
    if (release := os.environ.get("GOLDEN")) and (added := sorted(tour.facts - promised - implied)):
        (GOLDEN / f"{part.__name__}-{release}.txt").write_text("\n".join(added) + "\n")
    assert files and sorted(promised - tour.facts) == []
