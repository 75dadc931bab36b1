"""Runs a command of the user's in the foreground, where Ctrl-C is meant for it."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from buildkit.base import process, reaper

# For a server to stop its workers.
_GRACE_S = 30
_POLL_S = 0.05


class Ended(NamedTuple):
    # Negative for a signal.
    code: int
    was_interrupted: bool = False
    was_obsolete: bool = False


def run(
    command: Sequence[str], env: Mapping[str, str], stdout: int | None, is_obsolete: Callable[[], bool] | None
) -> Ended:
    """Runs it and ends what it leaves running. Ctrl-C is passed on, and a second one does not wait."""
    with (
        process.supervised(),
        process.started(command, env=env, stdin=None, stdout=stdout, stderr=None) as child,
    ):
        try:
            while is_obsolete and child.poll() is None:
                if is_obsolete():
                    return Ended(_interrupt(child), was_obsolete=True)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_S)
            return Ended(child.wait())
        except KeyboardInterrupt:
            return Ended(_interrupt(child), was_interrupted=True)
        finally:
            reaper.end_session(child.pid)


def _interrupt(child: "subprocess.Popen[str]") -> int:
    with contextlib.suppress(KeyboardInterrupt, subprocess.TimeoutExpired, ProcessLookupError):
        os.killpg(child.pid, signal.SIGINT)
        return child.wait(_GRACE_S)
    return -signal.SIGINT
