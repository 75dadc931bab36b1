"""Compiles the host's half of a CUDA draft on a precompiled header of what cudafe++ wrote for its includes."""

import contextlib
import os
import re

from buildkit.accelerate import nvcc
from buildkit.accelerate.draft import headers
from buildkit.base import files
from buildkit.shim.task import Declined, Task


class HostSource:
    """The C++ that cudafe++ has written at `path`, cut where the source's own code starts."""

    def __init__(self, task: Task, compiler: nvcc.Step, path: str) -> None:
        # A header forgets the pragmas that silence warnings about generated code. cicc has the user's.
        self._compiler = compiler._replace(argv=[*compiler.argv, "-w"])
        self._task, self._path = task, path

    def precompile(self) -> None:
        with contextlib.suppress(Declined):
            headers.get(self._task, self._cut()[0], self._recipe())

    def compile(self, assembly: str) -> bytes:
        """Uses the header if it is ready, and returns the messages."""
        opening, rest = self._cut()
        header = headers.find(self._task, opening, self._recipe())
        if not header:
            return self._compiler.run(self._task, "-S", self._path, "-o", assembly)
        # In its place: it includes files beside it, and GCC names a function after it.
        files.write(self._path, rest)
        try:
            return self._compiler.run(self._task, "-include", header.path, "-S", self._path, "-o", assembly)
        finally:
            files.write(self._path, opening + rest)

    def _cut(self) -> tuple[bytes, bytes]:
        text = files.read(self._path)
        own_line = rb'\n(?=# \d+ "%s"\n)' % re.escape(os.fsencode(self._task.command.source))
        found = re.search(own_line, text)
        start = found.end() if found else 0
        return text[:start], text[start:]

    def _recipe(self) -> headers.Recipe:
        command = ["env", *self._compiler.variables, *self._compiler.argv, "-c", "-x", "c++-header"]
        return headers.Recipe(command, lambda listing: ["-MD", "-MF", listing])
