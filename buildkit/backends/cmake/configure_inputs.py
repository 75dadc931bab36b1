"""Turns what is known of a run of CMake into its inputs."""

import glob
import os
import re
from collections.abc import Iterator

from buildkit.backends.cmake import cmake_presets, file_api
from buildkit.backends.cmake.trace import Trace
from buildkit.backends.ninja import access_times
from buildkit.backends.ninja.tree import Tree
from buildkit.base import files
from buildkit.model import inputs
from buildkit.model.inputs import CPU_FILE, CpuFeatures, FileContent, FolderNames, Input, Search, SourceNames

_TOOLS = re.compile(r"CMAKE_(\w+_COMPILER|LINKER|AR|RANLIB|STRIP)")
# `include(NAME)` searches CMAKE_MODULE_PATH, and leaves no trace of where.
_MODULES = Search("", "**/*.cmake")


def find(tree: Tree, trace: Trace, accessed: list[Input], *, succeeded: bool) -> set[Input]:
    """`accessed` is what was read in the overlay, by whichever process."""
    searches, inputs_at = set(_searches(tree, trace)), tree.fingerprints.inputs_at
    own_searches = [search for search in searches if inputs.is_in_checkout(search)]
    if not trace.programs:
        # Listing these was CMake's own search, for which the pattern is the finer input.
        listed = {search.path for search in own_searches}
        below = tuple(search.path for search in own_searches if "/" in search.pattern)
        accessed = [
            each
            for each in accessed
            if not (isinstance(each, FolderNames) and (each.path in listed or each.path.startswith(below)))
        ]
    found = {*access_times.with_left_out(accessed), *searches, *inputs_at(trace.read - {CPU_FILE})}
    found |= {_MODULES, FileContent(cmake_presets.FILE)}
    if trace.programs:
        found |= {SourceNames(), *access_times.file_names(" ".join(trace.programs))}
    if succeeded:
        reply = file_api.Reply.load(tree.folder)
        tools = [
            path for name, path in reply.cache().items() if _TOOLS.fullmatch(name) and os.path.isabs(path)
        ]
        found |= inputs_at([*reply.cmake_inputs(), *tools])
    if CPU_FILE in trace.read or (
        succeeded and re.search(r"-m(arch|cpu|tune)=native", files.read_text(tree.folder / "build.ninja"))
    ):
        found.add(CpuFeatures())
    looked_for = (search.path + search.pattern for search in own_searches)
    if any(".git" in path.split("/") for path in looked_for) and not tree.fingerprints.snapshot.no_git:
        tree.events.warn(
            "CMake looks for .git, which its copy of the sources lacks, so a version stamp may be missing. "
            "Running git, without that test, gives the checkout's answer"
        )
    return found | access_times.named_variables(tree.project, found)


def _searches(tree: Tree, trace: Trace) -> Iterator[Search]:
    work = f"{tree.project.work.path}/"
    for folder, pattern in trace.lookups:
        # Most places of a search lie below a few folders that do not exist.
        while not (folder.startswith(work) or os.path.isdir(folder)):
            folder, pattern = os.path.dirname(folder), glob.escape(os.path.basename(folder))
        if pattern and (place := tree.fingerprints.input_at(os.path.join(folder, ""))):
            yield Search(place.path, pattern)
