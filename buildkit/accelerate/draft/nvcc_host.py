"""Compiles the host's half of a CUDA draft on a precompiled header of what cudafe++ wrote for its includes."""

import contextlib
import functools
import marshal
import os
import re
import threading

from buildkit.accelerate import nvcc
from buildkit.accelerate.draft import cpp_text, headers, idle_work
from buildkit.base import digests, files
from buildkit.shim.processes import Stopped
from buildkit.shim.task import Declined, Failed, Task

# By their names, the files that the source includes from its own folder: cicc's stubs, and the fat binary's frame.
Included = dict[str, bytes]


class HostSource:
    """Compiles to assembly the C++ that cudafe++ writes at `path`."""

    def __init__(self, task: Task, compiler: nvcc.Step, path: str) -> None:
        # A header forgets the pragmas that silence warnings about generated code. cicc has the user's.
        self._compiler = compiler._replace(argv=[*compiler.argv, "-w"])
        self._task, self._path = task, path
        self._last_included = digests.of_values("included", task.command.source, compiler.argv)
        self._guess: threading.Thread | None = None

    def precompile(self) -> None:
        """Makes the header for a later draft."""
        opening, _ = self._cut()

        def make(task: Task) -> None:
            with contextlib.suppress(Declined):
                headers.get(task, opening, self._recipe())

        idle_work.outlasting_a_save(self._task, make)

    def start_on_a_guess(self) -> None:
        """Starts to compile with the last draft's included files, which seldom change, and does not wait for cicc.

        If they have changed, the result has another key, and is not used.
        """

        def compile(included: Included) -> None:
            with contextlib.suppress(Failed, Stopped, OSError):
                self._assembly(included)

        if last := self._task.cache.get("facts", self._last_included):
            self._guess = threading.Thread(target=compile, args=[marshal.loads(last)])
            self._guess.start()

    def finish_the_guess(self) -> None:
        if self._guess:
            self._guess.join()

    def assembly(self, included: Included) -> tuple[bytes, bytes]:
        """Compiles with the files that are really included, and returns the assembly and the messages."""
        self.finish_the_guess()
        self._task.cache.put("facts", self._last_included, marshal.dumps(included))
        return self._assembly(included)

    def _assembly(self, included: Included) -> tuple[bytes, bytes]:
        texts = (nvcc.without_folder(cpp_text.MARKER.sub(b"", included[name])) for name in sorted(included))
        contents = [digests.of_bytes(nvcc.renumbered(text)) for text in texts]
        digest = digests.of_values(digests.of_file(self._path), contents)
        compile_to = functools.partial(self._compile, included)
        return nvcc.assembly_unless_known(self._task, self._compiler, digest, compile_to)

    def _compile(self, included: Included, output: str) -> bytes:
        """Compiles, on the header if that is ready, in a folder of its own: cicc may still write its stubs."""
        task, (opening, rest) = self._task, self._cut()
        header = headers.find(task, opening, self._recipe())
        # GCC names a function after the source.
        folder, name = task.new_temporary(), os.path.basename(self._path)
        for each, content in (included | {name: rest if header else opening + rest}).items():
            files.write(f"{folder}/{each}", content)
        first = ["-include", header.path] if header else []
        return self._compiler.run(task, *first, "-S", f"{folder}/{name}", "-o", output)

    def _cut(self) -> tuple[bytes, bytes]:
        """Cuts the text in two where the includes end and the source's own code starts."""
        text = files.read(self._path)
        own_line = rb'\n(?=# \d+ "%s"\n)' % re.escape(os.fsencode(self._task.command.source))
        found = re.search(own_line, text)
        start = found.end() if found else 0
        return text[:start], text[start:]

    def _recipe(self) -> headers.Recipe:
        return headers.Recipe(self._compiler.command("-c", "-x", "c++-header"))
