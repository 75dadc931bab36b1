"""What is left of a source after its precompiled opening: its own files, with every line where it was."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from buildkit.base import files
from buildkit.compile.draft.opening import Opening
from buildkit.compile.methods.api import Task


class Remainder(NamedTuple):
    remapped: dict[str, str]  # A file of the project, and the one that clang is to read in its place.
    steps: list[str]  # The small headers that stand for the opening's directives.

    @property
    def options(self) -> list[str]:
        return [word for pair in self.remapped.items() for word in ("-remap-file", ";".join(pair))]


def write(task: Task, opening: Opening, edit: Callable[[bytes], bytes]) -> Remainder:
    """Writes each file, as `edit` changes it.

    What the opening has done is skipped the first time only, so a file may be included again.
    """
    texts: dict[str, bytes] = defaultdict(bytes)
    positions: dict[str, int] = defaultdict(int)
    steps = []
    for number, step in enumerate(opening.steps):
        if step.kind in ("repeat", "late"):
            continue
        path, done = step.stack[-1].path, b"BUILDKIT_STEP_%d" % number
        content = opening.contents[path]
        original = content[step.start : step.end].removesuffix(b"\n") + b"\n"
        steps.append(task.new_temporary())
        lines = b'#include "%s"\n' % os.fsencode(steps[-1])
        if step.kind == "guard":
            macro = re.split(rb"\W+", original)[2]
            lines = b"#if !defined(%s) || !defined(%s)\n" % (macro, done) + lines
            files.write(steps[-1], b"#define %s\n#define %s\n" % (macro, done))
        else:
            files.write(steps[-1], b"#ifdef %s\n%s#endif\n#define %s\n" % (done, original, done))
        lines += b"\n" * (original.count(b"\n") - lines.count(b"\n"))
        texts[path] += content[positions[path] : step.start] + lines
        positions[path] = step.end
    remapped = {path: task.new_temporary() for path in texts}
    for path, text in texts.items():
        files.write(remapped[path], edit(text + opening.contents[path][positions[path] :]))
    return Remainder(remapped, steps)
