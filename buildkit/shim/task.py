"""One compile as every method sees it, what a method offers, and what it gives back."""

import os
import struct
from dataclasses import dataclass, field
from typing import Protocol

from buildkit.base.elf import Malformed
from buildkit.shim.cache import Cache
from buildkit.shim.command import Command
from buildkit.shim.inputs import Reads
from buildkit.shim.processes import Processes
from buildkit.shim.receipt import MethodName, Part
from buildkit.shim.settings import Settings
from buildkit.shim.toolchain import Compiler, Job

# What our readers raise on output of a form that they do not expect, such as a fork may give.
MISREAD = (LookupError, ValueError, struct.error, Malformed)


@dataclass(frozen=True)
class Task:
    """One compile, with all that a method needs for it."""

    settings: Settings
    command: Command
    toolchain: Compiler
    processes: Processes
    cache: Cache
    started_ns: int
    # A self-test's source: small as it is, it takes every shortcut, and its errors are not the user's.
    is_sample: bool = False

    @property
    def is_draft(self) -> bool:
        return self.command.absolute(self.command.output) in self.settings.drafts

    @property
    def may_be_accelerated(self) -> bool:
        """Whether a build offers this source to the accelerator, whose methods are all for device code."""
        is_device_code = self.toolchain.family == "nvcc" or self.toolchain.language in ("hip", "cuda")
        return self.settings.accelerate != "off" and is_device_code

    @property
    def declared(self) -> list[str]:
        """The files that the project says the object depends on."""
        paths = self.settings.declared.get(self.command.absolute(self.command.output), [])
        return [path for path in paths if os.path.isfile(path)]

    def run(self, argv: Job, *, public: bool = False) -> bytes:
        """Runs a job whose failure is the compile's, and returns its messages."""
        done = self.processes.run(argv, public=public)
        if done.code:
            raise Failed(*done)
        return done.stderr

    def temporary(self, name: str) -> str:
        return os.path.join(self.processes.temporary, name)

    def new_temporary(self, suffix: str = "") -> str:
        return self.temporary(os.urandom(6).hex() + suffix)


@dataclass(frozen=True)
class Compiled:
    """An object that is now at the command's output."""

    method: MethodName
    stderr: bytes
    # The files that the compiler listed, or None if it gave no list, and the passes that it listed them for.
    listed: list[str] | None
    listed_passes: list[Job]
    notes: list[str] = field(default_factory=list)
    # What is known of the listed files already: those in a draft's header, none of which embeds another.
    scanned: Reads = field(default_factory=Reads)
    part: Part | None = None


class Method(Protocol):
    """A module that makes objects in one way. It neither records inputs nor knows of ccache."""

    def takes(self, task: Task) -> bool:
        """Whether this is its kind of compile, and there is something to gain."""

    def compile(self, task: Task) -> Compiled:
        """Makes the object. Declined leaves it to a slower method; Failed blames the source."""


class Declined(Exception):
    """Why a faster way does not apply. A slower one follows."""


class Failed(Exception):
    """The compiler refused the source."""

    def __init__(self, code: int, stderr: bytes) -> None:
        self.code, self.stderr = code, stderr
