"""Decides which links and custom commands are stale. They have no receipts, and declare only part of what they read."""

import contextlib
import glob
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from buildkit.backends.ninja import objects, runner
from buildkit.backends.ninja.graph import Edge, Graph, read_log
from buildkit.backends.ninja.tree import LastRun, Tree
from buildkit.base import debug, files, stats
from buildkit.model import inputs
from buildkit.model.inputs import FileContent, FolderNames, Input, Search, Variable
from buildkit.model.snapshot import SOURCE_SUFFIXES
from buildkit.project import environment

_PROSE = (".md", ".rst", ".png", ".jpg", ".svg", ".gif", ".pdf", ".log")
_SCRIPTS = (".py", ".sh")
_BUILD_FILES = (".cmake", "CMakeLists.txt", *_SCRIPTS)
_COMMAND_TEXT = ("COMMAND", "LINK_FLAGS", "LINK_LIBRARIES", "LINK_PATH", "PRE_LINK", "POST_BUILD")
_LINK_LIST = re.compile(r"--dependency-file=(\S+\.link\.d)")
_LINKER = re.compile(r"(?:-fuse-ld|--ld-path)=(\S+)")
_FILE_NAME = re.compile(r"(?<![\w.+-])[\w+-][\w.+-]*\.[A-Za-z]\w{0,7}(?![\w.+-])")
_STRING = re.compile(r"""["'][\w./+-]+["']""")


def stale(tree: Tree, edges: Iterable[Edge]) -> set[str]:
    """The names of the commands that might not give what they gave, or whose files are damaged."""
    found, generated = set(), tree.artifacts.generated()
    names = {edge.name for edge in edges}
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
    return found.union(*(generated[path] for path in tree.artifacts.damaged(theirs)))


def drop_stale(tree: Tree, graph: Graph, edges: list[Edge]) -> None:
    """Deletes all that stale commands wrote, and keeps the others from running for a newer time alone."""
    dropped, log = set[str](), read_log(tree.folder)
    while more := tree.artifacts.remove(stale(tree, [edge for edge in edges if edge.name not in dropped])):
        dropped |= more
        for name in more:
            tree.state.made.pop(name, None)
            if graph.makes(name):
                objects.drop(tree, graph.edges_for([name])[:1])
    if dropped:
        tree.save()
    for edge in edges:
        if edge.name not in dropped and (entry := log.get(edge.name)):
            made = tree.state.made[edge.name]
            given = [f"{tree.work.overlay}/{path}" for path in inputs.checkout_files(made.read)]
            objects.backdate(tree, [path for path in (*given, *made.files) if not graph.makes(path)], entry)


def note(
    tree: Tree, graph: Graph, edges: Iterable[Edge], result: runner.NinjaRun, observed: Iterable[Input] = ()
) -> None:
    """Remembers the inputs of those commands that have just run. `observed` is what any may have read."""
    answers = tree.git_answers()
    for edge in edges:
        if edge.name in result.ran:
            paths = (path for path in inputs_of(tree, graph, edge) if not graph.makes(path))
            used = tree.fingerprints.inputs_at(paths) | set(observed)
            used |= named_variables(tree, used)
            read = tree.fingerprints.take_after_step(used, result.started) | answers
            declared = map(graph.absolute, [*edge.needed, *edge.outputs])
            own = [path for path in declared if graph.makes(path) or not tree.fingerprints.input_at(path)]
            held = {path: tree.digests.file(path) for path in own}
            tree.state.made[edge.name] = LastRun(edge.command_digest, read, held)
    tree.save()


def inputs_of(tree: Tree, graph: Graph, edge: Edge) -> set[str]:
    """The files that a link or a custom command reads, and the folders that it searches."""
    words = edge.words(*_COMMAND_TEXT)

    def absolute(path: str) -> str:
        return graph.absolute(os.path.join(edge.variables.get("FOLDER", ""), path))

    named = list(map(graph.absolute, edge.inputs))
    named += (part for word in words for part in re.split(r"[,=]|^-T|^@", word))
    if "deps" in edge.variables or "DEP_FILE" in edge.variables:
        # Ninja has taken the depfile into its own log.
        lines = runner.tool(tree, "deps", edge.name).splitlines()
        named += (line[4:] for line in lines if line.startswith("    "))
    listed = _LINK_LIST.search(" ".join(words))
    if listed and os.path.exists(absolute(listed[1])):
        named += _listed_by_linker(files.read_text(absolute(listed[1])))
    folders = [word[2:] for word in words if word.startswith("-L")]
    if not listed:
        stems = [f"{folder}/lib{word[2:]}" for folder in folders for word in words if word.startswith("-l")]
        named += (f"{stem}.{kind}" for stem in stems for kind in ("a", "so"))
    for linker in _LINKER.findall(" ".join(edge.words("LANGUAGE_COMPILE_FLAGS", "LINK_FLAGS"))):
        named.append(shutil.which(f"ld.{linker}", path=tree.env.get("PATH")) or linker)
    found = {path for path in map(absolute, named) if os.path.isfile(path)}
    # A library that appears in a search folder would be linked in place of a later one.
    return found | {f"{absolute(folder)}/" for folder in folders}


def _listed_by_linker(text: str) -> set[str]:
    """The inputs in a linker's depfile, by their empty rules: mold's first rule has its spaces unescaped."""
    paths = {line[:-1] for line in text.splitlines() if line.endswith(":")}
    # lld escapes as Make wants it, and the others do not.
    return paths | {re.sub(r"\\([ #])|\$(\$)", r"\1\2", path) for path in paths}


class ReadWatch(NamedTuple):
    """Finds out which files of the overlay a step reads, declared or not, and by whichever process.

    The overlay is ours, so its access times can be zeroed first. Whatever has one afterwards was read.
    """

    tree: Tree
    # In the overlay.
    paths: list[str]
    # Whether its disk records access times.
    works: bool

    def files(self) -> list[Input]:
        return [each for each in self.reads() if isinstance(each, FileContent)]

    def reads(self) -> list[Input]:
        """What was read since the start."""
        if not self.works:
            # Assume that everything was read that a build plausibly could.
            unlikely, package = (*SOURCE_SUFFIXES, *_PROSE), f"{self.tree.project.package_dir}/"
            outside = (path for path in self.paths if not path.startswith(package))
            return [inputs.at(path) for path in outside if not path.endswith(unlikely)]
        read = self.tree.overlay.accessed(self.paths)
        named: set[Input] = set()
        for script in (path for path in read if path.endswith(_SCRIPTS)):
            text = files.read_text(f"{self.tree.work.overlay}/{script}")
            named |= file_names(text if script.endswith(".sh") else " ".join(_STRING.findall(text)))
        return [*map(inputs.at, read), *named]


def watch_reads(tree: Tree) -> ReadWatch:
    paths = tree.fingerprints.below("")
    for name in tree.overlay.accessed(paths):
        path = f"{tree.work.overlay}/{name}"
        with contextlib.suppress(*stats.MISSING):
            os.utime(path, ns=(0, os.stat(path).st_mtime_ns))
    trial = tree.work.path / "atime"
    files.write(trial, "read")
    os.utime(trial, ns=(0, 1))
    trial.read_bytes()
    return ReadWatch(tree, paths, works=bool(trial.stat().st_atime_ns))


def file_names(text: str) -> set[Input]:
    """A search as input for each file name in the text, as a test for a missing file leaves no access time."""
    return {Search("", f"**/{name}") for name in _FILE_NAME.findall(text)}


def searches(tree: Tree, lookups: Iterable[tuple[str, str]]) -> Iterator[Search]:
    """The inputs for lookups, each of which is an absolute folder and a glob pattern."""
    work = str(tree.work.path)
    for folder, pattern in lookups:
        # Most places of a search lie below a few folders that do not exist.
        while not (folder.startswith(work) or os.path.isdir(folder)):
            folder, pattern = os.path.dirname(folder) or "/", glob.escape(os.path.basename(folder))
        if pattern and (place := tree.fingerprints.input_at(os.path.join(folder, ""))):
            yield Search(place.path, pattern)


def with_left_out(read: Iterable[Input]) -> list[Input]:
    """Widens each listed folder to its ignored files, but for the top one, which is listed for many reasons."""
    return [Search(each.path, "*") if isinstance(each, FolderNames) and each.path else each for each in read]


def named_variables(tree: Tree, read: Iterable[Input]) -> set[Input]:
    """The variables that these build files and scripts ask the environment for."""
    patterns, names = tree.project.preset.environment.if_named, set()
    for file in (each for each in read if isinstance(each, FileContent)):
        if file.path.endswith(_BUILD_FILES) and (path := tree.work.overlay / file.path).is_file():
            text = files.read_text(path)
            if file.path.endswith(_SCRIPTS):
                names.update(re.findall(r"[\"'${]([A-Z]\w+)", text))
            else:
                names.update(re.findall(r"ENV\{(\w+)\}", text))
                # A name that is put together at run time could be any of them.
                if inputs.is_in_checkout(file) and re.search(r"ENV\{\w*\$", text):
                    names.update(patterns)
    return set(map(Variable, environment.matching(names, patterns)))
