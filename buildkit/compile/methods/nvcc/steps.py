"""The steps that nvcc lists for a source, and how one of them is run."""

import os
import re
import shlex
from typing import Literal, NamedTuple

from buildkit.base import digests, files
from buildkit.compile.methods import made_once
from buildkit.compile.methods.api import Declined, Failed, Task
from buildkit.compile.toolchain import value, without_threads

Kind = Literal["preprocess", "cudafe++", "cicc", "ptxas", "fatbinary", "host"]

UNKNOWN = "nvcc runs steps that buildkit does not know"
# The folder of one compile's steps. Its name reaches only line markers and debug info.
FOLDER = re.compile(rb'[^"\s=]*/nvcc-[0-9a-f]{12}')


class Step(NamedTuple):
    kind: Kind
    argv: list[str]
    # What nvcc sets for all of its steps, as NAME=VALUE.
    variables: list[str]

    def value(self, option: str) -> str:
        return value(self.argv, option)

    def replacing(self, old: str, new: str) -> "Step":
        return self._replace(argv=[new if word == old else word for word in self.argv])

    def run(self, task: Task, *more: str) -> bytes:
        """Returns its messages."""
        done = task.processes.run(["env", *self.variables, *self.argv, *more])
        if done.code:
            raise Failed(*done)
        return done.stderr

    def run_unless_known(self, task: Task, reads: list[str], writes: list[str]) -> bytes:
        """For a step that has no other inputs than its arguments and `reads`."""
        argv = without_folder(os.fsencode(repr(self.argv[1:])))
        contents = [digests.of_bytes(without_folder(files.read(path))) for path in reads]
        key = digests.of_values(task.toolchain.digest(), self.kind, digests.of_bytes(argv), contents)
        entry = made_once.get(task, key, lambda: made_once.pack([self.run(task), *map(files.read, writes)]))
        stderr, *written = made_once.unpack(entry)
        for path, content in zip(writes, written, strict=True):
            files.write(path, content)
        return stderr


def without_folder(text: bytes) -> bytes:
    if b"/nvcc-" not in text:
        return text
    return b"\n".join(FOLDER.sub(b"", line) if b"/nvcc-" in line else line for line in text.split(b"\n"))


def listed(task: Task) -> tuple[list[Step], bytes]:
    """In nvcc's order, and what nvcc itself has to say."""
    command = task.command
    os.mkdir(folder := task.temporary(f"nvcc-{os.urandom(6).hex()}"))
    flags = without_threads(command.flags)
    keeping = ["--dryrun", "--keep", "--keep-dir", command.portable(folder)]
    code, listing = task.processes.ask(
        [
            command.compiler,
            *task.toolchain.extra,
            *flags,
            *keeping,
            "-o",
            command.output,
            "-c",
            command.source,
        ]
    )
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
    """nvcc hands the line to a shell. One in which the shell would do more than split it is not replayed."""
    line = line.replace('"$CICC_PATH/', f'"{variables.get("CICC_PATH")}/', 1)
    if re.search(r"[$`]", line) or re.search(
        r"[<>|&;*?~(){}\[\]#]", re.sub(r'"(\\.|[^"\\])*"|\\.', "", line)
    ):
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
