"""Uses the compile commands outside Ninja: for plain objects, the preprocessor, drafts' headers and editors."""

import contextlib
import difflib
import json
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from pathlib import Path

from buildkit.backends.api import NO_CACHES, PlainObject
from buildkit.backends.ninja import objects, runner
from buildkit.backends.ninja.graph import Edge, Graph
from buildkit.backends.ninja.tree import Tree
from buildkit.base import digests, files, priority, process, secrets
from buildkit.base.errors import Failure
from buildkit.base.events import Activity
from buildkit.model.record import Compile
from buildkit.project.jobs import capacity, choose
from buildkit.shim import receipt, settings
from buildkit.shim.cache import Cache
from buildkit.shim.receipt import Receipt

_POLL_S = 0.02
COMPILE_COMMANDS = "compile_commands.json"
_CUDA_WORD = re.compile(r"(?i)\w*(?:cu(?:da|blas|b\b)|nv)[\w./]*")
_INCLUDE = re.compile(r"\s*#\s*include\s*<([\w/.-]+)>")


def compile_plainly(tree: Tree, units: Sequence[Compile]) -> Generator[PlainObject, None, None]:
    """Compiles those of a stored build's objects that the tree has, past every cache, in a folder of their own.

    Each is yielded as it ends. What the caller does with it takes the place of a job. Closing this ends the rest.
    """
    if not tree.folder.is_dir() or tree.state.configured is None:
        return
    waiting = sorted(_still_held(tree, units), key=lambda each: each[0].seconds)
    if not waiting:
        return
    # An accelerated compile says nothing of a plain one's memory.
    jobs, folder = choose(tree.project, capacity(), 0, tree.events), tree.work.path / "plain"
    files.remove_tree(folder)
    running: dict[subprocess.Popen[str], tuple[Compile, Receipt, Path, Activity]] = {}
    with contextlib.ExitStack() as stack:
        stack.callback(files.remove_tree, folder)
        stack.callback(tree.events.progress, [])
        plainly = settings.Settings(str(tree.work.path), str(folder / "cache"), None, "off", jobs)
        shim, env = settings.install(folder / "tools", plainly), tree.env | NO_CACHES
        commands = _commands(tree, [edge for _, edge, _ in waiting])
        while waiting or running:
            while waiting and len(running) < jobs:
                unit, edge, found = waiting.pop()
                output = folder / f"{len(waiting)}.o"
                command = [str(shim), *_redirected(tree, commands[edge.name], output)]
                with output.with_suffix(".log").open("wb") as log:
                    started = process.started(command, cwd=tree.folder, env=env, stdout=log, stderr=log)
                    child = stack.enter_context(started)
                running[child] = unit, found, output, Activity(unit.source, time.time())
            tree.events.progress([activity for *_, activity in running.values()])
            if ended := next((child for child in running if child.poll() is not None), None):
                unit, found, output, _ = running.pop(ended)
                failure = _failure(tree, unit, found, output, ended.returncode)
                yield PlainObject(unit, tree.folder / unit.object, failure or output)
                output.unlink(missing_ok=True)
            else:
                time.sleep(_POLL_S)


def preprocessed(tree: Tree, edge: Edge) -> bytes | None:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "preprocessed")
        words = _redirected(tree, _commands(tree, [edge])[edge.name], output)
        with_macros = "-Xcompiler=-dD" if any(word.endswith("nvcc") for word in words) else "-dD"
        words = [*("-E" if word in ("-c", "-dc") else word for word in words), with_macros]
        done = process.run([tree.work.tools / settings.SHIM, *words], cwd=tree.folder, env=tree.env)
        return None if done.code else output.read_bytes()


def make_draft_headers(
    tree: Tree, edges: Mapping[str, Edge], jobs: int, must_stop: Callable[[], object]
) -> Iterator[str]:
    """Has the shim make the headers for drafts of these sources, the last compiled first. Yields each when done."""

    def compiled_at(source: str) -> float:
        with contextlib.suppress(OSError):
            return os.path.getmtime(tree.folder / edges[source].name)
        return time.time()  # It is the one that failed.

    commands, waiting = _commands(tree, edges.values()), sorted(edges, key=compiled_at)
    running: dict[str, subprocess.Popen[str]] = {}
    env, quiet = tree.env | {settings.ONLY_HEADERS: "1"}, subprocess.DEVNULL
    with contextlib.ExitStack() as stack:
        while (waiting or running) and not must_stop():
            while waiting and len(running) < jobs:
                source = waiting.pop()
                command = ["sh", "-c", f"exec nice -n {priority.LOWEST} {commands[edges[source].name]}"]
                started = process.started(command, cwd=tree.folder, env=env, stdout=quiet, stderr=quiet)
                running[source] = stack.enter_context(started)
            time.sleep(_POLL_S)
            for source in [source for source, child in running.items() if child.poll() is not None]:
                del running[source]
                yield source


def _commands(tree: Tree, edges: Collection[Edge]) -> dict[str, str]:
    """The command of each, by its name, with the response files that Ninja would write spelled out."""
    entries = json.loads(runner.tool(tree, "compdb", "-x", *sorted({edge.rule for edge in edges})))
    listed = {os.path.normpath(tree.folder / entry["output"]): entry for entry in entries}
    return {edge.name: listed[os.path.normpath(tree.folder / edge.name)]["command"] for edge in edges}


def _still_held(tree: Tree, units: Sequence[Compile]) -> Iterator[tuple[Compile, Edge, Receipt]]:
    """The accelerated objects that the tree has with all their inputs, whichever build it was last used for."""
    graph = Graph.read(tree.folder)
    for unit in units:
        if unit.object and graph.makes(unit.object):
            edge, found = graph.edges_for([unit.object])[0], receipt.load(tree.folder / unit.object)
            if not found or objects.identity_of(tree, graph, edge, found) != unit.identity:
                continue
            if not objects.changed_files(tree, tree.folder / unit.object, found):
                yield unit, edge, found


def _redirected(tree: Tree, command: str, output: Path) -> list[str]:
    """The shim's arguments, as Ninja's shell would give them, but writing nothing in the tree."""
    listing = process.run(["sh", "-c", f"printf '%s\\0' {command}"], cwd=tree.folder, env=tree.env)
    shim, *words = listing.check("compile").stdout.split("\0")[:-1]
    if os.path.basename(shim) != settings.SHIM or "-o" not in words:
        message = f"cannot give another output to `{command}`"
        raise Failure("compile", message, "Run `buildkit audit`, which builds in a folder of its own.")
    replaced = {"-o": str(output), "-MF": str(output.with_suffix(".d"))}
    return [replaced.get(before, word) for before, word in zip([shim, *words], words, strict=False)]


def _failure(tree: Tree, unit: Compile, accelerated: Receipt, output: Path, code: int) -> Failure | None:
    """Why a plain compile's object cannot be compared with the accelerated one, if so."""
    source = unit.source
    if code:
        printed = files.read_text(output.with_suffix(".log")).splitlines()
        lines = list(map(runner.Locations(tree).rewrite, printed))
        message = "\n".join([f"the plain compile of {source} {process.describe_exit(code)}", *lines[-20:]])
        hint = "Mend that, and run again. `buildkit rebuild --accelerate off` compiles in the same way."
        return Failure("compile", message, hint, diagnostics=lines)
    plain, theirs = receipt.load(output), accelerated.reads
    # Headers outside the checkout do not hold still as the overlay does.
    differs = not plain or any(theirs.get(path, digest) != digest for path, digest in plain.reads.items())
    if differs or objects.changed_files(tree, tree.folder / unit.object, accelerated):
        return Failure("edited", f"what {source} reads changed during the compile", "Run `buildkit rebuild`.")
    return None


def write_for_editors(tree: Tree) -> None:
    """Writes a compile_commands.json that names the checkout's files instead of the work dir's."""
    theirs, ours = tree.folder / COMPILE_COMMANDS, tree.project.state_dir / COMPILE_COMMANDS
    if not theirs.exists():
        return
    pairs = [
        (Path(known.source_folder, source), Path(known.output_folder, generated))
        for known in tree.state.translations.values()
        for generated, source in known.generated.items()
        if Path(known.source_folder, source).exists() and Path(known.output_folder, generated).exists()
    ]
    # An ordinary edit brings no new CUDA name, and should not pay for this.
    cache = Cache(str(tree.work.cache))
    words = {word for source, _ in pairs for word in _cuda_words(source, cache)}
    sources = [str(source) for source, _ in pairs]
    version = digests.of_names([str(theirs.stat().st_mtime_ns), *words, *sources])
    stamp = tree.folder / "buildkit.editor"
    if ours.exists() and stamp.exists() and files.read_text(stamp) == version:
        return
    flags = _write_cuda_names(pairs, tree.project.state_dir / "editor") if pairs else []
    entries = [_editor_entry(tree, entry, flags) for entry in json.loads(theirs.read_bytes())]
    files.write_if_changed(ours, secrets.redact(json.dumps(entries, indent=1)))
    stamp.write_text(version)


def _cuda_words(source: Path, cache: Cache) -> list[str]:
    text = files.read_text(source)
    key = digests.of_values("words", _CUDA_WORD.pattern, digests.of_bytes(text))
    return cache.remember(key, lambda: list(filter(_CUDA_WORD.match, set(re.findall(r"[\w./]+", text)))))


def _editor_entry(tree: Tree, entry: dict[str, str], cuda_flags: list[str]) -> dict[str, object]:
    project, translations = tree.project, tree.state.translations.values()

    def in_checkout(word: str) -> str:
        return word.replace(str(project.work.overlay), str(project.checkout))

    source = entry["file"]
    origin = tree.in_overlay(source)
    # A target that was never built has no translation yet.
    if origin != source and tree.name(source) not in tree.fingerprints.snapshot.files:
        origin = re.sub(r"\.hip$", ".cu", origin)
    swaps = {f"-I{known.output_folder}": f"-I{known.source_folder}" for known in translations}
    swaps[source] = origin
    compiler, *words = (in_checkout(swaps.get(word, word)) for word in shlex.split(entry["command"]))
    # The editor's clang is not the SDK's, and would not find it.
    words += [f"--rocm-path={project.toolchain.sdk}", "-nogpulib"] if "hip" in words else []
    arguments = [compiler, *(cuda_flags if origin != source else ()), *words]
    return {"directory": in_checkout(entry["directory"]), "file": in_checkout(origin), "arguments": arguments}


def _write_cuda_names(pairs: list[tuple[Path, Path]], folder: Path) -> list[str]:
    """Writes what hipify did as macros and forwarding headers, by which an editor knows a .cu file's names."""
    macros: dict[str, str] = {}
    for before, after in (lines for pair in pairs for lines in _rewritten_lines(*pair)):
        if (old := _INCLUDE.match(before)) and (new := _INCLUDE.match(after)):
            if ".." not in old[1] and not old[1].startswith("/"):
                files.write_if_changed(folder / old[1], f"#include <{new[1]}>\n")
        elif not before.lstrip().startswith("#include"):
            names = re.findall(r"\w+", before), re.findall(r"\w+", after)
            if len(names[0]) == len(names[1]):
                renames = zip(*names, strict=True)
                macros |= {cuda: hip for cuda, hip in renames if cuda != hip and _CUDA_WORD.match(cuda)}
    defines = "".join(f"#define {cuda} {hip}\n" for cuda, hip in sorted(macros.items()))
    files.write_if_changed(folder / "cuda_names.h", f"#include <hip/hip_runtime.h>\n{defines}")
    return [f"-I{folder}", "-include", str(folder / "cuda_names.h")]


def _rewritten_lines(source: Path, generated: Path) -> Iterator[tuple[str, str]]:
    before, after = (files.read_text(path).split("\n") for path in (source, generated))
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if kind == "replace":
            # hipify adds its own lines in front, so a stretch is lined up by its end.
            yield from zip(reversed(before[start:end]), reversed(after[new_start:new_end]), strict=False)
