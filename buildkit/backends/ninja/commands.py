"""What links and custom commands read. They have no receipts, and declare only part of it."""

import os
import re
import shutil
from collections.abc import Iterable

from buildkit.backends.ninja import access_times, ninja_log, objects, runner
from buildkit.backends.ninja.graph import Edge, Graph
from buildkit.backends.ninja.state import LastRun
from buildkit.backends.ninja.tree import Tree
from buildkit.base import debug, files
from buildkit.model import inputs
from buildkit.model.inputs import Input

_COMMAND_TEXT = ("COMMAND", "LINK_FLAGS", "LINK_LIBRARIES", "LINK_PATH", "PRE_LINK", "POST_BUILD")
_LINK_LIST = re.compile(r"--dependency-file=(\S+\.link\.d)")
_LINKER = re.compile(r"(?:-fuse-ld|--ld-path)=(\S+)")


def stale(tree: Tree, edges: Iterable[Edge]) -> set[str]:
    """Those that might not give what they gave, or whose files are damaged, by their first outputs."""
    found, generated = set(), tree.written.generated()
    names = {edge.outputs[0] for edge in edges}
    for name in names:
        made = tree.state.made.get(name)
        if (
            made is None
            or tree.fingerprints.changes(made.read)
            or any(tree.digests.file(path) != digest for path, digest in made.files.items())
        ):
            debug.say(f"{name} is to be made: it never was, or one of its files has changed")
            found.add(name)
    theirs = [path for path, makers in generated.items() if names.intersection(makers)]
    return found.union(*(generated[path] for path in tree.written.damaged(theirs)))


def drop_stale(tree: Tree, graph: Graph, edges: list[Edge]) -> None:
    """A command goes with all that it wrote. The others are kept from running for a time alone."""
    dropped, log = set[str](), ninja_log.read(tree.folder)
    while more := tree.written.remove(
        stale(tree, [edge for edge in edges if edge.outputs[0] not in dropped])
    ):
        dropped |= more
        for name in more:
            tree.state.made.pop(name, None)
            if graph.makes(name):
                objects.drop(tree, graph.edges_for([name])[:1])
    if dropped:
        tree.save()
    for edge in edges:
        if edge.outputs[0] not in dropped and (entry := log.get(edge.outputs[0])):
            made = tree.state.made[edge.outputs[0]]
            given = [f"{tree.project.work.overlay}/{path}" for path in inputs.checkout_files(made.read)]
            objects.backdate(tree, [path for path in (*given, *made.files) if not graph.makes(path)], entry)


def note(
    tree: Tree, graph: Graph, edges: Iterable[Edge], result: runner.NinjaRun, observed: Iterable[Input] = ()
) -> None:
    """Remembers the inputs of those commands that have just run. `observed` is what any may have read."""
    answers = tree.git_answers()
    for edge in edges:
        if edge.outputs[0] in result.ran:
            paths = (path for path in inputs_of(tree, graph, edge) if not graph.makes(path))
            used = tree.fingerprints.inputs_at(paths) | set(observed)
            used |= access_times.named_variables(tree.project, used)
            read = tree.fingerprints.take_after_step(used, result.started) | answers
            own = [
                path
                for path in map(graph.absolute, [*edge.needed, *edge.outputs])
                if graph.makes(path) or not tree.fingerprints.input_at(path)
            ]
            held = {path: tree.digests.file(path) for path in own}
            tree.state.made[edge.outputs[0]] = LastRun(edge.command_digest, read, held)
    tree.save()


def inputs_of(tree: Tree, graph: Graph, edge: Edge) -> set[str]:
    words = edge.words(*_COMMAND_TEXT)

    def absolute(path: str) -> str:
        return graph.absolute(os.path.join(edge.variables.get("FOLDER", ""), path))

    named = [
        *map(graph.absolute, edge.inputs),
        *(part for word in words for part in re.split(r"[,=]|^-T|^@", word)),
    ]
    if "deps" in edge.variables or "DEP_FILE" in edge.variables:
        named += runner.discovered_inputs(tree, edge.outputs[0])
    if (listed := _LINK_LIST.search(" ".join(words))) and os.path.exists(absolute(listed[1])):
        named += _listed_by_linker(files.read_text(absolute(listed[1])))
    folders = [word[2:] for word in words if word.startswith("-L")]
    if not listed:
        libraries = [word[2:] for word in words if word.startswith("-l")]
        named += (
            f"{folder}/lib{name}.{kind}" for folder in folders for name in libraries for kind in ("a", "so")
        )
    for linker in _LINKER.findall(" ".join(edge.words("LANGUAGE_COMPILE_FLAGS", "LINK_FLAGS"))):
        named.append(shutil.which(f"ld.{linker}", path=tree.env.get("PATH")) or linker)
    found = {path for path in map(absolute, named) if os.path.isfile(path)}
    # A library that appears in a search folder would be linked in place of a later one.
    return found | {f"{absolute(folder)}/" for folder in folders}


def _listed_by_linker(text: str) -> set[str]:
    """Goes by the empty rule that each input gets: mold's first rule is one line, with spaces unescaped."""
    paths = {line[:-1] for line in text.splitlines() if line.endswith(":")}
    # lld escapes as Make wants it, and the others do not.
    return paths | {re.sub(r"\\([ #])|\$(\$)", r"\1\2", path) for path in paths}
