"""One compile as every method sees it, and what a method gives back."""

import os
import struct
from dataclasses import dataclass, field

from buildkit.compile.cache import Cache
from buildkit.compile.command import Command
from buildkit.compile.inputs import Inputs
from buildkit.compile.processes import Processes
from buildkit.compile.receipt import Method
from buildkit.compile.settings import Settings
from buildkit.compile.toolchain import Toolchain

# What our readers raise on output of a form that they do not expect, such as a fork may give.
MISREAD = (LookupError, ValueError, struct.error)


@dataclass(frozen=True)
class Task:
    settings: Settings
    command: Command
    toolchain: Toolchain
    processes: Processes
    cache: Cache
    started_ns: int
    eager: bool = False  # Precompile and split however small the source is, as the proof needs.

    def temporary(self, name: str) -> str:
        return os.path.join(self.processes.temporary, name)


@dataclass(frozen=True)
class Made:
    """An object that is now at the command's output."""

    method: Method
    stderr: bytes
    inputs: Inputs
    notes: list[str] = field(default_factory=list)


class Declined(Exception):
    """Why a faster way does not apply. A slower one follows."""


class Failed(Exception):
    """The compiler refused the source."""

    def __init__(self, code: int, stderr: bytes) -> None:
        self.code = code
        self.stderr = stderr
