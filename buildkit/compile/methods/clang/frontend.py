"""One of clang's -cc1 passes over the whole source, run as the driver would run it."""

import threading

from buildkit.compile import depfile, diagnostics, inputs
from buildkit.compile.methods.api import Task
from buildkit.compile.processes import JobResult, Reader
from buildkit.compile.toolchain import PASS_OUTPUTS, Job, listing_to, value, without


class Pass:
    def __init__(self, task: Task, job: Job) -> None:
        self.task, self.job = task, job
        self.action = [word for word in job if word in ("-emit-obj", "-emit-llvm-bc", "-emit-llvm-uselists")]
        self.output = value(job, "-o")
        embedding = "-fembed-offload-object="
        self.options = [word for word in without(job[:-3], PASS_OUTPUTS) if not word.startswith(embedding)]
        self.stderr = b""
        self.listed: list[str] = []
        self.scanned = inputs.Reads()
        self.notes: list[str] = []
        self.front_end_done = threading.Event()

    def emit(self, output: str, *action: str, read: Reader | None = None) -> None:
        """Compiles the source. The messages of the latest call stand for the pass."""
        listing = self.task.new_temporary(".d")
        done = self.run(self.options, [*action, *listing_to(listing), "-o", output], read)
        self.stderr = diagnostics.check(self.task, done)
        self.listed = depfile.read(listing)

    def run(
        self, options: Job, action: Job, read: Reader | None = None, *, is_public: bool = True
    ) -> JobResult:
        if "-disable-llvm-passes" in action:  # It frees memory for a back end that will not run.
            options = without(options, {"-clear-ast-before-backend": 0})
        argv = [*options, *action, *self.job[-3:]]
        return self.task.processes.run(argv, read=read, public=is_public and not self.task.is_sample)

    def read_ahead(self) -> None:
        inputs.read_ahead(self.task.command, (path for path in self.listed if path not in self.scanned.reads))

    def accepts(self, messages: bytes) -> bool:
        """Whether code that a back end made from this pass's IR counts, although it came with these messages.

        IR has none of the source's pragmas, which may turn a message into an error or silence it.
        """
        return not messages
