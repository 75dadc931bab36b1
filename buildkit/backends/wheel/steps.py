"""Follows the compiles and links that the project's script runs, and writes them down as a Ninja file."""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from buildkit.backends.ninja import compiles, graph, runner, scheduler
from buildkit.backends.ninja.tree import Tree
from buildkit.backends.wheel.run import Step
from buildkit.base import files
from buildkit.base.errors import Failure
from buildkit.base.events import Activity
from buildkit.shim import receipt
from buildkit.shim.receipt import Receipt

_POLL_S = 0.1
# With `generator`, Ninja does not run a command again only because someone else ran it.
_RULES = "".join(
    f"rule {rule}__script\n  command = {command}\n  description = {description} $OUTPUT\n  generator = 1\n"
    for rule, command, description in (
        ("CXX_COMPILER", "$LAUNCHER $FLAGS", "Building CXX object"),
        ("HIP_COMPILER", "$LAUNCHER $FLAGS", "Building HIP object"),
        ("CXX_LINKER", "$COMMAND", "Linking"),
    )
)


class Ended(NamedTuple):
    """A command of the script's that has ended, as read from the files that the probe keeps of it."""

    step: Step
    is_success: bool
    # Of a compile, as it was at its end.
    receipt: Receipt | None
    messages: list[str]
    time: float


def ended(tree: Tree, number: int) -> Ended | None:
    kept = tree.work.script / "steps" / str(number)
    code = kept.with_suffix(".code")
    if not (code.exists() and (text := files.read_text(code))):
        return None
    step = msgspec.convert(json.loads(files.read(f"{kept}.json")), Step)
    messages = files.read_text(f"{kept}.log").splitlines()
    found = receipt.load(kept) if step.source else None
    return Ended(step, not int(text), found, messages, code.stat().st_mtime)


@contextlib.contextmanager
def announced(tree: Tree) -> Iterator[None]:
    """In this block, each compile is shown while it runs and when it ends."""
    said: set[int] = set()

    def look() -> None:
        running = []
        numbers = {int(path.stem) for path in (tree.work.script / "steps").glob("*.log")}
        for number in sorted(numbers - said):
            if each := ended(tree, number):
                said.add(number)
                _say(tree, each)
            else:
                running = receipt.running(tree.work.tools)
        if running:
            tree.events.progress([Activity(Path(path).name, start) for path, start in running])

    files.remove_tree(tree.work.script / "steps")
    with scheduler.polling(look, _POLL_S):
        yield
    look()


def _say(tree: Tree, each: Ended) -> None:
    name, seconds = os.path.basename(each.step.source or each.step.output), each.time - each.step.began
    tree.timeline.add("compile" if each.step.source else "link", name, each.step.began, seconds)
    if each.receipt:
        scheduler.say_compiled(tree, each.receipt, tree.name(each.step.source), name)


def show_messages(tree: Tree, steps: Sequence[Ended]) -> None:
    """Shows what the steps printed, in terms of the user's files. A script's trial of a flag is left out."""
    locations, errors = runner.Locations(tree), runner.ShownErrors()
    for each in steps:
        if not _is_trial(tree, each):
            for line in filter(errors.is_new, map(locations.rewrite, each.messages)):
                tree.events.say("", line)


def failure(tree: Tree, steps: Sequence[Ended]) -> Failure | None:
    """The error for a script that has failed, if a step may be the cause."""
    rewrite = runner.Locations(tree).rewrite
    real = [each for each in steps if not (each.is_success or _is_trial(tree, each))]
    failed = [runner.FailedCommand(each.step.output, "", [*map(rewrite, each.messages)]) for each in real]
    output = "\n".join(line for each in failed for line in each.lines)
    return runner.failure(runner.NinjaRun(0, {}, failed, output), "compile", shown=True) if failed else None


def _is_trial(tree: Tree, each: Ended) -> bool:
    temporary = f"{tree.work.script}/"
    return each.step.output.startswith(temporary) or each.step.source.startswith(temporary)


def ninja_text(tree: Tree, steps: Sequence[Step]) -> str:
    """The steps as a Ninja file, in CMake's names. Those with one output are one command: a link, then `strip`."""
    by_output: dict[str, list[Step]] = {}
    statements = {}
    for step in steps:
        by_output.setdefault(step.output, []).append(step)
        same = by_output[step.output]
        if step.source:
            statements[step.output] = _statement(tree, step.output, [step.source], *_compile(step))
        else:
            needed = [path for path in by_output if path != step.output and _uses(same[0], path)]
            statements[step.output] = _statement(tree, step.output, needed, "CXX_LINKER__script", _link(same))
    return _RULES + "".join(statements.values())


def write_for_editors(tree: Tree, steps: Sequence[Step]) -> None:
    own = (step for step in steps if step.source.startswith(f"{tree.work.overlay}/"))
    entries = [{"directory": s.folder, "file": s.source, "command": shlex.join(s.words)} for s in own]
    files.write(tree.folder / compiles.COMPILE_COMMANDS, json.dumps(entries))


def log_entries(tree: Tree, steps: Sequence[Ended], start: float) -> dict[str, graph.LogEntry]:
    """What Ninja would have logged of these steps, had it run them."""

    def entry(each: Ended) -> graph.LogEntry:
        began, end = int((each.step.began - start) * 1000), max(int((each.time - start) * 1000), 0)
        return graph.LogEntry(began, end, os.stat(each.step.output).st_mtime_ns, "0")

    return {name_of(tree, each.step.output): entry(each) for each in steps}


def name_of(tree: Tree, path: str) -> str:
    return files.relative_to(path, tree.folder) or path


def _compile(step: Step) -> tuple[str, dict[str, str]]:
    shim, *via = step.launcher
    variables = (f"--env={name}" + ("" if value is None else f"={value}") for name, value in step.env.items())
    language = "HIP" if any(word.startswith("--offload-arch") for word in step.words) else "CXX"
    launcher = shlex.join([shim, f"--in={step.folder}", *variables, *via])
    return f"{language}_COMPILER__script", {"LAUNCHER": launcher, "FLAGS": shlex.join(step.words)}


def _link(steps: Sequence[Step]) -> dict[str, str]:
    commands = [["rm", "-f", steps[0].output]]  # An archive would keep its old members.
    for step in steps:
        removed = (f"--unset={name}" for name, value in step.env.items() if value is None)
        given = (f"{name}={value}" for name, value in step.env.items() if value is not None)
        commands += [["cd", step.folder], ["env", *removed, *given, *step.words]]
    return {"COMMAND": " && ".join(map(shlex.join, commands)), "FOLDER": steps[0].folder}


def _uses(step: Step, output: str) -> bool:
    name = os.path.basename(output)
    flags = (f"-l{name.removeprefix('lib').rpartition('.')[0]}", f"-l:{name}")
    if not name.endswith(".o") and any(word in flags for word in step.words):
        return True
    paths = (os.path.join(step.folder, word) for word in step.words if word.endswith(name))
    return output in map(os.path.normpath, paths)


def _statement(tree: Tree, output: str, needed: list[str], rule: str, variables: dict[str, str]) -> str:
    first, *others = (re.sub(r"[$ :]", r"$\g<0>", name_of(tree, path)) for path in (output, *needed))
    lines = [f"build {first}: {rule} {' '.join(others)}"]
    for name, value in (variables | {"OUTPUT": name_of(tree, output)}).items():
        lines.append(f"  {name} = {value.replace('$', '$$')}".replace("\n", " "))
    return "\n".join(lines) + "\n"
