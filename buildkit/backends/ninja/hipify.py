"""Runs hipify ahead of the compile, and keeps its folder as a clean build would have it.

The project's script copies the sources into the build tree and translates them there. It never
removes anything, and Ninja checks the copied headers before the script has replaced them.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from buildkit.backends.ninja import graph, runner
from buildkit.backends.ninja.graph import Edge
from buildkit.backends.ninja.tree import Translation, Tree
from buildkit.base import digests, files, stats
from buildkit.model.inputs import Input
from buildkit.probes.hipify import WITHOUT_TORCH

_STATUSES = ("ok", "skipped, already hipified", "skipped, no changes", "skipped, no permissions")


class Translated(NamedTuple):
    source: str
    output: str
    status: str


def parse(output: str) -> list[Translated]:
    """hipify's `SOURCE -> OUTPUT [STATUS]` lines, out of whatever else was printed."""
    lines = []
    for text in output.splitlines():
        paths, _, status = text.rpartition(" [")
        source, arrow, result = paths.partition(" -> /")
        if arrow and source.startswith("/") and status.endswith("]") and status[:-1] in _STATUSES:
            lines.append(Translated(source, f"/{result}", status[:-1]))
    return lines


def tools(tree: Tree, edge: Edge) -> set[Input]:
    """What a translation depends on besides the sources: the project's script, and torch's tables."""
    script = next(word for word in edge.words("COMMAND") if word.endswith("/hipify.py"))
    torch = tree.project.python.torch
    tables = Path(torch.folder, "utils/hipify").glob("*.py") if torch else ()
    return tree.fingerprints.inputs_at(map(str, [*Path(script).parent.glob("*.py"), *tables]))


def run(tree: Tree, edge: Edge) -> dict[str, str]:
    """Translates if need be. Returns the files that came out different, each with its source, as full paths."""
    words = edge.words("COMMAND")
    given = (words[words.index(flag) + 1] for flag in ("-p", "-o"))
    source, output = (os.path.normpath(os.path.join(words[1], folder)) for folder in given)
    known = tree.state.translations.setdefault(edge.name, Translation(source, output))
    if (known.source_folder, known.output_folder) != (source, output):
        _remove(known, [*known.copies, *known.generated])
        known = tree.state.translations[edge.name] = Translation(source, output)
    found = (os.path.join(top, name) for top, _, names in os.walk(source) for name in names)
    sources = [os.path.relpath(path, source) for path in found]
    accelerated = tree.project.config.accelerate != "off"
    if accelerated and known.stamp == _stamp(tree, edge, known, sources):
        return {}

    if known.killed:
        doubtful = [path for path in Path(output).rglob("*") if "hip" in path.name]
        _remove(known, [os.path.relpath(path, output) for path in doubtful])
    for other in tree.state.translations.values():
        if other.output_folder == output:
            _remove(known, set(other.copies) - set(sources))
    # The script may trust what it finds there.
    before = known.results()
    copied = {name: tree.digests.file(f"{source}/{name}") for name in sources}
    expected = (copied | before).items()
    _remove(known, [name for name, digest in expected if tree.digests.file(f"{output}/{name}") != digest])
    known.stamp, known.killed, known.copies = None, True, sources
    tree.save()

    start = time.time()
    env = {graph.SKIP_HIPIFY: "", **({WITHOUT_TORCH: "1"} if accelerated else {})}
    result = runner.run(tree, edge.outputs[:1], jobs=1, env=env)
    generated = _generated(known, parse(result.output), edge, tree)
    known.killed = False
    if result.failures:
        known.generated |= generated
        tree.save()
        raise runner.failure(result, "hipify")
    _remove(known, known.generated.keys() - generated.keys() - set(sources))
    known.generated = generated
    results = {name: tree.digests.file(f"{output}/{name}") for name in generated}
    known.digests = {name: (results[name], copied.get(origin, "")) for name, origin in generated.items()}
    known.stamp = _stamp(tree, edge, known, sources)
    tree.save()
    tree.timeline.add("hipify", "", start)
    return known.changed_since(before)


def forget_others(tree: Tree, current: graph.Graph) -> None:
    """Removes what was translated for targets that the project no longer has."""
    for name in [name for name in tree.state.translations if not current.makes(name)]:
        gone = tree.state.translations.pop(name)
        _remove(gone, [*gone.copies, *gone.generated])
        tree.save()


def _generated(known: Translation, lines: list[Translated], edge: Edge, tree: Tree) -> dict[str, str]:
    generated = {}
    declared = {os.path.relpath(tree.folder / output, known.output_folder) for output in edge.outputs}
    for line in lines:
        source, output = (os.path.relpath(path, known.output_folder) for path in line[:2])
        expected = re.sub(r"\.cu$", ".hip", source).replace("cuda", "hip")
        if source != output:
            generated[output] = source
        elif expected in declared and expected not in known.copies:
            # With nothing to translate hipify writes nothing, and the old .hip would be compiled.
            files.write_if_changed(Path(known.output_folder, expected), Path(line.source).read_bytes())
            generated[expected] = source
    return generated


def _stamp(tree: Tree, edge: Edge, known: Translation, sources: list[str]) -> str:
    paths = [*(f"{known.source_folder}/{name}" for name in sorted(sources)), *sorted(known.paths())]
    contents = [(path, tree.digests.file(path)) for path in paths]
    used = sorted(map(repr, tree.fingerprints.take(tools(tree, edge)).items()))
    return digests.of_bytes(repr((edge.variables["COMMAND"], contents, used)))


def _remove(known: Translation, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(*stats.MISSING, IsADirectoryError):
            Path(known.output_folder, name).unlink()
            files.remove_empty_parents(Path(known.output_folder, name), below=Path(known.output_folder))
