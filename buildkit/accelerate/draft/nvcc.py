"""Drafts a CUDA source with only the wanted kernel instances, and reuses host code that an edit cannot reach."""

import contextlib
import dataclasses
import functools
import json
import os
import re
from collections.abc import Callable

from buildkit.accelerate import nvcc
from buildkit.accelerate.draft import cpp_text, instances, parking, preprocessing
from buildkit.accelerate.draft.nvcc_host import HostSource
from buildkit.accelerate.draft.preprocessing import Text
from buildkit.base import digests, files
from buildkit.shim import inputs, version
from buildkit.shim.processes import KILLED
from buildkit.shim.task import Compiled, Declined, Failed, Task

_ENTRY = re.compile(rb"(\.entry ([\w$]+)\([^{;]*\n\{\n)(.*?\n)(?=\}\n)", re.DOTALL)
_ARRAY = re.compile(rb"^\.global \.align 1 \.b8 ([\w$]+)\[\d+\] = \{([\d, ]+)\};\n", re.MULTILINE)
_ADDRESS = re.compile(rb"mov\.[bu]64\s+%rd\d+, ([\w$]+);")
# Room to grow: a later fat binary that fits in this one's place needs no link.
_FAT_BINARY_STEP = 128 << 10


def takes(task: Task) -> bool:
    return task.settings.instances is not None and nvcc.takes(task)


def compile(task: Task) -> Compiled:
    if task.is_sample:
        return nvcc.compile(task)
    steps = _DraftSteps(task, nvcc.plan_steps(task))
    try:
        compiled = nvcc.compile_with(steps)
    except Failed as failure:
        if failure.code == KILLED:
            raise
        # The source's own text decides whose error that is.
        raise Declined("it does not compile without them") from None
    finally:
        steps.host_source.finish_the_guess()
    part = instances.part_of(steps.outcomes, has_host=steps.has_host)._replace(line_lags=steps.line_lags)
    scanned = inputs.joined(text.header.scanned() for text in steps.texts.values() if text.header)
    return dataclasses.replace(compiled, method="draft", part=part, scanned=scanned)


def precompile(task: Task) -> None:
    """Drafts a source that holds a launched kernel, and keeps only what the next draft of it will reuse."""
    built = files.read(task.command.output)
    if any(os.fsencode(symbol) in built for symbol in task.settings.launched):
        elsewhere = dataclasses.replace(task.command, output=task.temporary("ahead.o"))
        ahead = dataclasses.replace(task, command=elsewhere)
        with contextlib.suppress(Failed):
            nvcc.compile_with(_DraftSteps(ahead, nvcc.plan_steps(ahead), is_ahead=True))


class _DraftSteps(nvcc.Steps):
    fat_binary_step = _FAT_BINARY_STEP

    def __init__(self, task: Task, plan: nvcc.Plan, *, is_ahead: bool = False) -> None:
        super().__init__(task, plan)
        self._is_ahead = is_ahead  # Whether this only gets ready for the next save.
        self.has_host = task.settings.needs_host
        # By the path at which nvcc would have it.
        self.texts: dict[str, Text] = {}
        self.outcomes: list[instances.Outcome] = []
        self.line_lags: list[int] = []
        self.host_source = HostSource(task, plan.host_compiler, plan.host_source)
        # By their names, the files that cicc has written for the host to include.
        self._stubs: dict[str, bytes] = {}

    def preprocess(self, step: nvcc.Step, reader: nvcc.Step) -> tuple[bytes, list[str]]:
        text = preprocessing.run(self.task, step, is_for_host=reader.kind != "cicc")
        self.texts[step.argv[-1]] = text
        return os.fsencode(text.header.stderr if text.header else ""), text.listed

    def run_front_end(self, given: nvcc.FrontEnd) -> bytes:
        text = self.texts[given.reads[0]]
        if given.step.kind == "cicc":
            return self._generate_wanted(given, text)
        self._split_host(given, text)
        if self._is_ahead:  # Now, while cicc runs.
            self.host_source.precompile()
        elif self.has_host and self.task.settings.parking:
            self.host_source.start_on_a_guess()
        return b""

    def host_assembly(self, frame: bytes) -> tuple[bytes, bytes]:
        return self.host_source.assembly(self._stubs | {os.path.basename(self.plan.fat_binary): frame})

    def _split_host(self, cudafe: nvcc.FrontEnd, text: Text) -> None:
        """Runs cudafe++, unless only code for the device has changed, and with it the numbers of lines."""
        # Much is unused without the kernels' bodies. cicc has the warnings.
        program, *words = cudafe.step.argv
        quiet = cudafe._replace(step=cudafe.step._replace(argv=[program, "-w", *words]))
        numbers, lines = lines_of(instances.without_device_code(text.unnumbered))

        def run() -> bytes:
            # What the key leaves out must not reach the host's code.
            rest = instances.with_device_code_trapped(text.rest) if lines else text.rest
            parking.run(self.task, quiet, text._replace(rest=rest))
            return json.dumps(numbers).encode()

        then = json.loads(self._unless_known(quiet, text, lines or text.rest, run))
        self.line_lags = sorted({old - new for old, new in zip(then, numbers, strict=True)})

    def _generate_wanted(self, cicc: nvcc.FrontEnd, text: Text) -> bytes:
        """Runs cicc for the wanted instances, and returns its messages."""
        messages = []

        def front_end(declarations: bytes) -> instances.Outcome:
            declared = text._replace(declarations=declarations)
            run = functools.partial(parking.run, self.task, cicc, declared)
            messages.append(self._unless_known(cicc, declared, text.rest, run))
            return _emptied(cicc.step.value("-o"))

        wanted = set(self.task.settings.instances or ())
        self.outcomes.append(instances.compile_wanted(self.task, cicc.step.value("-arch"), wanted, front_end))
        stub = cicc.step.value("--stub_file_name")
        self._stubs[os.path.basename(stub)] = files.read(stub)
        return instances.unguarded(messages[-1])

    def _unless_known(self, given: nvcc.FrontEnd, text: Text, rest: bytes, run: Callable[[], bytes]) -> bytes:
        """Calls `run`, unless it has been called for the text's opening and this much of its `rest` before."""
        if self._is_ahead:  # Its result may be in the cache, and the next edit's is not.
            parking.prepare(self.task, given, text)
        read = [text.opening_digest(), digests.of_bytes(rest), *map(digests.of_file, given.reads[1:])]
        return given.step.unless_known(self.task, [version.draft_digest(), *read], given.writes, run)


def lines_of(preprocessed: bytes) -> tuple[list[int], bytes]:
    """The lines that are not blank: the number of each in its source, and all of their text."""
    numbers, lines, number = [], [], 1
    for line in preprocessed.split(b"\n"):
        if marker := cpp_text.MARKER.match(line):
            number = int(marker[1])
            continue
        if line.strip():
            numbers.append(number)
            lines.append(line)
        number += 1
    # In these, a blank line is data.
    raw_strings = (found[0] for found in re.finditer(cpp_text.RAW_STRING, preprocessed))
    return numbers, b"\n".join([*lines, *raw_strings])


def _emptied(path: str) -> instances.Outcome:
    """Reads the names of the instances that were left out of a file of PTX, and takes the names out of it."""
    text, outcome, names = files.read(path), instances.Outcome([], {}), set[bytes]()
    arrays = dict(_ARRAY.findall(text))

    def entry(found: re.Match[bytes]) -> bytes:
        heading, symbol, body = found.groups()
        if b"// buildkit left out" not in body:
            outcome.compiled.append(symbol.decode())
            return found[0]
        (name,) = _ADDRESS.findall(body)
        names.add(name)
        outcome.left_out[symbol.decode()] = bytes(map(int, arrays[name].split(b","))).rstrip(b"\0").decode()
        return heading + b"\tret;\n"

    text = _ENTRY.sub(entry, text)
    files.write(path, _ARRAY.sub(lambda array: b"" if array[1] in names else array[0], text))
    return outcome
