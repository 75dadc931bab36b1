"""Keeps the translations that torch writes beside the sources up to date, with no run of setup.py."""

import json
import os
import time

from buildkit.backends.ninja.tree import Translation, Tree
from buildkit.backends.wheel.run import Hipify
from buildkit.base import digests as hashes
from buildkit.base import files, process
from buildkit.model.inputs import SourceNames
from buildkit.probes import __file__ as probes_file
from buildkit.probes import hipify as without_torch
from buildkit.project import interpreter

KEY = "in the overlay"


def run_again(tree: Tree, hipify: Hipify) -> dict[str, str] | None:
    """Returns the files that came out different, each with its source; None if setup.py has to run."""
    if not hipify.calls or tree.state.translations[KEY].stamp == _stamp(tree, hipify):
        return {}
    project, start, before = tree.project, time.time(), digests(tree)
    files.write(calls := project.work.path / "hipify.json", json.dumps(hipify.calls))
    probe = os.path.join(os.path.dirname(probes_file), "hipify_again.py")
    env = tree.env | {without_torch.WITHOUT_TORCH: "" if project.config.accelerate == "off" else "1"}
    command = [project.python.executable, without_torch.__file__, probe, str(calls)]
    done = process.run(command, cwd=tree.folder, env=env)
    tree.events.log(f"$ {process.quote(command)}\n{done.stdout}{done.stderr}")
    tree.overlay.adopt_rewritten()
    if done.code or interpreter.read_answer(done, command[0]) != hipify.results:
        return None
    remember(tree, hipify)
    tree.save()
    tree.timeline.add("hipify", "", start)
    return changed_since(tree, before)


def digests(tree: Tree) -> dict[str, str]:
    known = tree.state.translations.get(KEY)
    return {name: digest for name, (digest, _) in known.digests.items()} if known else {}


def changed_since(tree: Tree, before: dict[str, str]) -> dict[str, str]:
    overlay = tree.project.work.overlay
    return {
        f"{overlay}/{name}": f"{overlay}/{tree.state.translations[KEY].generated[name]}"
        for name, digest in digests(tree).items()
        if before.get(name) != digest
    }


def remember(tree: Tree, hipify: Hipify) -> None:
    if not hipify.calls:
        return
    overlay = str(tree.project.work.overlay)
    generated = {
        name: origin
        for source, output in hipify.results.items()
        if output != source
        and (name := files.relative_to(output, overlay))
        and (origin := files.relative_to(source, overlay))
    }
    held = {
        name: (tree.digests.file(f"{overlay}/{name}"), tree.digests.file(f"{overlay}/{origin}"))
        for name, origin in generated.items()
    }
    stamp = _stamp(tree, hipify)
    tree.state.translations[KEY] = Translation(overlay, overlay, stamp, generated=generated, digests=held)


def _stamp(tree: Tree, hipify: Hipify) -> str:
    """With the names of all sources, as a new header may take the place of another."""
    paths = sorted({*hipify.results, *hipify.results.values()})
    return hashes.of_values(tree.fingerprints.of(SourceNames()), *map(tree.digests.file, paths))
