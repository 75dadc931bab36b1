"""Moves the large libraries that a source includes after some code of its own into its header.

The source's text says which to try. The preprocessor says whether they read the same up there, as they
would not if a macro of the project's sets them up.
"""

import functools
import os
import re
from collections.abc import Iterator

from buildkit.accelerate.draft import cpp_text, opening
from buildkit.accelerate.draft.opening import Opening, Place, Step
from buildkit.base import digests, files
from buildkit.shim import inputs
from buildkit.shim.task import Task
from buildkit.shim.toolchain import Job

WORTH_MOVING = 1 << 20  # Bytes of headers that the opening lacks.
# With its continued lines. No pragma but these few changes a macro or what is included.
DIRECTIVE = re.compile(
    rb"^[ \t]*#[ \t]*(?!pragma\s+(?:unroll|nounroll|clang loop))(\w+)((?:\\[ \t]*\r?\n|/\*(?s:.*?)\*/|.)*)",
    re.MULTILINE,
)
FILE_MARKER = re.compile(rb'^# \d+ "(.*)".*\n', re.MULTILINE)


class LateLibraries:
    """The large libraries that a source includes after its opening."""

    def __init__(self, task: Task, start: Opening) -> None:
        self._task, self._start = task, start
        # The directives of each file of the project that the source may include.
        self._directives: dict[str, list[re.Match[bytes]]] = {}
        # The files among those that name a kernel, as the compiler spells their paths.
        self.with_kernels: list[str] = []
        self._is_understood = True
        known = {step.text for step in start.steps}
        found = {step.text: step for step in self._includes(task.command.source, (), is_certain=True)}
        late = [step for text, step in found.items() if text not in known and self._is_understood]
        texts = [step.text.hex() for step in late]
        key = digests.of_values("late", start.text.hex(), texts, task.toolchain.folders)
        large = task.cache.remember(key, lambda: self._large(late)) if late else []
        self._steps = [late[index] for index in large]

    def opening_for(self, options: Job, language: Job) -> Opening:
        """The opening for a pass with these options, with the late libraries if they can be moved."""
        if not self._steps:
            return self._start
        moved = self._start._replace(steps=[*self._start.steps, *self._steps])
        is_same = functools.partial(self._reads_the_same, [*options, *language], moved)
        return moved if self._task.cache.remember(self._key(options), is_same) else self._start

    def give_up(self, options: Job) -> None:
        """Leaves the libraries where they are: they may need the project's code, which only compiling them shows."""
        self._task.cache.set_fact(self._key(options), False)

    def _key(self, options: Job) -> str:
        said = [(path, [each[0].hex() for each in found]) for path, found in self._directives.items()]
        moved = [step.text.hex() for step in self._steps]
        return digests.of_values("movable", self._task.toolchain.digest(), options, said, moved)

    def _includes(self, path: str, outer: tuple[Place, ...], *, is_certain: bool) -> Iterator[Step]:
        """The libraries that this file and the project's headers below it include under no condition."""
        content = files.read(path).removeprefix(cpp_text.BOM)
        directives = self._directives[self._task.command.absolute(path)] = list(DIRECTIVE.finditer(content))
        if b"__global__" in content and ";" not in path:
            self.with_kernels.append(path)
        is_guard: list[bool] = []
        for directive, following in zip(directives, [*directives[1:], None], strict=False):
            word, rest = directive.groups()
            if word.startswith(b"if"):
                is_named_next = bool(following and following[2].split() == rest.split())
                is_guard.append(word == b"ifndef" and is_named_next)
            elif word == b"endif":
                del is_guard[-1:]
            elif word.startswith((b"include", b"import")):
                name = opening.included_name(directive)
                self._is_understood &= name is not None
                stack = (*outer, Place(path, content.count(b"\n", 0, directive.start()) + 1))
                is_included = is_certain and all(is_guard)
                if header := opening.project_header(self._task, directive, path):
                    if self._task.command.absolute(header) not in self._directives:
                        yield from self._includes(header, stack, is_certain=is_included)
                elif name and is_included:
                    yield Step("late", stack, *directive.span(), b"#include %s\n" % name)

    def _large(self, late: list[Step]) -> list[int]:
        cwd, folders = self._task.command.cwd, self._task.toolchain.folders
        present, large = dict(inputs.included(self._start.text, cwd, folders)), []
        for index, step in enumerate(late):
            added = dict(inputs.included(step.text, cwd, folders, but=present))
            if sum(added.values()) >= WORTH_MOVING:
                present |= added
                large.append(index)
        return large

    def _reads_the_same(self, argv: Job, moved: Opening) -> bool:
        steps = [functools.partial(self._text_by_file, argv, each) for each in (self._start, moved)]
        before, after = self._task.processes.together(steps)
        return bool(before) and before == after

    def _text_by_file(self, argv: Job, start: Opening) -> dict[bytes, list[bytes]]:
        """What each file gives when the source is preprocessed after this opening. Empty if that fails."""
        task = self._task
        first, output = task.new_temporary(".h"), task.new_temporary(".i")
        files.write(first, start.without_guards().text)
        action = ["-E", "-w", "-include", first, "-o", output]
        if task.processes.run([*argv, *action, task.command.source]).code:
            return {}
        _, *parts = FILE_MARKER.split(files.read(output))
        found: dict[bytes, list[bytes]] = {}
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            if words := text.split():
                found.setdefault(os.path.normpath(name), []).extend(words)
        return found
