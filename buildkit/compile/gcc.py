"""Compiles a C++ source with GCC on top of a precompiled header.

GCC cannot skip a preamble, so it is given a copy of the source in which one #include stands for it.
"""

import os
import re

from buildkit.compile import depfile, diagnostics, files, headers, inputs, plain, preamble
from buildkit.compile.preamble import Layer
from buildkit.compile.task import Declined, Made, Task
from buildkit.compile.toolchain import Job

WORTH_PRECOMPILING = 8 << 20  # Bytes of headers: more than the standard library, less than torch.
TIED_TO_THE_SOURCE = re.compile(rb"#\s*(?:include|embed)\w*\s*[^<\s\w]|#\s*include\s+\w|__TIMESTAMP__")


def worthwhile_layer(task: Task) -> Layer | None:
    """GCC loads one header only. If the libraries alone are enough, the project's headers stay out."""
    command, folders = task.command, task.toolchain.folders
    source, text = files.read(command.source), b""
    if {"-include", "-imacros"}.intersection(command.flags):
        return None
    for layer in preamble.layers(command, source, folders, os.path.dirname(command.source)):
        text += layer.text
        rest = source[layer.end :]
        movable = not TIED_TO_THE_SOURCE.search(rest) and not preamble.TIED_TO_THE_SOURCE.search(rest)
        if movable and (
            task.eager or inputs.weigh(text, command.cwd, folders, WORTH_PRECOMPILING) >= WORTH_PRECOMPILING
        ):
            return layer._replace(text=text)
    return None


def compile(task: Task) -> Made:
    """GCC takes longer to write a header than to compile, so it waits for an edit that would gain."""
    command, layer = task.command, worthwhile_layer(task)
    if not layer:
        return plain.compile(task)
    # The last map that matches wins. This one gives __FILE__ the relative paths of a plain compile.
    base = [command.compiler, *task.toolchain.extra, *command.flags, f"-ffile-prefix-map={os.getcwd()}/="]

    def recipe(_layer: Layer, _before: headers.Header | None, path: str, listing: str) -> Job:
        return [*base, "-MD", "-MF", listing, "-c", "-x", "c++-header", path]

    key = files.key("compiled before", task.toolchain.digest(), command.cwd, base, layer.text.hex())
    before = task.cache.fact(key)
    repeated = task.eager or (before is not None and inputs.have_digests(before))
    header = headers.precompile(task, layer, None, base, recipe if repeated else None)
    if not header or header.stderr:
        made = plain.compile(task)
        own = (
            path for path in made.inputs.reads if layer.in_project and files.is_inside(path, command.work_dir)
        )
        source = command.absolute(command.source)
        task.cache.set_fact(key, {path: made.inputs.reads[path] for path in own if path != source})
        return made
    return _compile_copy(task, base, header)


def _compile_copy(task: Task, base: Job, header: headers.Header) -> Made:
    command = task.command
    folder, listing = task.temporary("copy"), task.temporary("copy.d")
    os.makedirs(folder, exist_ok=True)
    copy, source = os.path.join(folder, os.path.basename(command.source)), files.read(command.source)
    start = b'#include "%s"\n' % os.fsencode(header.path) + preamble.line_marker(command, source, header.end)
    files.write(copy, start + source[header.end :])
    argv = [*base, f"-ffile-prefix-map={copy}={command.source}", "-Winvalid-pch", "-MD", "-MF", listing]
    done = task.processes.run([*argv, "-o", command.output, "-c", copy], public=not task.eager)
    if diagnostics.INCLUDED in done.stderr or os.fsencode(folder) in done.stderr:
        # GCC's precompiled headers forget `#pragma GCC diagnostic`, and who included what.
        raise Declined(f"GCC has a message about a header of {os.path.basename(command.source)}")
    stderr = diagnostics.check(task, done)
    listed = [path for path in depfile.read(listing) if path != copy and not headers.is_ours(task, path)]
    found = inputs.scan(command, [command.source, *listed, *header.listed], task.toolchain.folders)
    return Made("exact", stderr, found)
