"""A step may learn that the plan rested on the wrong sources, or lacked its target. The rebuild then starts over."""

import contextlib
from collections.abc import Iterator, Sequence

from buildkit.backends.api import Backend
from buildkit.base.errors import BuildkitError, UsageError, some
from buildkit.project.fingerprints import Fingerprints
from buildkit.rebuild.options import Rebuilding
from buildkit.source import left_out
from buildkit.source.scan import Scan


class StartOver(Exception):
    def __init__(self, scan: Scan, targets: Sequence[str]) -> None:
        self.scan, self.targets = scan, targets


@contextlib.contextmanager
def if_files_are_left_out(
    run: Rebuilding, fingerprints: Fingerprints, targets: Sequence[str]
) -> Iterator[None]:
    """A build that looks for a file which the scan left out is given that file."""
    session, logged = run.session, len(run.session.events.transcript)
    try:
        yield
    except BuildkitError:
        named = left_out.named_in(session.events.transcript[logged:], session.project, fingerprints.snapshot)
        if not (new := sorted((fingerprints.missed | named) - set(session.store.looked_for()))):
            run.hooks.failed(fingerprints.consulted)
            raise
        session.events.say("copying", f"{some(new)}: ignored or bulky, but the build looks for it")
        session.store.note_looked_for(new)
        raise StartOver(session.scan(), targets) from None


def only_target(backend: Backend) -> str:
    """What to build when nothing is named."""
    known = backend.targets()
    if len(set(known.values())) != 1:
        hint = f"Name one, or set targets in buildkit.toml. The project has: {', '.join(sorted(known)) or 'none'}."
        raise UsageError("unknown-target", "no target was named", hint)
    return next(iter(known))
