"""Learns from setup.py which commands make which files of the wheel."""

import glob
import json
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from buildkit.backends.ninja import configuring
from buildkit.backends.ninja.tree import Tree
from buildkit.backends.script import run as script
from buildkit.backends.script.answer import Hipify, Step
from buildkit.backends.setuptools import hipify, ninja_file, own_compiles
from buildkit.base import digests, elf, files
from buildkit.base.errors import BuildkitError, UsageError, some
from buildkit.model import inputs
from buildkit.model.inputs import FileContent, Input, Search, Variable
from buildkit.probes.commands import PLACEHOLDER
from buildkit.project import build_system

_FILE = "learned.json"
_OWN_WAY = "builds a library in a way of its own"


class Learned(Struct):
    # Per target, its files as the wheel names them, each with the file that it is a copy of.
    targets: dict[str, dict[str, str]]
    hipify: Hipify
    warning: str
    # Why not all that the script's compiles read is known, if so. It then runs in every rebuild.
    incomplete: str


def load(tree: Tree) -> Learned:
    return msgspec.convert(json.loads((tree.folder / _FILE).read_bytes()), Learned)


def run(tree: Tree, jobs: int) -> set[Input]:
    """Returns what the script looked at."""
    ran, why_slow = _ask(tree), ""
    answer = ran.answer
    if answer.stopped:
        why_slow = answer.stopped[1]
    elif answer.failed and answer.steps:
        why_slow = "fails unless its compiles really run"
    elif not answer.failed and any(map(elf.is_library, _made_by_the_script(tree))):
        why_slow = _OWN_WAY
    if why_slow:
        ran = _ask(tree, really=jobs)
        answer = ran.answer
    if answer.failed:
        # So that `watch` knows what to wait for, and a file that was left out is noticed.
        tree.fingerprints.take(ran.read)
        raise script.failure(tree.project, ran.output)

    targets, name = _targets(tree, answer.steps), script.name(tree.project)
    if not targets:
        tree.fingerprints.take(ran.read)
        raise _nothing_to_build(tree, ran)
    own = own_compiles.find(tree)
    incomplete = f"{name} {_OWN_WAY}" if why_slow == _OWN_WAY else ""
    if own.unseen:
        incomplete = f"{name} has {some(own.unseen, 2)} compiled where buildkit cannot see the headers"
    warning = why_slow and f"{name} {why_slow}, so it runs again for each edit"
    warning = f"{incomplete}, so it runs in every rebuild" if incomplete else warning
    calls, read = hipify.note(tree, answer.hipify, ran.read | set(map(inputs.at, answer.files)))
    learned = Learned(targets, calls, warning, incomplete)
    files.write(tree.folder / _FILE, json.dumps(msgspec.to_builtins(learned)))
    ninja_file.write(tree, answer.steps)
    return (ran.read - _copies_in_the_sources(tree)) | read | own.read


def _ask(tree: Tree, really: int = 0) -> script.Ran:
    configuring.start_clean(tree)
    tree.state.translations.clear()
    ran = script.run(tree, really=really)
    if ran.answer.stopped and ran.answer.stopped[0] == "download":
        tree.fingerprints.take(ran.read)
        names = (each.name for each in ran.read if isinstance(each, Variable))
        switches = sorted(name for name in names if "FORCE_BUILD" in name or "PRECOMPILED" in name)
        raise UsageError(
            "prebuilt",
            f"{script.name(tree.project)} takes a ready-made wheel instead of compiling: {ran.answer.stopped[1]}",
            f"Set or unset the variable that decides that{f': {some(switches)}' if switches else ''}.",
        )
    return ran


def _made_by_the_script(tree: Tree) -> list[Path]:
    """The wheel's files that are no plain copy of one in the checkout."""
    copied = {entry.digest for entry in tree.fingerprints.snapshot.files.values()}
    found = (path for path in sorted(tree.project.work.wheel.rglob("*")) if path.is_file())
    return [path for path in found if digests.of_file(path) not in copied and path.suffix != ".pyc"]


def _targets(tree: Tree, steps: list[Step]) -> dict[str, dict[str, str]]:
    """Also clears the wheel's folder of placeholders and copies."""
    project, wheel = tree.project, tree.project.work.wheel
    libraries, generated = {}, {}
    for path in _made_by_the_script(tree):
        number, name = _step_behind(path), str(path.relative_to(wheel))
        if number or elf.is_library(path):
            libraries[name] = steps[int(number)].output if number else str(path)
        elif not project.editable:
            generated[name] = str(path)
    kept = {*libraries.values(), *generated.values()} - {step.output for step in steps}
    for file in [*(step.output for step in steps), *files.below(wheel)]:
        if file not in kept and os.path.isfile(file):
            os.unlink(file)
    stems = [os.path.basename(name).partition(".")[0] for name in libraries]
    targets: dict[str, dict[str, str]] = {}
    for stem, (name, source) in zip(stems, libraries.items(), strict=True):
        target = stem if stems.count(stem) == 1 else project.module_at(project.path_from_wheel(name))
        # What the script generated, such as a version file, comes with the first.
        targets.setdefault(target, {} if targets else generated)[name] = source
    return targets


def _step_behind(path: Path) -> bytes:
    """Its number, if the file is a placeholder."""
    with path.open("rb") as stream:
        return stream.read(100).partition(PLACEHOLDER.encode())[2]


def _copies_in_the_sources(tree: Tree) -> set[Input]:
    """A script that copies its library into the package looks for an old one first, which is no input."""
    added = map(Path, tree.overlay.additions(tree.fingerprints.snapshot))
    copies = tree.fingerprints.inputs_at(str(path) for path in added if path.is_file() and _step_behind(path))
    places = (os.path.split(each.path) for each in copies if isinstance(each, FileContent))
    return copies | {Search(os.path.join(folder, ""), glob.escape(name)) for folder, name in places}


def _nothing_to_build(tree: Tree, ran: script.Ran) -> BuildkitError:
    project = tree.project
    last = "\n".join(
        line for line in ran.output if not line.startswith(("copying ", "creating ", "running "))
    )
    reason = f"{script.name(project)} compiles nothing"
    return script.lacking(project, f"{reason}:\n{last[-1000:]}") or build_system.no_extension(
        project.checkout / project.subfolder, reason
    )
