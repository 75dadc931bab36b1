"""Runs CMake when anything that it read has changed, and notes what it reads."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from buildkit.base import digests, files, process, units
from buildkit.base.errors import Failure, UsageError
from buildkit.base.events import Task
from buildkit.compile import receipt
from buildkit.driver import cmake_presets, evidence, file_api, reads, trace
from buildkit.driver.tree import Tree
from buildkit.model.inputs import Inputs
from buildkit.project import advice
from buildkit.project.fingerprints import ACCELERATE, CPU

_TOOLS = re.compile(r"CMAKE_(\w+_COMPILER|LINKER|AR|RANLIB|STRIP)")
_NO_COMPILER = re.compile(
    r"No CMAKE_\w+_COMPILER could|CMAKE_\w+_COMPILER not set|not a full path|Could not find (the )?compiler"
)


def ensure(tree: Tree, shim: Path, adopt_rewritten: Callable[[], list[str]], expected: float | None) -> None:
    project, state = tree.project, tree.state
    variables = cmake_presets.cache_variables(project, shim, tree.ninja)
    cmake_presets.write(project, variables)
    if _is_current(tree, _summary(tree, variables)):
        return

    state.configured = None
    tree.save()
    # A variable that is no longer given would stay in the cache. --fresh would take the objects too.
    (tree.folder / "CMakeCache.txt").unlink(missing_ok=True)
    for detected in tree.folder.glob("CMakeFiles/[0-9]*.[0-9]*.[0-9]*"):
        files.remove_tree(detected)
    file_api.request(tree.folder)
    trace_file, start = tree.folder / "buildkit.trace", time.time()
    tree.events.progress([Task("configure", start, expected)])
    with _generated_files_remade(tree):
        watched = reads.Reads(project, tree.prints)
        try:
            _run(tree, variables, trace_file)
        finally:
            tree.events.progress([])
        keys = set(watched.keys())

    reply = file_api.Reply(tree.folder)
    tools = [path for name, path in reply.cache().items() if _TOOLS.fullmatch(name) and path.startswith("/")]
    keys |= tree.keys_for([*reply.cmake_inputs(), *trace.paths(trace_file, reply.cmake_root), *tools])
    keys |= {f"./{name}" for name in (*adopt_rewritten(), cmake_presets.FILE)}
    keys |= reads.named_variables(project, keys)
    if re.search(r"-m(arch|cpu|tune)=native", files.read_text(tree.folder / "build.ninja")):
        keys.add(CPU)
    trace_file.unlink()
    state.configured = tree.fingerprint(keys, read_since=start) | tree.prints.settings
    state.summary, state.components = _summary(tree, variables), reply.components()
    tree.save()
    tree.events.say("configure", units.duration(tree.step("configure", "", start)))


def _summary(tree: Tree, variables: dict[str, str]) -> str:
    """What CMake was given and what it wrote, which also shows if someone has run it here by hand."""
    written = [tree.known.file(tree.folder / name) for name in ("build.ninja", "CMakeFiles/rules.ninja")]
    return digests.of_bytes(repr((variables, written)))


def _is_current(tree: Tree, summary: str) -> bool:
    state = tree.state
    if state.configured is None or state.summary != summary:
        return False
    changes = tree.prints.changes(Inputs(state.configured), settings=True)
    return all(change.key == ACCELERATE for change in changes)


def _run(tree: Tree, variables: dict[str, str], trace_file: Path) -> None:
    project = tree.project
    command = [project.toolchain.cmake, "-S", str(project.work.overlay), "--preset", cmake_presets.NAME]
    if project.preset.sdk and project.preset.sdk.cmake:
        # A vendor's wrapper may not know presets.
        command = [
            project.toolchain.cmake,
            "-GNinja",
            "-S",
            str(project.work.overlay),
            "-B",
            str(tree.folder),
        ]
        command += [f"-D{name}={value}" for name, value in variables.items()]
    command += [
        "--no-warn-unused-cli",
        "--trace-expand",
        "--trace-format=json-v1",
        f"--trace-redirect={trace_file}",
    ]
    tree.events.log(f"$ {process.quote(command)}")
    # Not in the overlay, where `python -c` would import the project's files and list its top folder.
    done = process.stream(command, tree.events.log, cwd=tree.folder, env=tree.env)
    if done.code == 0:
        return
    output = done.stdout.replace(str(project.work.overlay), str(project.checkout))
    # The first error is the cause; with FetchContent, the cause is printed just before it.
    lines = output.splitlines()
    first = next(
        (number for number, line in enumerate(lines) if "CMake Error" in line), max(len(lines) - 30, 0)
    )
    message = "CMake could not configure the project:\n" + "\n".join(lines[first:][:60]).strip()
    if _NO_COMPILER.search(" ".join(message.split())):
        raise UsageError("missing-compiler", message, advice.for_failure(message))
    if "architectures" in message and (unlisted := evidence.unlisted_archs(project, project.archs)):
        raise Failure("arch", *unlisted)
    raise Failure("configure", message, advice.explain(message) or advice.for_failure(output))


@contextlib.contextmanager
def _generated_files_remade(tree: Tree) -> Iterator[None]:
    """Removes the generated files that were compiled, as the new configure may no longer make them.

    One that comes back the same gets its time back, so that nothing is recompiled for it.
    """
    translated = {
        f"{translation.output_folder}/{name}"
        for translation in tree.state.translations.values()
        for name in (*translation.copies, *translation.generated)
    }
    receipts = (receipt.load(path.with_suffix("")) for path in tree.folder.rglob(f"*{receipt.SUFFIX}"))
    compiled = {
        path for found in receipts if found for path in found.reads if path.startswith(f"{tree.folder}/")
    }
    removed = {}
    for path in compiled:
        if os.path.isfile(path) and path not in translated:
            removed[path] = (digests.of_file(path), os.stat(path).st_mtime_ns)
            os.unlink(path)
    yield
    for path, (digest, mtime) in removed.items():
        if os.path.isfile(path) and digests.of_file(path) == digest:
            os.utime(path, ns=(mtime, mtime))
