"""The service's environment as it is now. What is installed is checked, never remembered."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from buildkit.base import documents
from buildkit.base.digest_index import Digests
from buildkit.base.digests import ABSENT
from buildkit.base.documents import Damaged
from buildkit.base.errors import UsageError
from buildkit.base.events import Events
from buildkit.base.lock import locked
from buildkit.install import transaction
from buildkit.install.originals import Originals, Wheel
from buildkit.install.transaction import Journal
from buildkit.model.project import Project
from buildkit.model.record import File, Pin, Record, Target


def digest_of(file: File | None) -> str:
    return file.digest if file else ABSENT


class Site:
    def __init__(self, project: Project, known: Digests, events: Events) -> None:
        self.project, self._known, self._events = project, known, events
        self.folder = Path(project.python.site_packages, f".buildkit-{project.package}")
        self.pin_path = self.folder / "pin.json"
        self.journal_path = self.folder / "journal.json"
        # Top-level modules of several projects share their folder.
        suffix = "" if project.prefix else f"-{project.package}"
        self.scratch = project.installed / (transaction.SCRATCH + suffix)
        # Until `reload`, it is as if nothing were pinned.
        self.pin: Pin | None = None
        self.pin_damaged = False

    def reload(self) -> None:
        self._known.seen.note(self.pin_path)
        self.wheel = Wheel.read(self.project, self._known)
        self.__dict__.pop("originals", None)
        try:
            self.pin, self.pin_damaged = documents.load(self.pin_path, Pin), False
        except Damaged:
            self.pin, self.pin_damaged = None, True

    @functools.cached_property
    def originals(self) -> Originals:
        placed = {path: digest_of(file) for path, file in self.pin.files.items()} if self.pin else {}
        return Originals(self.project, self.folder, self.wheel, placed).load(self._known)

    def digest(self, path: str) -> str:
        """The digest of a file in the installed package."""
        return self._known.file(os.path.normpath(f"{self.project.installed}/{path}"))

    def original_digest(self, path: str) -> str:
        """The digest of what would be there without buildkit."""
        return self.originals.digests.get(path) or self.digest(path)

    def holds(self, target: Target) -> bool:
        return all(self.digest(path) == file.digest for path, file in target.files.items())

    def drift(self) -> list[str]:
        """The files that are no longer as the pin says."""
        pinned = self.pin.files if self.pin else {}
        return [path for path, file in pinned.items() if self.digest(path) != digest_of(file)]

    def files_of(self, record: Record) -> dict[str, File | None]:
        """The files that installing a build changes. In an editable install, the Python files stay the checkout's."""
        return dict(record.outputs()) if self.project.editable else record.installs()

    def has_pinned(self, store: str | None, record: Record) -> bool:
        """Whether a build is pinned. By content too: a copy of a checkout has the same store and build ids."""
        if not self.pin or (self.pin.store, self.pin.build) != (store, record.id):
            return False
        moved_aside = {rival: None for library in record.libraries() for rival in self.rivals(library)}
        return moved_aside | self.pin.files == moved_aside | self.files_of(record)

    def interrupted(self) -> bool:
        return bool(self._known.seen.note(self.journal_path))

    def rivals(self, library: str) -> list[str]:
        """The paths that `import` would try before this one."""
        module, dot, suffix = os.path.basename(library).partition(".")
        suffixes = self.project.python.suffixes
        if dot + suffix not in suffixes:
            return []
        earlier = ["/__init__.py", *suffixes[: suffixes.index(dot + suffix)]]
        return [os.path.join(os.path.dirname(library), module + ending) for ending in earlier]

    def shadows(self, library: str) -> list[str]:
        return [path for path in self.rivals(library) if self.digest(path) != ABSENT]

    def require_writable(self) -> None:
        hint = "Run as the environment's owner, on a writable mount; or build only, with --no-install."
        for folder in (self.project.installed, self.folder if self.folder.exists() else self.folder.parent):
            if not os.access(folder, os.W_OK):
                raise UsageError("permission", f"{folder} is read-only for this user", hint)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The right to change the environment, with whatever an earlier run left half done put right."""
        self.require_writable()
        say, other = self._events.say, f"for another install in {self.project.installed}"
        with locked(self.folder / "lock", lambda: say("waiting", other), optional=True):
            self.reload()
            if self.journal_path.exists() or self.scratch.exists():
                outcome = "finished" if self.settle() else "undid"
                say("repaired", f"{outcome} an install that was interrupted")
            if self.pin_damaged:
                documents.set_aside(self.pin_path)
                say("repaired", f"{self.pin_path} was damaged: kept it as pin.json.damaged")
                self.reload()
            if self.originals.was_damaged:
                self.originals.keep([])
                say("repaired", "the list of backups was damaged: made it again from the backups")
                self.reload()
            yield

    def repair(self) -> None:
        """Puts right what an earlier run left half done. It takes the lock only if there is any."""
        leftovers = self.interrupted() or self.scratch.exists()
        if leftovers or self.pin_damaged or self.originals.was_damaged:
            with self.locked():
                pass

    def settle(self) -> bool:
        """Ends the transaction in the journal, and says whether it had been committed."""
        self.reload()
        # If it is damaged, the next install goes by content, and the originals are backed up elsewhere.
        journal = documents.load_if_intact(self.journal_path, Journal)
        # `restore` commits by removing the pin, so its transaction has no id.
        committed = journal is not None and journal.id == (self.pin.transaction if self.pin else "")
        package = Path(journal.package) if journal else self.project.installed
        transaction.settle(package / self.scratch.name, self.journal_path, journal, committed=committed)
        return committed
