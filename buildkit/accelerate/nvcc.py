"""Runs nvcc's own steps side by side, and leaves out each one whose input is not new."""

import functools
import os
import re
import shlex
from collections.abc import Callable
from typing import Literal, NamedTuple

from buildkit.accelerate import flags, parts
from buildkit.base import digests, files
from buildkit.shim import depfile
from buildkit.shim.task import Compiled, Declined, Failed, Task
from buildkit.shim.toolchain import value, without_threads

Kind = Literal["preprocess", "cudafe++", "cicc", "ptxas", "fatbinary", "host"]

UNKNOWN = "nvcc runs steps that buildkit does not know"
# The folder of one compile's steps. Its name reaches only line markers and debug info.
_FOLDER = re.compile(rb'[^"\s=]*/nvcc-[0-9a-f]{12}')

# In the C file that holds the fat binary, and in the host's source that includes it.
DATA = re.compile(rb'(?:^"\.quad [0-9a-fx, ]+\\n"\n)+', re.MULTILINE)
SIZE = re.compile(rb"(?<=unsigned long long fatbinData\[)\d+")
PLACEHOLDER = b".quad the_fat_binary_comes_later"
STUB_START = re.compile(rb'^# 1 "[^"\n]*\.cudafe1\.stub\.c"', re.MULTILINE)
TEMPORARY_NAME = re.compile(rb"\b__T\d+\b")

MODULE_ID, MAKES_MODULE_ID = "--module_id_file_name", "--gen_module_id_file"
EMBEDDED = "--embedded-fatbin="


def takes(task: Task) -> bool:
    toolchain = task.toolchain
    return toolchain.family == "nvcc" and any(job[0].endswith("cicc") for job in toolchain.jobs)


def compile(task: Task) -> Compiled:
    return compile_with(Steps(task, plan_steps(task)))


class Steps:
    """Runs the steps that read the source. A draft overrides how."""

    # Without the host's code, the output is a bare fat binary.
    has_host = True
    # The fat binary is padded to a multiple of so many bytes.
    fat_binary_step = 1

    def __init__(self, task: Task, plan: "Plan") -> None:
        self.task, self.plan = task, plan

    def preprocess(self, step: "Step", reader: "Step") -> tuple[bytes, list[str]]:
        """Preprocesses the source for the front end `reader`. Returns the messages, and the files that were read."""
        listing = self.task.new_temporary(".d")
        return step.run(self.task, "-MD", "-MF", listing), depfile.read(listing)

    def run_front_end(self, given: "FrontEnd") -> bytes:
        return given.step.run_unless_known(self.task, given.reads, given.writes)

    def host_assembly(self, frame: bytes) -> tuple[bytes, bytes]:
        """The host's assembly and messages. Its key is its preprocessed text, which lacks kernels' bodies."""
        task, compiler, source = self.task, self.plan.host_compiler, self.plan.host_source
        path = task.new_temporary()
        compiler.run(task, "-E", "-w", source, "-o", path)
        text = without_folder(files.read(path))
        found = STUB_START.search(text)
        start = found.start() if found else len(text)
        digest = digests.of_bytes(text[:start] + renumbered(text[start:]))
        compile_to = functools.partial(compiler.run, task, "-S", source, "-o")
        return assembly_unless_known(task, compiler, digest, compile_to)


def compile_with(steps: Steps) -> Compiled:
    task, plan = steps.task, steps.plan
    device, host = _DeviceHalf(steps), _HostHalf(steps)
    device.front_ends()
    beside = [host.start_early] if steps.has_host else []
    task.processes.together([*device.assemblers(), *beside])
    stderr = plan.remarks + device.messages()
    if steps.has_host:
        stderr += plan.packer.run(task) + host.finish()
    else:
        words = [word for word in plan.packer.argv if not word.startswith(("--create=", EMBEDDED))]
        stderr += plan.packer._replace(argv=words).run(task, f"--create={task.command.output}")
    return Compiled("exact", stderr, device.listed, [])


class Step(NamedTuple):
    """A command that nvcc lists for a source."""

    kind: Kind
    argv: list[str]
    # What nvcc sets for all of its steps, as NAME=VALUE.
    variables: list[str]

    def value(self, option: str) -> str:
        return value(self.argv, option)

    def command(self, *more: str) -> list[str]:
        return ["env", *self.variables, *self.argv, *more]

    def run(self, task: Task, *more: str) -> bytes:
        """Runs the step, and returns its messages."""
        return task.run(self.command(*more))

    def run_unless_known(self, task: Task, reads: list[str], writes: list[str]) -> bytes:
        """Runs the step or restores what it `writes`. It must have no other inputs than its arguments and `reads`."""
        contents = [digests.of_bytes(without_folder(files.read(path))) for path in reads]
        return self.unless_known(task, contents, writes, lambda: self.run(task))

    def unless_known(self, task: Task, read: list[str], writes: list[str], run: Callable[[], bytes]) -> bytes:
        """Gives what `run` has returned and written for the same arguments, and the same digests of what is `read`."""
        argv = without_folder(os.fsencode(repr(self.argv[1:])))
        key = digests.of_values(task.toolchain.digest(), self.kind, digests.of_bytes(argv), read)
        stderr, *outputs = parts.get(task, key, lambda: [run(), *map(files.read, writes)])
        for path, content in zip(writes, outputs, strict=True):
            files.write(path, content)
        return stderr


class FrontEnd(NamedTuple):
    """A run of cudafe++ or cicc. The first file that it reads is the preprocessed source."""

    step: Step
    reads: list[str]
    writes: list[str]


class Plan(NamedTuple):
    """The steps that nvcc lists for a source, by their parts in the compile."""

    early: list[Step]  # All that come before the fat binary is packed.
    packer: Step
    fat_binary: str  # The C file that the packer writes.
    host_compiler: Step  # Without its action and its files.
    host_source: str
    remarks: bytes  # What nvcc itself has to say.


def plan_steps(task: Task) -> Plan:
    (*early, packer, host), remarks = _listed_steps(task)
    makers = [step for step in early if MAKES_MODULE_ID in step.argv]
    if (packer.kind, host.kind, len(makers)) != ("fatbinary", "host", 1):
        raise Declined(UNKNOWN)
    if not any(os.path.basename(path) == "cc1plus" for path in task.toolchain.reads):
        raise Declined("nvcc's host compiler is not GCC")
    *options, source, _, _ = (word for word in host.argv if word != "-c")
    flags.require_only_known(options[1:])
    (fat_binary,) = (word.removeprefix(EMBEDDED) for word in packer.argv if word.startswith(EMBEDDED))
    return Plan(early, packer, fat_binary, host._replace(argv=options), source, remarks)


def without_folder(text: bytes) -> bytes:
    """The text without the folder of this compile's steps, which has another name each time."""
    if b"/nvcc-" not in text:
        return text
    return b"\n".join(_FOLDER.sub(b"", line) if b"/nvcc-" in line else line for line in text.split(b"\n"))


def _listed_steps(task: Task) -> tuple[list[Step], bytes]:
    """The steps in nvcc's order, and what nvcc itself has to say."""
    command = task.command
    folder = task.temporary(f"nvcc-{os.urandom(6).hex()}")
    os.mkdir(folder)
    argv = [command.compiler, *task.toolchain.extra, *without_threads(command.flags)]
    keeping = ["--dryrun", "--keep", "--keep-dir", command.portable(folder)]
    code, listing = task.processes.ask([*argv, *keeping, "-o", command.output, "-c", command.source])
    if code:
        raise Declined(UNKNOWN)
    variables: dict[str, str] = {}
    steps, remarks = [], ""
    for line in listing.splitlines(keepends=True):
        if not line.startswith("#$ "):
            remarks += line
        elif assignment := re.fullmatch(r"#\$ (\w+)=(.*)\n", line):
            variables[assignment[1]] = assignment[2]
        elif not line.startswith("#$ rm "):
            argv = _words(line[3:], variables)
            steps.append(Step(_kind(argv), argv, [f"{name}={text}" for name, text in variables.items()]))
    return steps, os.fsencode(remarks)


def _words(line: str, variables: dict[str, str]) -> list[str]:
    """Splits a line that nvcc would hand to a shell. Declines one with which the shell would do more."""
    line = line.replace('"$CICC_PATH/', f'"{variables.get("CICC_PATH")}/', 1)
    unquoted = re.sub(r'"(\\.|[^"\\])*"|\\.', "", line)
    if re.search(r"[$`]", line) or re.search(r"[<>|&;*?~(){}\[\]#]", unquoted):
        raise Declined("a flag holds text that nvcc's shell would expand")
    return shlex.split(line)


def _kind(argv: list[str]) -> Kind:
    tools: tuple[Kind, ...] = ("cudafe++", "cicc", "ptxas", "fatbinary")
    for tool in tools:
        if os.path.basename(argv[0]) == tool:
            return tool
    if "-E" in argv and argv[-1].endswith(".ii"):
        return "preprocess"
    if "-c" in argv and argv[-3].endswith(".cudafe1.cpp"):
        return "host"
    raise Declined(UNKNOWN)


class _DeviceHalf:
    """Runs the steps that come before the fat binary is packed."""

    def __init__(self, how: Steps) -> None:
        self._task, self._steps, self._how = how.task, how.plan.early, how
        # The messages of each step that has run, by its number.
        self._done: dict[int, bytes] = {}
        self.listed: list[str] = []

    def front_ends(self) -> None:
        """Runs all front ends. One writes the module id that the others need, so they start on the last compile's."""
        (maker,) = (step for step in self._steps if MAKES_MODULE_ID in step.argv)
        task, path = self._task, maker.value(MODULE_ID)
        others = [step for step in self._steps if step.kind in ("cudafe++", "cicc") and step != maker]
        key = digests.of_values("module id", task.command.cwd, task.command.source)
        guess, was_right = task.cache.fact(key) or ("", True)

        def on(module_id: str) -> list[Callable[[], None]]:
            files.write(path + ".given", module_id)
            return [functools.partial(self._front_end, step, path + ".given") for step in others]

        first = functools.partial(self._front_end, maker, path)
        # A source with no external symbol gets a new id every time.
        is_guessing = bool(guess and was_right)
        early = on(guess) if is_guessing else [functools.partial(self._preprocess, step) for step in others]
        # nvcc reports the failure of its earliest step, whichever ends first here.
        deferred = [functools.partial(_failure_of, each) for each in early]
        failures: list[Failed | None] = task.processes.together([first, *deferred])
        if failure := next(filter(None, failures), None):
            raise failure
        module_id = files.read_text(path)
        task.cache.set_fact(key, [module_id, guess in ("", module_id)])
        if not (is_guessing and module_id == guess):
            task.processes.together(on(module_id))

    def _preprocess(self, front_end: Step) -> str:
        """Makes the file that `front_end` parses, once, and returns its path."""
        preprocessors = (each for each in self._steps if each.kind == "preprocess")
        (step,) = (each for each in preprocessors if each.argv[-1] in front_end.argv)
        number = self._steps.index(step)
        if number not in self._done:
            self._done[number], listed = self._how.preprocess(step, front_end)
            self.listed += listed
        return step.argv[-1]

    def _front_end(self, step: Step, module_id: str) -> None:
        """Runs a front end, after the step that makes its input."""
        reads, writes = [self._preprocess(step)], list[str]()
        (writes if MAKES_MODULE_ID in step.argv else reads).append(module_id)
        if step.kind == "cicc":
            writes += [step.value("--stub_file_name"), step.value("-o")]
        else:
            writes += [step.value("--gen_c_file_name")]
        argv = [module_id if word == step.value(MODULE_ID) else word for word in step.argv]
        given = FrontEnd(step._replace(argv=argv), reads, writes)
        self._done[self._steps.index(step)] = self._how.run_front_end(given)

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
        self._done[self._steps.index(step)] = stderr

    def messages(self) -> bytes:
        """What the steps have said, in nvcc's order. Declines if one of them was not run."""
        if len(self._done) != len(self._steps):
            raise Declined(UNKNOWN)
        return b"".join(self._done[number] for number in sorted(self._done))


def _failure_of(run: Callable[[], object]) -> Failed | None:
    try:
        run()
    except Failed as failure:
        return failure
    return None


class _HostHalf:
    """Compiles the host's half of a source, unless only the fat binary in it is new.

    It includes the fat binary as a C file, which is data in a frame. The frame seldom changes.
    """

    def __init__(self, how: Steps) -> None:
        self._task, self._fat_binary, self._how = how.task, how.plan.fat_binary, how
        self._key = digests.of_values("frame", how.task.toolchain.digest(), how.task.command.flags)
        self._compiled: dict[bytes, tuple[bytes, bytes]] = {}

    def start_early(self) -> None:
        """Compiles on the frame of the last compile, while the device code is still being assembled."""
        if frame := self._task.cache.get("facts", self._key):
            self._compile(frame)

    def finish(self) -> bytes:
        """Writes the object with the real fat binary, and returns the messages."""
        task, text = self._task, files.read(self._fat_binary)
        blocks = DATA.findall(text)
        if len(blocks) != 1:
            raise Declined("nvcc embeds the fat binary in a way that buildkit does not know")
        frame = SIZE.sub(b"", text.replace(blocks[0], b'"%s\\n"\n' % PLACEHOLDER))
        assembly, stderr = self._compile(frame)
        if assembly.count(PLACEHOLDER) != 1:
            raise Declined("the host compiler does not embed the fat binary as it is")
        task.cache.put("facts", self._key, frame)
        data = blocks[0].replace(b'\\n"', b"").replace(b'"', b"")
        if padding := -8 * data.count(b"0x") % self._how.fat_binary_step:
            data += b".zero %d\n" % padding
        path = task.new_temporary(".s")
        files.write(path, assembly.replace(PLACEHOLDER, data))
        compiler = self._how.plan.host_compiler
        return stderr + compiler.run(task, "-c", "-x", "assembler", path, "-o", task.command.output)

    def _compile(self, frame: bytes) -> tuple[bytes, bytes]:
        if frame not in self._compiled:
            files.write(self._fat_binary, frame)
            self._compiled[frame] = self._how.host_assembly(frame)
        return self._compiled[frame]


def assembly_unless_known(
    task: Task, compiler: Step, digest: str, compile_to: Callable[[str], bytes]
) -> tuple[bytes, bytes]:
    """The assembly and the messages of the host's source with this digest."""
    path = task.new_temporary()
    key = digests.of_values(task.toolchain.digest(), task.command.cwd, compiler.argv[1:], digest)
    if known := task.cache.get("objects", key):
        return known, b""
    stderr = compile_to(path)
    assembly = files.read(path)
    if not stderr:  # Messages quote the source.
        task.cache.put("objects", key, assembly)
    return assembly, stderr


def renumbered(stub: bytes) -> bytes:
    """Numbers the stub file's own names from 0: nvcc counts on from wherever the device code left off."""
    numbers: dict[bytes, int] = {}
    return TEMPORARY_NAME.sub(lambda name: b"__T%d" % numbers.setdefault(name[0], len(numbers)), stub)
