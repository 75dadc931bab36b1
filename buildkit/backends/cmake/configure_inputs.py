"""Turns what is known of a run of CMake into the keys of its inputs."""

import glob
import os
import re
from collections.abc import Iterator

from buildkit.backends.cmake import cmake_presets, file_api
from buildkit.backends.cmake.trace import Trace
from buildkit.backends.ninja import access_times
from buildkit.backends.ninja.tree import Tree
from buildkit.base import files
from buildkit.model.inputs import LOOKUP, SOURCE_NAMES
from buildkit.project.fingerprints import CPU

_TOOLS = re.compile(r"CMAKE_(\w+_COMPILER|LINKER|AR|RANLIB|STRIP)")
# `include(NAME)` searches CMAKE_MODULE_PATH, and leaves no trace of where.
_MODULES = f".{LOOKUP}**/*.cmake"


def keys(tree: Tree, trace: Trace, accessed: list[str], *, succeeded: bool) -> set[str]:
    """`accessed` are the keys of what was read in the overlay, by whichever process."""
    lookups = set(_lookup_keys(tree, trace))
    if not trace.programs:
        # Listing these was CMake's own search, for which the pattern is the finer key.
        searched = [key.partition(LOOKUP) for key in lookups]
        below = tuple(f"{folder}/" for folder, _, pattern in searched if "/" in pattern)
        listed = {f"{folder}/" for folder, _, _ in searched}
        accessed = [
            key for key in accessed if not (key in listed or (key[-1] == "/" and key.startswith(below)))
        ]
    found = {*access_times.with_left_out(accessed), *lookups, *tree.keys_for(trace.read)}
    found |= {_MODULES, f"./{cmake_presets.FILE}"}
    if trace.programs:
        found |= {SOURCE_NAMES, *access_times.file_names(" ".join(trace.programs))}
    if succeeded:
        reply = file_api.Reply(tree.folder)
        tools = [
            path for name, path in reply.cache().items() if _TOOLS.fullmatch(name) and path.startswith("/")
        ]
        found |= tree.keys_for([*reply.cmake_inputs(), *tools])
        if re.search(r"-m(arch|cpu|tune)=native", files.read_text(tree.folder / "build.ninja")):
            found.add(CPU)
    if (
        any(re.search(r"/\.git(/|$)", key) for key in lookups if key[0] == ".")
        and not tree.fingerprints.snapshot.no_git
    ):
        tree.events.warn(
            "CMake looks for .git, which its copy of the sources lacks, so a version stamp may be missing. "
            "Running git, without that test, gives the checkout's answer"
        )
    return found | access_times.named_variables(tree.project, found)


def _lookup_keys(tree: Tree, trace: Trace) -> Iterator[str]:
    work = f"{tree.project.work.path}/"
    for folder, pattern in trace.lookups:
        # Most places of a search lie below a few folders that do not exist.
        while not (folder.startswith(work) or os.path.isdir(folder)):
            folder, pattern = os.path.dirname(folder), glob.escape(os.path.basename(folder))
        if pattern and (key := tree.fingerprints.lookup_key(folder, pattern)):
            yield key
