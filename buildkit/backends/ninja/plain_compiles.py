"""Compiles a build tree's sources once more, plainly and past every cache, into a folder of their own."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple

from buildkit.backends.api import NO_CACHES, PlainObject
from buildkit.backends.ninja import objects, runner
from buildkit.backends.ninja.graph import Edge, Graph
from buildkit.backends.ninja.origins import Origins
from buildkit.backends.ninja.tree import Tree
from buildkit.base import files, process
from buildkit.base.errors import Failure
from buildkit.base.events import Activity
from buildkit.model.record import Compile
from buildkit.shim import receipt, settings
from buildkit.shim.receipt import Receipt

_POLL_S = 0.02


class Held(NamedTuple):
    """An accelerated object that is in the build tree, with all that it was compiled from."""

    unit: Compile
    edge: Edge
    receipt: Receipt


def held(tree: Tree, units: Sequence[Compile]) -> list[Held]:
    """Those of a stored build's objects that the tree has, whichever build it was last used for."""
    if tree.state.configured is None:
        return []
    commands, present = Graph.read(tree.folder), []
    for unit in units:
        if not (unit.object and commands.makes(unit.object)):
            continue
        edge, found = commands.edges_for([unit.object])[0], receipt.load(tree.folder / unit.object)
        if (
            found
            and objects.identity_of(tree, commands, edge, found) == unit.identity
            and tree.digests.file(tree.folder / unit.object) == found.object_digest
            and _inputs_hold(tree, found)
        ):
            present.append(Held(unit, edge, found))
    return present


def run(tree: Tree, objects: Sequence[Held], jobs: int) -> Generator[PlainObject, None, None]:
    """Each as it ends. What the caller does with one takes the place of a job. Closing this ends the rest."""
    work = tree.project.work
    folder = work.path / "plain"
    files.remove_tree(folder)
    waiting = sorted(objects, key=lambda each: each.unit.seconds)
    running: dict[subprocess.Popen[str], tuple[Held, Path, Activity]] = {}
    with contextlib.ExitStack() as stack:
        stack.callback(files.remove_tree, folder)
        stack.callback(tree.events.progress, [])
        plainly = settings.Settings(str(work.path), str(folder / "cache"), None, "off", jobs)
        shim, commands = (
            settings.install(folder / "tools", plainly),
            runner.commands(tree, [each.edge for each in objects]),
        )
        while waiting or running:
            while waiting and len(running) < jobs:
                each = waiting.pop()
                output = folder / f"{len(waiting)}.o"
                command = [str(shim), *_redirected(tree, commands[each.edge.outputs[0]], output)]
                with output.with_suffix(".log").open("wb") as log:
                    started = process.started(
                        command, cwd=tree.folder, env=tree.env | NO_CACHES, stdout=log, stderr=log
                    )
                    running[stack.enter_context(started)] = (
                        each,
                        output,
                        Activity(each.unit.source, time.time()),
                    )
            tree.events.progress([task for _, _, task in running.values()])
            if ended := next((child for child in running if child.poll() is not None), None):
                each, output, _ = running.pop(ended)
                yield PlainObject(
                    each.unit,
                    tree.folder / each.unit.object,
                    _failure(tree, each, output, ended.returncode) or output,
                )
                output.unlink(missing_ok=True)
            else:
                time.sleep(_POLL_S)


def preprocessed(tree: Tree, edge: Edge) -> bytes | None:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "preprocessed")
        words = _redirected(tree, runner.commands(tree, [edge])[edge.outputs[0]], output)
        with_macros = "-Xcompiler=-dD" if any(word.endswith("nvcc") for word in words) else "-dD"
        words = [*("-E" if word in ("-c", "-dc") else word for word in words), with_macros]
        done = process.run([tree.project.work.tools / settings.SHIM, *words], cwd=tree.folder, env=tree.env)
        return None if done.code else output.read_bytes()


def _inputs_hold(tree: Tree, found: Receipt) -> bool:
    unchanged = all(tree.digests.file(path) == digest for path, digest in found.reads.items())
    return unchanged and not any(map(os.path.lexists, found.absent))


def _redirected(tree: Tree, command: str, output: Path) -> list[str]:
    """The shim's arguments, as Ninja's shell would give them, but writing nothing in the tree."""
    listing = process.run(["sh", "-c", f"printf '%s\\0' {command}"], cwd=tree.folder, env=tree.env)
    shim, *words = listing.check("compile").stdout.split("\0")[:-1]
    if os.path.basename(shim) != settings.SHIM or "-o" not in words:
        message = f"cannot give another output to `{command}`"
        raise Failure("compile", message, "Run `buildkit audit`, which builds in a folder of its own.")
    replaced = {"-o": str(output), "-MF": str(output.with_suffix(".d"))}
    return [replaced.get(before, word) for before, word in zip([shim, *words], words, strict=False)]


def _failure(tree: Tree, each: Held, output: Path, code: int) -> Failure | None:
    source = each.unit.source
    if code:
        lines = list(map(Origins(tree).rewrite, files.read_text(output.with_suffix(".log")).splitlines()))
        message = "\n".join([f"the plain compile of {source} {process.describe_exit(code)}", *lines[-20:]])
        hint = "Mend that, and run again. `buildkit rebuild --accelerate off` compiles in the same way."
        return Failure("compile", message, hint, diagnostics=lines)
    plain, theirs = receipt.load(output), each.receipt.reads
    # Headers outside the checkout do not hold still as the overlay does.
    if not (plain and _inputs_hold(tree, each.receipt)) or any(
        theirs.get(path, digest) != digest for path, digest in plain.reads.items()
    ):
        return Failure("edited", f"what {source} reads changed during the compile", "Run `buildkit rebuild`.")
    return None
