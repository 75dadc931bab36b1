"""Follows the compiles and links that the project's script runs, by the files that the probe keeps of each."""

import contextlib
import json
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from buildkit.backends.ninja import runner
from buildkit.backends.ninja.origins import Origins
from buildkit.backends.ninja.repeats import ShownErrors
from buildkit.backends.ninja.tree import Tree
from buildkit.backends.wheel.answer import Step
from buildkit.base import files, units
from buildkit.base.errors import Failure
from buildkit.base.events import Activity
from buildkit.compile import receipt
from buildkit.compile.receipt import Receipt

_POLL_S = 0.1


class Ended(NamedTuple):
    step: Step
    is_success: bool
    # Of a compile, as it was at its end.
    receipt: Receipt | None
    messages: list[str]
    time: float


def ended(tree: Tree, number: int) -> Ended | None:
    kept = tree.project.work.script / "steps" / str(number)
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
    is_over, said = threading.Event(), set[int]()

    def look() -> None:
        running = []
        numbers = {int(path.stem) for path in (tree.project.work.script / "steps").glob("*.log")}
        for number in sorted(numbers - said):
            if each := ended(tree, number):
                said.add(number)
                _say(tree, each)
            else:
                running = receipt.running(tree.project.work.tools)
        if running:
            tree.events.progress([Activity(Path(path).name, start) for path, start in running])

    def keep_looking() -> None:
        while not is_over.wait(_POLL_S):
            look()

    files.remove_tree(tree.project.work.script / "steps")
    thread = threading.Thread(target=keep_looking, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
    look()


def _say(tree: Tree, each: Ended) -> None:
    name, seconds = os.path.basename(each.step.source or each.step.output), each.time - each.step.began
    tree.timeline.add("compile" if each.step.source else "link", name, each.step.began, seconds)
    if found := each.receipt:
        is_cached = found.outcome == "cached"
        text = f"{name}  {'from the cache' if is_cached else units.duration(found.seconds)}"
        source = Origins(tree).name(each.step.source)
        tree.events.say("cached" if is_cached else "compile", text, source=source, method=found.method)
        for note in found.notes:
            tree.events.once("note", note)


def show_messages(tree: Tree, steps: Sequence[Ended]) -> None:
    """In terms of the user's files. A script's trial of a flag is no concern of theirs."""
    origins, errors = Origins(tree), ShownErrors()
    for each in steps:
        if not _is_trial(tree, each):
            for line in filter(errors.is_new, map(origins.rewrite, each.messages)):
                tree.events.say("", line)


def failure(tree: Tree, steps: Sequence[Ended]) -> Failure | None:
    """For a script that has failed, if a step may be the cause."""
    origins = Origins(tree)
    failed = [
        runner.FailedCommand(each.step.output, "", list(map(origins.rewrite, each.messages)))
        for each in steps
        if not (each.is_success or _is_trial(tree, each))
    ]
    output = "\n".join(line for each in failed for line in each.lines)
    return runner.failure(runner.NinjaRun(0, {}, failed, output), "compile", shown=True) if failed else None


def _is_trial(tree: Tree, each: Ended) -> bool:
    temporary = f"{tree.project.work.script}/"
    return each.step.output.startswith(temporary) or each.step.source.startswith(temporary)
