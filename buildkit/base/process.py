"""The one way in which buildkit starts a process: quiet, and never outliving buildkit."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from typing import IO, NamedTuple

from buildkit.base import reaper
from buildkit.base.errors import Failure, UsageError

Command = Sequence[str | Path]
Env = Mapping[str, str] | None
Stream = int | IO[str] | IO[bytes] | None

_reapers: list["subprocess.Popen[bytes]"] = []


class Finished(NamedTuple):
    command: str
    code: int
    stdout: str
    stderr: str

    def check(self, kind: str, hint: str = "") -> "Finished":
        """Raises a failure with the command and its output, if it failed."""
        if self.code:
            output = (self.stdout + self.stderr).strip()
            raise Failure(kind, f"`{self.command}` {describe_exit(self.code)}:\n{output}", hint)
        return self


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with {code}"
    name = next((f" ({each.name})" for each in signal.Signals if each == -code), "")
    return f"was killed by signal {-code}{name}"


def quote(command: Command) -> str:
    return shlex.join(map(str, command))


# Reads `+ID` and `-ID` lines, and has the sessions ended that are open when the pipe closes. Python starts only then.
_WATCHER = """open=" "
while read -r line; do
  case $line in
    +*) open="$open${line#+} " ;;
    *) case $open in *" ${line#-} "*) open="${open%% ${line#-} *} ${open#* ${line#-} }" ;; esac ;;
  esac
done
[ "$open" = " " ] || exec "$@" $open"""


@contextlib.contextmanager
def supervised(*locks: int) -> Iterator[None]:
    """If buildkit is killed in this block, the processes that it started in it are killed too.

    The reaper inherits `locks`, so the next run waits until the last compiler is gone.
    """
    command = ["/bin/sh", "-c", _WATCHER, "reaper", sys.executable, "-I", "-S", reaper.__file__]
    watcher = subprocess.Popen(
        command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, bufsize=0, pass_fds=locks, start_new_session=True
    )
    _reapers.append(watcher)
    try:
        yield
    finally:
        _reapers.remove(watcher)
        watcher.communicate()


@contextlib.contextmanager
def started(
    command: Command,
    *,
    cwd: Path | None = None,
    env: Env = None,
    stdin: Stream = DEVNULL,
    stdout: Stream = PIPE,
    stderr: Stream = PIPE,
    grace: float = 0.5,
    lasting: bool = False,
) -> Iterator["subprocess.Popen[str]"]:
    """A process for the length of the block. Unless it ended well, all that it started is then ended.

    A `lasting` one may outlive the innermost `supervised` block, so the outermost watches over it.
    So may one that another thread starts.
    """
    try:
        child = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            encoding="utf-8",
            errors="surrogateescape",
            start_new_session=True,
        )
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        message = f"cannot run {command[0]}: {error.strerror} ({error.filename})"
        raise UsageError("missing-tool", message, "Install it, or correct its path.") from error
    lasting = lasting or threading.current_thread() is not threading.main_thread()
    watcher = _reapers[0 if lasting else -1].stdin if _reapers else None
    with child:
        try:
            if watcher:
                os.write(watcher.fileno(), b"+%d\n" % child.pid)
            yield child
        finally:
            if child.poll() != 0:
                reaper.end_session(child.pid, grace)
            if watcher:
                os.write(watcher.fileno(), b"-%d\n" % child.pid)


def run(
    command: Command,
    *,
    cwd: Path | None = None,
    env: Env = None,
    input: str = "",
    timeout: float | None = None,
) -> Finished:
    with started(command, cwd=cwd, env=env, stdin=PIPE) as child:
        try:
            stdout, stderr = child.communicate(input, timeout)
        except subprocess.TimeoutExpired:
            message = f"`{quote(command)}` gave no answer in {timeout:g} s"
            raise Failure("timeout", message, "Run it by hand to see where it hangs.") from None
    return Finished(quote(command), child.returncode, stdout, stderr)


def stream(
    command: Command, on_line: Callable[[str], None], *, cwd: Path | None = None, env: Env = None
) -> Finished:
    """Like `run`, with both streams merged into `stdout` and shown to `on_line` as they come."""
    lines = []
    with started(command, cwd=cwd, env=env, stderr=STDOUT) as child:
        assert child.stdout
        for line in child.stdout:
            lines.append(line)
            on_line(line.rstrip("\n"))
        child.wait()
    return Finished(quote(command), child.returncode, "".join(lines), "")
