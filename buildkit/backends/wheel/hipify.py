"""Keeps the translations that torch writes beside the sources up to date, with no run of setup.py."""

import json
import time
from pathlib import Path

from buildkit.backends.ninja.tree import Translation, Tree
from buildkit.backends.wheel.run import Hipify
from buildkit.base import digests, files, process
from buildkit.model.inputs import SourceNames
from buildkit.probes import hipify as probe
from buildkit.project import interpreter

KEY = "in the overlay"


def run_again(tree: Tree, hipify: Hipify) -> dict[str, str] | None:
    """Translates if need be. Returns the files that differ, each with its source; None if setup.py has to run."""
    if not hipify.calls or tree.state.translations[KEY].stamp == _stamp(tree, hipify):
        return {}
    project, start, before = tree.project, time.time(), translation(tree).results()
    calls = tree.work.path / "hipify.json"
    files.write(calls, json.dumps(hipify.calls))
    again = Path(probe.__file__).with_name("hipify_again.py")
    env = tree.env | {probe.WITHOUT_TORCH: "" if project.config.accelerate == "off" else "1"}
    command = [project.python.executable, probe.__file__, str(again), str(calls)]
    done = process.run(command, cwd=tree.folder, env=env)
    tree.events.log(f"$ {process.quote(command)}\n{done.stdout}{done.stderr}")
    tree.overlay.adopt_rewritten()
    if done.code or interpreter.read_answer(done, command[0]) != hipify.results:
        return None
    remember(tree, hipify)
    tree.save()
    tree.timeline.add("hipify", "", start)
    return translation(tree).changed_since(before)


def translation(tree: Tree) -> Translation:
    return tree.state.translations.get(KEY) or Translation("", "")


def remember(tree: Tree, hipify: Hipify) -> None:
    if not hipify.calls:
        return
    overlay = str(tree.work.overlay)
    generated, held = {}, {}
    for source, output in hipify.results.items():
        name, origin = files.relative_to(output, overlay), files.relative_to(source, overlay)
        if output != source and name and origin:
            generated[name], held[name] = origin, (tree.digests.file(output), tree.digests.file(source))
    stamp = _stamp(tree, hipify)
    tree.state.translations[KEY] = Translation(overlay, overlay, stamp, generated=generated, digests=held)


def _stamp(tree: Tree, hipify: Hipify) -> str:
    """Sums up hipify's files, and the names of all sources: a new header may take the place of another."""
    paths = sorted({*hipify.results, *hipify.results.values()})
    return digests.of_values(tree.fingerprints.of(SourceNames()), *map(tree.digests.file, paths))
