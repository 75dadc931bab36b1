"""Confirms the pinned build while `watch` is idle, in a process of low priority that gives way to all else."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

from buildkit.base import process
from buildkit.base.errors import BuildkitError
from buildkit.base.events import Events
from buildkit.project.config import as_words
from buildkit.project.resolve import Request
from buildkit.session import Session, is_awaited

_POLL_S = 0.02
# For it to end its compilers and remove their files.
_GRACE_S = 5.0
# Not -m, which would put the checkout on the import path. The command unblocks SIGTERM once it can end quietly.
_START = """
import os, signal, sys
os.nice(19)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
sys.path[:] = {!r}
from buildkit.cli import main
main()
"""


def confirm(request: Request, names: Sequence[str], events: Events, saved: Callable[[], object]) -> bool:
    """Returns once that is done or something is `saved`: whether an object was found to differ."""
    with contextlib.suppress(BuildkitError, OSError):
        session = Session.open(request, Events())
        pinned = session.pinned()
        targets = (
            [each for name, each in pinned.targets.items() if name in (names or pinned.targets)]
            if pinned
            else []
        )
        if not (unchecked := session.confirmations.unchecked(targets)):
            return False
        command = _command(request, names)
        while not saved():
            if is_awaited(session.project):
                time.sleep(_POLL_S)
            elif _run(command, lambda: saved() or is_awaited(session.project)):
                break
            else:
                events.say("confirm", "gave way; what is confirmed so far is kept")
        return any(map(Session.open(request, Events()).confirmations.difference, unchecked))
    # The next rebuild meets the same error, and reports it.
    return False


def _command(request: Request, names: Sequence[str]) -> list[str]:
    config = [f"--config={request.config_file}"] if request.config_file else []
    return [
        sys.executable,
        "-c",
        _START.format(sys.path),
        *config,
        "audit",
        "--background",
        *as_words(request.flags),
        "--",
        *names,
    ]


def _run(command: list[str], must_give_way: Callable[[], object]) -> bool:
    """Whether it ran to its end. It says for itself what it finds."""
    with (
        process.supervised(),
        process.started(command, stdout=subprocess.DEVNULL, stderr=None, grace=_GRACE_S) as child,
    ):
        while child.poll() is None:
            if must_give_way():
                return False
            time.sleep(_POLL_S)
    return True
