"""Answers a rebuild that has nothing to do from stat alone, before anything slow is imported.

A rebuild that finds nothing to do leaves a stamp: the signature of every file and folder that it
looked at. The same command, in the same environment, with the same signatures, would find the same.
"""

import contextlib
import functools
import os
from collections.abc import Mapping
from typing import NamedTuple

import xxhash

from buildkit.base import cachefile, debug, stats, workroot
from buildkit.base.errors import BuildkitError, some
from buildkit.base.stats import Signature
from buildkit.install import old_processes
from buildkit.install.old_processes import OnDisk

_BATCHES_WORTH_A_FORK = 100


class IdleAnswer(NamedTuple):
    on_disk: OnDisk
    warnings: list[str]
    # The lines for `--json`, as making one from a struct takes a slow import.
    json: str
    json_of_try: str

    @property
    def build(self) -> int:
        return self.on_disk.build


def nothing_to_try(build: int) -> str:
    return f"nothing to try: the checkout is build {build}, which is pinned"


class Stamp:
    def __init__(self, config: object, targets: tuple[str, ...], flags: Mapping[str, object]) -> None:
        """Names the stamp after the folder and all that the command line says."""
        command = (str(config), targets, sorted(item for item in flags.items() if item[1]))
        self._name = xxhash.xxh3_64_hexdigest(os.fsencode(repr((os.getcwd(), command))))
        # The boot stands for the machine: its cards and its processor.
        variables = sorted(os.environ.items())
        self._setting = xxhash.xxh3_128_hexdigest(os.fsencode(repr((stats.boot(), variables, __file__))))

    def recall(self) -> IdleAnswer | None:
        """The last idle run's answer, if nothing that it looked at has changed."""
        with contextlib.suppress(OSError, BuildkitError):
            return _recall(self._path(), self._setting)
        return None

    def leave(self, seen: Mapping[str, Signature | None], answer: IdleAnswer) -> None:
        here = os.getcwd()
        batches = stats.batched({os.path.join(here, path): signature for path, signature in seen.items()})
        with contextlib.suppress(OSError, BuildkitError):
            cachefile.save(self._path(), (self._setting, batches, (tuple(answer.on_disk), *answer[1:])))

    def _path(self) -> str:
        # Not in the config's work dir: finding that takes the imports that the stamp is there to save.
        root = workroot.claim(os.path.expanduser(os.environ.get("BUILDKIT_WORK_DIR") or workroot.default()))
        return os.path.join(root, "idle", self._name)


@functools.cache
def _recall(path: str, setting: str) -> IdleAnswer | None:
    """Reads and checks a stamp, once: a command may ask twice, and on a slow disk each time would count."""
    left_in, batches, stored = cachefile.load(path) or (None, [], None)
    if not stored or left_in != setting:
        debug.say("scanning: the last idle run, if there was one, had other variables")
    elif differing := _differing(batches):
        debug.say(f"scanning: {some(differing)} changed since the last idle run")
    # To say which build an old process runs takes the store, and so the long way.
    elif not old_processes.warnings(*stored[0]):
        return IdleAnswer(OnDisk(*stored[0]), *stored[1:])
    return None


def _differing(batches: list[stats.Batch]) -> dict[str, Signature | None]:
    """The paths that have changed. A second process takes half, as threads would wait for each other."""
    if len(batches) < _BATCHES_WORTH_A_FORK:
        return stats.differing(batches)
    ours, theirs = batches[::2], batches[1::2]
    if not (child := os.fork()):
        try:
            os._exit(bool(stats.differing(theirs)))
        finally:
            os._exit(1)
    found = stats.differing(ours)
    return found | stats.differing(theirs) if os.waitpid(child, 0)[1] else found
