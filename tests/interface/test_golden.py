"""Programs rely on each command's exit code and JSON keys. A release may add keys, and never takes one away.

golden/ holds what release 0.2.0 answered, and what was added later. `GOLDEN=NAME` writes what is new to a further file.
An example is named after its command: `gc`, `gc --dry-run`, `status after an edit`.
"""

import functools
import json
import os
import re
import shlex
import signal
from pathlib import Path

import click
import pytest

from buildkit.cli.app import app
from tests.workspace import PROJECTS, ROOT

GOLDEN = Path(__file__).with_name("golden")
NORM = "csrc/cpu/norm.cpp"
SERVE = ROOT / "tests/verify/data/serve.py"
SMALL = [f"--size={name}=128" for name in ("tokens", "hidden", "intermediate", "matrix", "length")]
TYPES = {bool: "boolean", int: "number", float: "number", str: "text", list: "list", dict: "object"}
# Its figure is the largest mark in the library that it loads, so that no run differs from another.
BENCHMARK = r"""
import ctypes, importlib.util, json, re
ctypes.CDLL(path := importlib.util.find_spec("tiny._C").origin)
print(json.dumps({"time_us": max(re.findall(rb"(.)\xa1\xed\x5e", open(path, "rb").read(), re.S))[0]}))
"""
MODEL = """
import torch, tunable._C
torch.ops._C.rms_norm(torch.empty(64, 1024), torch.randn(64, 1024), torch.randn(1024), 1e-5)
torch.ops._C.jitter(torch.empty(100))
"""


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

    def ask(self, name, *arguments, after=()):
        done = self.w.run(*arguments, "--json", *after, code=None)
        report = json.loads(done.stdout)
        self.note(name, done.returncode, report)
        return report

    def note(self, name, code, report):
        self.facts |= {f"{name}: {fact}" for fact in (f"exit {code}", *keys(report)) if fact}
        if "error" in report:
            self.facts.add(f"{name}: error {report['error']['kind']}")

    def check(self, part):
        """Every fact that golden/ has of this part still holds."""
        promised = pinned(part)
        implied = {fact.rpartition(" is ")[0] for fact in self.facts}
        if (release := os.environ.get("GOLDEN")) and (added := sorted(self.facts - promised - implied)):
            with (GOLDEN / f"{part}-{release}.txt").open("x") as file:
                file.write("\n".join(added) + "\n")
        assert pinned(part) and sorted(promised - self.facts) == []


def pinned(part="*"):
    return {fact for file in GOLDEN.glob(f"{part}-*.txt") for fact in file.read_text().splitlines()}


@pytest.fixture
def tour(cpu):
    return Tour(cpu)


def test_first_day(tour):
    w = tour.w
    w.real_processes = True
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
    tour.check("first_day")


def test_edit_loop(tour, alone):
    w = tour.w
    w.real_processes = True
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
    tour.check("edit_loop")


@pytest.mark.slow
def test_kernels_and_handing_on(hip):
    tour, gemm = Tour(hip), "csrc/rocm/gemm.cu"
    hip.make_headers_heavy()
    hip.append(gemm, "__global__ void other_kernel() {}")
    hip.rebuild()
    tour.ask("name", "name", "1", "first")
    hip.edit(gemm, "MARK(1);", "MARK(101);")
    tour.ask("try --kernel", "try", "--kernel=gemm_kernel", "--asm")
    tour.ask("try on a kernel", "try")
    hip.rebuild("-D", "EXTRA=1")
    tour.ask("diff", "diff", "first", "2")
    tour.ask("kernels of a card", "kernels", "--diff=first")
    tour.ask("kernels --asm", "kernels", "--asm", "--diff=first")
    tour.ask("audit --quick", "audit", "--quick")
    exported = tour.ask("export", "export", "first", "-o", hip.root)
    tour.ask("export --wheel", "export", "first", "--wheel", "-o", hip.root)
    tour.ask("use FILE", "use", exported["path"])
    tour.check("handing_on")


def test_any_benchmark(tour):
    w = tour.w
    w.edit(NORM, "MARK(3)", "MARK(SIZE)")
    w.write(NORM, "#define SIZE 90\n" + (w.checkout / NORM).read_text())
    w.rebuild()
    command = ["--runs=2", "--", w.python, "-Pc", BENCHMARK]
    tour.ask("sweep under a command", "sweep", "--set=SIZE=60", "--html", w.root / "page.html", after=command)
    tour.ask("compare with no service", "compare", "1", "2", after=command)
    tour.check("any_benchmark")


@pytest.mark.slow
def test_replays(workspace, shared):
    w = workspace(project=PROJECTS / "tunable", package="tunable")
    w.configure(ops={"_C": ["rms_norm"]})
    with shared("tunable") as cache:
        w.env["CCACHE_DIR"] = str(cache / "ccache")
        w.rebuild("--name=before")
    tour = Tour(w)
    tour.ask("record", "record", "--name=model", after=["--", w.python, "-Pc", MODEL])
    tour.ask("record --list", "record", "--list")
    # With no pass the result is wrong. With fewer it wins, and is built.
    tour.ask("rebuild --against, refused", "rebuild", "--set=PASSES=0", "--against=before")
    tour.ask("sweep", "sweep", "--set=PASSES=1")
    slower = tour.ask("rebuild --against", "rebuild", "--set=PASSES=16", "--against=before")
    tour.ask("compare --calls", "compare", "before", slower["build"], "--calls=model")
    tour.ask("history with replays", "history")
    tour.ask("record --remove", "record", "--remove=model")
    tour.check("replays")


@pytest.mark.slow
def test_benchmark(tour, port, alone):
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
    tour.check("benchmark")


@pytest.mark.slow
def test_operators(tour):
    w = tour.w
    tour.ask("ops compile", "ops", "compile", "_C")
    tour.ask("ops coverage", "ops", "coverage", "aten::mm", *SMALL)
    tour.ask("ops repro", "ops", "repro", "aten::mm", "-o", w.root / "repro", *SMALL)
    tour.ask("ops kv", "ops", "kv", "--context=16", "--size=batch=1", *SMALL)
    tour.ask("ops kv --trace", "ops", "kv", "--trace", ROOT / "tests/ops/data/trace-h200.json")
    w.write("plan.toml", '[devices]\nname = "another card"\ncount = 1')
    tour.ask("ops accept", "ops", "accept", "plan.toml", "--gate=G1")
    tour.check("operators")


def commands(group=app):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield from (
            (f"{name} {inner}" for inner in commands(command)) if isinstance(command, click.Group) else [name]
        )


@functools.cache
def keys_pinned_for(command):
    """The last word of each key in the examples of a command."""
    found = (re.fullmatch(r"(.*?): \S*\.(\w+)\S*(?: is \w+)?", fact) for fact in pinned())
    return {
        match[2] for match in found if match and f"{match[1]} ".startswith((f"{command} ", f"{command},"))
    }


@pytest.mark.parametrize("command", list(commands()))
def test_every_command_has_a_pinned_example(command):
    assert keys_pinned_for(command) - {"ok", "error", "kind", "message", "hint"}


# The commands that each section of docs/json.md is about. The rows of "The others" name their own.
SECTIONS = {
    "rebuild and watch": ["rebuild", "watch"],
    "try": ["try"],
    "Nodes": ["rebuild", "use", "rollback", "restore", "status"],
    "Replays": ["compare --calls", "rebuild --against"],
    "Confirmation": ["status", "show", "audit", "use", "rollback"],
}
# The examples whose names are older than the rule.
OLDER_NAMES = {"rebuild --dry-run": "dry run"}
# What the page has in backticks, and is a value or a command.
NO_KEYS = {"none", "reinstall", "same", "close", "differs", "unproven", "warning", "failed", "ran"}
# Rows of which only the own key counts: it takes a cluster or a card to fill it, or the rest names commands.
OWN_KEY_ONLY = {"`nodes`", "`cluster`", "`calls[].kernels`", "`differing`"}


def documented():
    """Each command of each row of docs/json.md's tables, with the keys that the row names."""
    for section in (ROOT / "docs/json.md").read_text().split("\n## ")[1:]:
        title = section.partition("\n")[0]
        for first, rest in re.findall(r"^\| (`.*?) \| (.*) \|$", section, re.MULTILINE):
            if title == "The others":
                names, text = re.findall(r"`(.*?)`", first), rest
            else:
                names, text = SECTIONS[title], first if first in OWN_KEY_ONLY else first + rest
            names = ["rebuild"] if rest.startswith("of `rebuild`") else names
            words = {word for word in re.findall(r"`(.*?)`", text) if word.isidentifier()}
            yield from ((OLDER_NAMES.get(name, name), words - NO_KEYS) for name in names)


def test_every_documented_key_is_pinned():
    rows = list(documented())
    missing = [(command, key) for command, named in rows for key in named - keys_pinned_for(command)]
    assert len(rows) > 50 and sorted(missing) == []
