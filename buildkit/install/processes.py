"""What /proc says about live processes. Nothing here signals or stops one."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_DELETED = " (deleted)"
_LISTENING = "0A"
_TITLE_WIDTH = 60


class Mapping(NamedTuple):
    """The start of a mapped file."""

    start: int
    end: int
    inode: int
    path: str
    deleted: bool


class Process:
    """A process as /proc shows it. It may end at any time, and then maps nothing and holds nothing."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        status = self._read("stat").rpartition(")")[2].split()
        self.is_zombie = status[0] == "Z" and status[17] == "1"
        self.parent, self.session = int(status[1]), int(status[3])
        # The boot time in /proc/stat is rounded to seconds.
        booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        self.started = booted + int(status[19]) / os.sysconf("SC_CLK_TCK")
        # `comm` keeps only 15 characters of a title.
        self.command = self._read("cmdline").replace("\0", " ").strip()

    def __str__(self) -> str:
        words = self.command.split()
        # Programs and scripts are known by their names; their folders would fill the line.
        title = " ".join([*map(os.path.basename, words[:2]), *words[2:]])
        return f"pid {self.pid} ({title if len(title) <= _TITLE_WIDTH else title[: _TITLE_WIDTH - 1] + '…'})"

    @functools.cached_property
    def mappings(self) -> list[Mapping] | None:
        """The files that it maps; None if we may not look."""
        try:
            lines = self._read("maps").splitlines()
        except PermissionError:
            return None
        except OSError:
            return []
        found = []
        for span, _, offset, _, inode, *path in (line.split(None, 5) for line in lines):
            if path and path[0].startswith("/") and not int(offset, 16):
                start, end = (int(address, 16) for address in span.split("-"))
                name = path[0].removesuffix(_DELETED)
                found.append(Mapping(start, end, int(inode), name, name != path[0]))
        return found

    @functools.cached_property
    def open_files(self) -> set[str] | None:
        """The files that it has open; None if we may not read the links, even if their folder is listed."""
        try:
            with contextlib.suppress(FileNotFoundError):
                os.readlink(f"/proc/{self.pid}/exe")
            return set(filter(None, (self.link(f"fd/{fd}") for fd in os.listdir(f"/proc/{self.pid}/fd"))))
        except PermissionError:
            return None
        except OSError:
            return set()

    @property
    def variables(self) -> dict[str, str]:
        """The environment with which it started; empty if we may not look."""
        with contextlib.suppress(OSError):
            return dict(each.partition("=")[::2] for each in self._read("environ").split("\0") if "=" in each)
        return {}

    def link(self, name: str) -> str | None:
        try:
            return os.readlink(f"/proc/{self.pid}/{name}")
        except OSError:
            return None

    def shares(self, folder: str) -> bool:
        """Whether this path means our folder to it too, and not another container's."""
        if self.link("ns/mnt") in (None, os.readlink("/proc/self/ns/mnt")):
            return True
        try:
            return os.path.samefile(f"/proc/{self.pid}/root{folder}", folder)
        except OSError as error:
            return isinstance(error, PermissionError)

    def _read(self, name: str) -> str:
        with open(f"/proc/{self.pid}/{name}", "rb") as stream:
            return os.fsdecode(stream.read())


def each(pids: Iterable[int]) -> Iterator[Process]:
    """The processes of these ids that still live."""
    for pid in pids:
        with contextlib.suppress(OSError, IndexError):
            process = Process(pid)
            if not process.is_zombie:
                yield process


class ProcessTable:
    """All processes at one moment, but for this one."""

    def __init__(self) -> None:
        pids = (int(name) for name in os.listdir("/proc") if name.isdigit() and int(name) != os.getpid())
        self.by_pid = {process.pid: process for process in each(sorted(pids)) if process.command}

    def __iter__(self) -> Iterator[Process]:
        return iter(self.by_pid.values())

    def tree(self, root: Process) -> list[Process]:
        children = (process for process in self if process.parent == root.pid)
        return [root, *(process for child in children for process in self.tree(child))]

    def lineage(self, pid: int) -> Iterator[Process]:
        """A process and its ancestors."""
        while process := self.by_pid.get(pid):
            yield process
            pid = process.parent

    def holding(self, files: set[str]) -> list[Process]:
        return [process for process in self if files & (process.open_files or set())] if files else []


def listening(port: int | None = None) -> set[str]:
    """The listening TCP sockets, on one port or on all, as `open_files` names them.

    A service may share one socket among several processes.
    """
    sockets = set()
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}") as stream:
            for row in (re.split(r"[\s:]+", line.strip()) for line in stream if ":" in line):
                if row[5] == _LISTENING and port in (None, int(row[2], 16)):
                    sockets.add(f"socket:[{row[13]}]")
    return sockets
