"""Work for the time between saves. It has a low priority, and gives way to a save or to another command."""

import contextlib
import functools
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Sequence

from buildkit.backends.api import BuildContext
from buildkit.backends.choose import backend_for
from buildkit.base import process
from buildkit.base.errors import BuildkitError
from buildkit.base.events import Events
from buildkit.model.project import Project
from buildkit.model.snapshot import Snapshot
from buildkit.project.config import as_words
from buildkit.project.fingerprints import Fingerprints
from buildkit.project.resolve import Request
from buildkit.session import Session, exclusive, is_awaited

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
    """Confirms the pinned build, until something is `saved`. Returns whether an object was found to differ."""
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
            elif _run(command, functools.partial(_must_give_way, session.project, saved)):
                break
            else:
                events.say("confirm", "gave way; what is confirmed so far is kept")
        return any(map(Session.open(request, Events()).confirmations.difference, unchecked))
    # The next rebuild meets the same error, and reports it.
    return False


def precompile(
    request: Request, names: list[str], but: Collection[str], events: Events, saved: Callable[[], object]
) -> set[str]:
    """Makes the headers for drafts of these targets, until something is `saved`. Returns the sources that are done."""
    done: set[str] = set()
    # The next draft meets the same error, and reports it.
    with contextlib.suppress(BuildkitError, OSError):
        has_given_way = True
        while has_given_way and not saved():
            with exclusive(request, Events(), patient=True) as session:
                project, before = session.project, len(done)
                # Nothing of the checkout is asked about.
                fingerprints = Fingerprints(project, Snapshot({}, None), session.digests)
                backend = backend_for(
                    BuildContext(project, fingerprints, session.digests, Events(), draft=True)
                )
                must_stop = functools.partial(_must_give_way, project, saved)
                done.update(backend.precompile(names, {*but, *done}, must_stop))
                has_given_way = must_stop()
            if len(done) > before and not has_given_way:
                events.say("watch", "the headers for drafts are ready")
            while is_awaited(project) and not saved():
                time.sleep(_POLL_S)
    return done


def _must_give_way(project: Project, saved: Callable[[], object]) -> bool:
    return bool(saved()) or is_awaited(project)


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
