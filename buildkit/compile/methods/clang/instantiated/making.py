"""Finishes a header that clang has precompiled with its templates instantiated."""

import itertools
import os
import re

from buildkit.base import files
from buildkit.compile.methods.api import Task
from buildkit.compile.methods.clang.instantiated import bitstream, friends, libraries, macros
from buildkit.compile.methods.precompiled import headers
from buildkit.compile.toolchain import Job

PRECOMPILE = ["-fpch-instantiate-templates", "-emit-pch", "-fno-pch-timestamp"]
FIRST_PART, SECOND_TEXT = ".first", ".second"
SUFFIXES = (FIRST_PART, SECOND_TEXT, libraries.SUFFIX, libraries.MACROS_SUFFIX)
# Clang leaves virtual members for later, but instantiates those of a header below along with any template.
ANY_TEMPLATE = b"""template <class> void buildkit_virtual_members() {}
inline void buildkit_use_virtual_members() { buildkit_virtual_members<int>(); }
"""
# Each HIP pass would load all these functions, for messages that the header does not hold.
TO_CHECK_AT_THE_END = b"DECLS_TO_CHECK_FOR_DEFERRED_DIAGS"
INITIALISERS = re.compile(rb"^@llvm.global_ctors = .*", re.MULTILINE)
OWN_INITIALISER = re.compile(rb"@(?!llvm\.|_GLOBAL__|__hip_module_ctor)")


def finish(
    task: Task, options: Job, language: Job, path: str, preprocessed: bytes, texts: list[bytes]
) -> str:
    """Why no source may use the header at `path`, if so. Otherwise this leaves beside it what the checks need."""
    text = libraries.MARKER.sub(b"\n", preprocessed)
    if name := friends.defined_by_instantiating(text):
        return f"instantiating one of them defines {os.fsdecode(name)}"
    os.rename(path + headers.SUFFIX, path + FIRST_PART)
    files.write(path + SECOND_TEXT, ANY_TEMPLATE)
    second = ["-include-pch", path + FIRST_PART, *language, path + SECOND_TEXT, "-o", path + headers.SUFFIX]
    if any(task.processes.run([*options, *PRECOMPILE, *second])):
        return "their virtual members draw a message"
    for part in (FIRST_PART, headers.SUFFIX):
        bitstream.hide(path + part, TO_CHECK_AT_THE_END)
    empty = [*options, "-include-pch", path + headers.SUFFIX, *language, os.devnull]
    output = task.new_temporary(".ll")
    if task.processes.run([*empty, "-w", "-emit-llvm", "-disable-llvm-passes", "-o", output]).code:
        return "they do not compile by themselves"
    if any(map(OWN_INITIALISER.search, INITIALISERS.findall(files.read(output)))):
        return "their variables could be initialised in another order"
    libraries.save(path + libraries.SUFFIX, libraries.names_in(text))
    given = (
        os.fsencode("#define " + value.replace("=", " ", 1))
        for flag, value in itertools.pairwise(options)
        if flag == "-D"
    )
    defined = macros.definitions(
        [*given, *(macros.SPLICE.sub(b"", each) for each in (files.read(path), *texts))]
    )
    libraries.save(path + libraries.MACROS_SUFFIX, macros.summary(defined))
    return ""
