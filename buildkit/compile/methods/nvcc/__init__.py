"""Runs nvcc's own steps side by side, and leaves out each one whose input is not new."""

import functools
from collections.abc import Callable

from buildkit.base import digests, files
from buildkit.compile import depfile
from buildkit.compile.methods.api import Declined, Failed, Made, Task
from buildkit.compile.methods.nvcc import host, steps
from buildkit.compile.methods.nvcc.steps import Step

MODULE_ID, MAKES_MODULE_ID = "--module_id_file_name", "--gen_module_id_file"


def takes(task: Task) -> bool:
    toolchain = task.toolchain
    return toolchain.family == "nvcc" and any(job[0].endswith("cicc") for job in toolchain.jobs)


def compile(task: Task) -> Made:
    found, remarks = steps.listed(task)
    *early, packer, last = found
    makers = [step for step in early if MAKES_MODULE_ID in step.argv]
    if (packer.kind, last.kind, len(makers)) != ("fatbinary", "host", 1):
        raise Declined(steps.UNKNOWN)
    host.require_known(task, last)
    run = _Run(task, early)
    run.front_ends(makers[0])
    (embedded,) = (word.partition("=")[2] for word in packer.argv if word.startswith("--embedded-fatbin="))
    half = host.Half(task, last, embedded)
    task.processes.together([*run.assemblers(), half.start_early])
    if run.done.keys() != set(range(len(early))):
        raise Declined(steps.UNKNOWN)
    stderr = remarks + b"".join(run.done[number] for number in range(len(early))) + packer.run(task)
    return Made("exact", stderr + half.finish(), run.listed, [])


class _Run:
    def __init__(self, task: Task, listed: list[Step]) -> None:
        self._task, self._steps = task, listed
        # The messages of each step that has run, by its number.
        self.done: dict[int, bytes] = {}
        self.listed: list[str] = []

    def front_ends(self, maker: Step) -> None:
        """The others need the module id that `maker` writes, so they start on that of the last compile."""
        task, path = self._task, maker.value(MODULE_ID)
        others = [step for step in self._steps if step.kind in ("cudafe++", "cicc") and step != maker]
        key = digests.of_values("module id", task.command.cwd, task.command.output)
        guess, was_right = task.cache.fact(key) or ("", True)

        def on(module_id: str) -> list[Callable[[], None]]:
            files.write(path + ".given", module_id)
            return [functools.partial(self._front_end, step, path + ".given") for step in others]

        first = functools.partial(self._front_end, maker, path)
        # A source with no external symbol gets a new id every time.
        is_guessing = bool(guess and was_right)
        early = on(guess) if is_guessing else [functools.partial(self._preprocess, step) for step in others]
        failures: dict[int, Failed] = {}

        def deferring(number: int) -> None:
            try:
                early[number]()
            except Failed as failure:
                failures[number] = failure

        # nvcc reports the failure of its earliest step, whichever ends first here.
        task.processes.together(
            [first, *(functools.partial(deferring, number) for number in range(len(early)))]
        )
        if failures:
            raise failures[min(failures)]
        module_id = files.read_text(path)
        task.cache.set_fact(key, [module_id, guess in ("", module_id)])
        if not (is_guessing and module_id == guess):
            task.processes.together(on(module_id))

    def _preprocess(self, front_end: Step) -> str:
        """Returns the file that `front_end` parses."""
        (step,) = (
            each for each in self._steps if each.kind == "preprocess" and each.argv[-1] in front_end.argv
        )
        if (number := self._steps.index(step)) not in self.done:
            self.done[number] = step.run(self._task, "-MD", "-MF", listing := self._task.new_temporary(".d"))
            self.listed.extend(depfile.read(listing))
        return step.argv[-1]

    def _front_end(self, step: Step, module_id: str) -> None:
        """With the step that makes its input."""
        reads, writes = [self._preprocess(step)], list[str]()
        (writes if MAKES_MODULE_ID in step.argv else reads).append(module_id)
        if step.kind == "cicc":
            writes += [step.value("--stub_file_name"), step.value("-o")]
        else:
            writes += [step.value("--gen_c_file_name")]
        given = step.replacing(step.value(MODULE_ID), module_id)
        self.done[self._steps.index(step)] = given.run_unless_known(self._task, reads, writes)

    def assemblers(self) -> list[Callable[[], None]]:
        outputs = [step.value("-o") for step in self._steps if step.kind == "cicc"]
        return [
            functools.partial(self._assemble, step, ptx)
            for ptx in outputs
            for step in self._steps
            if step.kind == "ptxas" and ptx in step.argv
        ]

    def _assemble(self, step: Step, ptx: str) -> None:
        if "--generate-line-info" in step.argv:  # That holds each source's size and time.
            stderr = step.run(self._task)
        else:
            stderr = step.run_unless_known(self._task, [ptx], [step.value("-o")])
        self.done[self._steps.index(step)] = stderr
