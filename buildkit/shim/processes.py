"""Starts compilers within a budget of processes that all running shims share."""

import contextlib
import fcntl
import functools
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from subprocess import DEVNULL, PIPE, STDOUT
from typing import NamedTuple, TypeVar

from buildkit.base import reaper
from buildkit.shim import receipt

Value = TypeVar("Value")

Reader = Callable[[Iterator[bytes]], None]

BLOCK_BYTES = 1 << 20
# Compilers grow their heap by the gigabyte. In steps of 32 MB, on large pages, they run a little faster.
LARGE_PAGES = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432"
POLL_SECONDS = 0.01
KILLED = 128 + signal.SIGKILL  # Most often for want of memory, which a second try would not mend.


class Stopped(Exception):
    """The compile has failed elsewhere, so this process was not started or not finished."""


class JobResult(NamedTuple):
    code: int
    stderr: bytes


class Processes:
    def __init__(self, folder: str, jobs: int, temporary: str) -> None:
        self.jobs = max(1, jobs)
        self.folder, self.temporary = folder, temporary
        self._slots = os.path.join(folder, "slots")
        # The compiler may be a link to ccache, which must not answer a second time.
        self.environment = {**os.environ, "TMPDIR": temporary, "CCACHE_DISABLE": "1", "PWD": os.getcwd()}
        self.environment.setdefault("GLIBC_TUNABLES", LARGE_PAGES)
        self.environment.pop("CCACHE_NODISABLE", None)
        self._children: set[subprocess.Popen[bytes]] = set()
        self._guard = threading.Lock()
        self.is_stopped = False
        self._threads_with_a_core: set[int] = set()

    def ask(self, argv: list[str]) -> tuple[int, str]:
        """A quick question to a tool, outside the budget: its exit code, and both streams as text."""
        english = {**self.environment, "LC_ALL": "C"}
        done = subprocess.run(argv, env=english, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT)
        return done.returncode, os.fsdecode(done.stdout)

    def run(self, argv: list[str], *, read: Reader | None = None, public: bool = False) -> JobResult:
        """Runs a process on one of the budget's cores. `read` is given its standard output in blocks, as it comes.

        If the process is `public`, its errors are the user's own, and the driver may show them before it ends.
        """
        name = f"{receipt.PUBLIC_LOG if public else 'stderr-'}{threading.get_ident()}"
        with self.core(), open(os.path.join(self.temporary, name), "w+b") as log:
            with self._guard:
                if self.is_stopped:
                    raise Stopped
                stdout = PIPE if read else None
                child = subprocess.Popen(argv, env=self.environment, stdout=stdout, stderr=log)
                self._children.add(child)
            try:
                if read and child.stdout:
                    with contextlib.suppress(OSError):  # A larger pipe only saves waiting.
                        fcntl.fcntl(child.stdout, fcntl.F_SETPIPE_SZ, BLOCK_BYTES)
                    read(iter(functools.partial(child.stdout.read, BLOCK_BYTES // 4), b""))
                child.wait()
            finally:
                with self._guard, child:
                    child.terminate()
                    self._children.discard(child)
            log.seek(0)
            stderr = log.read()
            log.truncate(0)
        if self.is_stopped:
            raise Stopped
        if child.returncode < 0:
            number = -child.returncode
            cause = f"{signal.strsignal(number)} (signal {number})"
            line = f"{os.path.basename(argv[0])}: error: unable to execute command: {cause}\n"
            return JobResult(128 + number, stderr + os.fsencode(line))
        return JobResult(child.returncode, stderr)

    def together(self, steps: Sequence[Callable[[], Value]]) -> list[Value]:
        """Runs the steps side by side. The first to fail stops all processes, and its error is raised."""
        results: dict[int, Value] = {}
        errors: list[BaseException] = []

        def attempt(index: int) -> None:
            try:
                results[index] = steps[index]()
            except BaseException as error:
                errors.append(error)
                self._stop()

        threads = [threading.Thread(target=attempt, args=[index]) for index in range(len(steps))]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except BaseException:
            self._stop()
            raise
        if errors:
            raise min(errors, key=lambda error: isinstance(error, Stopped))
        return [results[index] for index in range(len(steps))]

    def alone(self, name: str) -> contextlib.AbstractContextManager[bool]:
        """Waits while another compile of this work dir is doing the work of that name."""
        return self._lock_one_of([name])

    @contextlib.contextmanager
    def core(self, unless: Callable[[], bool] = lambda: False) -> Iterator[bool]:
        """Waits for one of the budget's cores, for all that this thread runs in the block.

        Gives False, and no core, if `unless` is true while none is free.
        Whoever has a core must wait for nothing but its process, so that waiting cannot deadlock.
        """
        thread = threading.get_ident()
        if thread in self._threads_with_a_core:
            yield True
            return
        with self._lock_one_of([str(number) for number in range(self.jobs)], unless) as has_core:
            try:
                self._threads_with_a_core.update([thread] * has_core)
                yield has_core
            finally:
                self._threads_with_a_core.discard(thread)

    def resume(self) -> None:
        """Lets processes start again, after a failure has stopped them all."""
        self.is_stopped = False

    def _stop(self) -> None:
        with self._guard:
            self.is_stopped = True
            # GCC's driver does not pass the signal on.
            helpers = reaper.children({child.pid for child in self._children if child.returncode is None})
            for child in self._children:
                child.terminate()
            for helper in helpers:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(helper, signal.SIGTERM)

    @contextlib.contextmanager
    def _lock_one_of(self, names: list[str], unless: Callable[[], bool] = lambda: False) -> Iterator[bool]:
        os.makedirs(self._slots, exist_ok=True)
        while not self.is_stopped:
            for name in names:
                with open(os.path.join(self._slots, name), "ab") as slot:
                    try:
                        fcntl.flock(slot, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        continue
                    yield True
                    return
            if unless():
                yield False
                return
            time.sleep(POLL_SECONDS)
        raise Stopped
