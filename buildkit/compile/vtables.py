"""Precompiles the virtual members of a library's templates, which clang leaves to every source.

For torch they take as long as all the rest of a pass's front end. Clang instantiates those that a
precompiled header owes along with the first template in a header on top of it.
"""

import os
import re

from buildkit.compile import files, headers, inputs
from buildkit.compile.headers import Header
from buildkit.compile.preamble import Layer
from buildkit.compile.task import Task
from buildkit.compile.toolchain import Job

WORTHWHILE = 1000  # Headers: more than the HIP runtime and the standard library, fewer than torch.
TEXT = b"""namespace buildkit_vtables {
template <class T> void instantiate() {}
inline void use() { instantiate<void>(); }
}
"""
# Clang forgets that the layer has instantiated a member, and would accept this without heeding it.
SPECIALISED_MEMBER = re.compile(rb"template\s*<\s*>[^{;]*::\s*(?:~?\s*\w+\s*\(|operator\b)")


def add_layer(task: Task, library: Header, identity: Job, recipe: headers.Recipe) -> Header:
    """`library` itself if there is little to gain, or if a member has to wait for the source."""
    refused = files.key("no vtable layer", library.path)
    small = len(library.listed) < WORTHWHILE and not task.eager
    if small or task.cache.fact(refused) or _specialises_a_member(task):
        return library
    made = headers.precompile(task, Layer(TEXT, library.end, in_project=False), library, identity, recipe)
    if made and made.stderr == library.stderr:
        return made
    task.cache.set_fact(refused, True)
    return library


def _specialises_a_member(task: Task) -> bool:
    command = task.command
    own = [folder for folder in task.toolchain.folders if files.is_inside(folder, command.work_dir)]
    source = files.read(command.source)
    texts = [source, *inputs.included(source, os.path.dirname(command.absolute(command.source)), own)]
    return any(map(SPECIALISED_MEMBER.search, texts))
