"""One of clang's -cc1 passes over the source, replayed on top of its precompiled header."""

import itertools
import os
import re

from buildkit.compile import depfile, diagnostics, files, headers, inputs, preamble, vtables
from buildkit.compile.headers import Header
from buildkit.compile.processes import Reader
from buildkit.compile.task import Task
from buildkit.compile.toolchain import Job, without

WORTH_PRECOMPILING = 1 << 20  # Bytes of headers.
MODULES_ON = re.compile(r"-std=(c|gnu)\+\+2\w")
OUTPUTS = {"-emit-obj": 0, "-emit-llvm-bc": 0, "-o": 1, "-dependency-file": 1, "-fcuda-include-gpubinary": 1}


def value(job: Job, option: str) -> str:
    return job[job.index(option) + 1]


class Pass:
    def __init__(self, task: Task, job: Job) -> None:
        self.task = task
        self.action = "-emit-obj" if "-emit-obj" in job else "-emit-llvm-bc"
        self.options = without(job[:-3], OUTPUTS)
        self.language = job[-2]
        self.stderr = b""
        self.listed: list[str] = []
        # A header holds absolute paths. This gives __FILE__ the relative ones of a plain compile.
        self._front = [*self.options, f"-fmacro-prefix-map={os.getcwd()}/="]
        if any(MODULES_ON.fullmatch(word) for word in job):
            # With modules on, clang takes a __host__ and a __device__ overload in a header for one function.
            self._front.append("-fno-cxx-modules")
        self._header = self._precompile()

    def emit(self, output: str, *action: str, read: Reader | None = None) -> None:
        """Compiles the source. The messages of the latest call stand for the pass."""
        header, listing = self._header, self.task.temporary(os.urandom(6).hex() + ".d")
        argv = [*self._front, *action, "-dependency-file", listing, "-o", output]
        if header:
            argv += ["-include-pch", header.path + headers.SUFFIX, f"-preamble-bytes={header.end},1"]
        argv += ["-x", self.language, self.task.command.source]
        done = self.task.processes.run(argv, read=read, public=not self.task.eager)
        self.stderr = diagnostics.check(self.task, done, header.stderr if header else b"")
        listed = (path for path in depfile.read(listing) if not headers.is_ours(self.task, path))
        self.listed = [*listed, *(header.listed if header else ())]

    def _precompile(self) -> Header | None:
        task = self.task
        base = without(
            [word for word in self._front if not word.startswith("-cuid=")], {"-main-file-name": 1}
        )
        # Without timestamps, a header that was touched is still known to be included already.
        base += ["-emit-pch", "-fno-pch-timestamp"]

        def is_early(layer: preamble.Layer) -> bool:
            # The project's own templates must wait for overloads that the source declares later.
            return not (layer.in_project or "-include" in task.command.flags)

        def recipe(layer: preamble.Layer, before: Header | None, path: str, listing: str) -> Job:
            chain = ["-include-pch", before.path + headers.SUFFIX] if before else []
            early = ["-fpch-instantiate-templates"] if is_early(layer) else []
            return [*base, *chain, *early, "-dependency-file", listing, "-x", self.language, path]

        header = None
        for layer in worthwhile_layers(task, self.options):
            if not (made := headers.precompile(task, layer, header, base, recipe)):
                break
            header = vtables.add_layer(task, made, base, recipe) if is_early(layer) else made
        return header


def worthwhile_layers(task: Task, job: Job) -> list[preamble.Layer]:
    command, folders = task.command, task.toolchain.folders
    own_folder = os.path.dirname(command.source) or "."
    layers = preamble.layers(command, files.read(command.source), folders, own_folder)
    forced = (f'#include "{name}"\n' for option, name in itertools.pairwise(job) if option == "-include")
    text = os.fsencode("".join(forced)) + b"".join(layer.text for layer in layers)
    heavy = task.eager or inputs.weigh(text, command.cwd, folders, WORTH_PRECOMPILING) >= WORTH_PRECOMPILING
    return layers if heavy else []
