"""Drafts a CUDA source with only the wanted kernel instances."""

import dataclasses
import re

from buildkit.accelerate import nvcc
from buildkit.accelerate.draft import instances
from buildkit.base import files
from buildkit.shim.processes import KILLED
from buildkit.shim.task import Compiled, Declined, Failed, Task

# What is left of an instance that is not wanted. It brings its name into the PTX, as an array of bytes.
_LEFT_OUT = b'asm volatile("// buildkit left out %0" :: "l"(__PRETTY_FUNCTION__));'
_ENTRY = re.compile(rb"(\.entry ([\w$]+)\([^{;]*\n\{\n)(.*?\n)(?=\}\n)", re.DOTALL)
_ARRAY = re.compile(rb"^\.global \.align 1 \.b8 ([\w$]+)\[\d+\] = \{([\d, ]+)\};\n", re.MULTILINE)
_ADDRESS = re.compile(rb"mov\.[bu]64\s+%rd\d+, ([\w$]+);")


def takes(task: Task) -> bool:
    return task.settings.instances is not None and nvcc.takes(task)


def compile(task: Task) -> Compiled:
    if task.is_sample:
        return nvcc.compile(task)
    outcomes: list[instances.Outcome] = []
    has_host = task.settings.needs_host

    def run_front_end(given: nvcc.FrontEnd) -> bytes:
        return (
            _generate_wanted(task, outcomes, given) if given.step.kind == "cicc" else _split_host(task, given)
        )

    try:
        compiled = nvcc.compile_with(task, run_front_end, has_host=has_host)
    except Failed as failure:
        if failure.code == KILLED:
            raise
        # The source's own text decides whose error that is.
        raise Declined("it does not compile without them") from None
    return dataclasses.replace(compiled, method="draft", part=instances.part_of(outcomes, has_host=has_host))


def _split_host(task: Task, cudafe: nvcc.FrontEnd) -> bytes:
    """Runs cudafe++ without the kernels' bodies, so that most edits of one leave its input as it was."""
    quiet = cudafe.step._replace(
        argv=[cudafe.step.argv[0], "-w", *cudafe.step.argv[1:]]
    )  # Much is unused now. cicc has the warnings.
    return _run_on(task, cudafe._replace(step=quiet), instances.without_bodies(files.read(cudafe.reads[0])))


def _generate_wanted(task: Task, outcomes: list[instances.Outcome], cicc: nvcc.FrontEnd) -> bytes:
    """Runs cicc on the text with its kernels' bodies guarded, and returns its messages."""
    first_line, _, rest = files.read(cicc.reads[0]).partition(b"\n")
    rest, messages = instances.guarded(rest, _LEFT_OUT, is_preprocessed=True), list[bytes]()

    def front_end(declarations: bytes) -> instances.Outcome:
        messages.append(_run_on(task, cicc, b"\n".join([first_line, declarations, rest])))
        return _emptied(cicc.step.value("-o"))

    wanted = set(task.settings.instances or ())
    outcomes.append(instances.compile_wanted(task, cicc.step.value("-arch"), wanted, front_end))
    return instances.unguarded(messages[-1])


def _run_on(task: Task, given: nvcc.FrontEnd, text: bytes) -> bytes:
    source, *others = given.reads
    files.write(edited := f"{source}.draft.ii", text)
    return given._replace(step=given.step.replacing(source, edited), reads=[edited, *others]).run(task)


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
