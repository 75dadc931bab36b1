"""Makes the installed package the wheel plus one build, or the wheel alone."""

import os
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from buildkit.base import documents, files
from buildkit.base.digests import ABSENT
from buildkit.base.errors import Failure, some
from buildkit.base.events import Events
from buildkit.install import bytecode, probe, transaction
from buildkit.install.site import Site, digest_of
from buildkit.install.transaction import Content
from buildkit.model.record import File, PackageChange, Pin, Record
from buildkit.store import pins
from buildkit.store.builds import Store

_LONGEST_HISTORY = 100
_PATCHED = "Carry that patch into the checkout, or correct baseline; or pass --overwrite, which keeps a copy."
# By their paths in the package, with None for a file that must not be there.
_Files = dict[str, File | None]


class Installer:
    def __init__(self, site: Site, store: Store, events: Events, *, overwrite: bool = False) -> None:
        self._site, self._store, self._events, self._overwrite = site, store, events, overwrite
        self._project = site.project
        self.notes = pins.Notes(store, site.folder, site.project.python.executable)

    def holds(self, record: Record) -> bool:
        """Whether the environment has this build pinned, whole and unshadowed."""
        site, pin = self._site, self._site.pin
        return (
            pin is not None
            and site.has_pinned(self._store.id, record)
            and not (site.interrupted() or site.drift() or site.originals.digests.keys() - pin.files.keys())
            and not any(site.shadows(path) for path in record.libraries())
        )

    def check(self, changes: Mapping[str, PackageChange], *, by_content: bool) -> None:
        """Finds what would stop the install of the package's files, before a long compile does."""
        self._site.require_writable()
        wanted = {path: change.file for path, change in changes.items()}
        if not self._project.editable:
            wanted = self._missing(wanted)
            patched = [path for path in wanted if self._is_patched(path, changes[path], by_content)]
            self._refuse_patches(patched)
        self._check_syntax(wanted)

    def install(self, record: Record, *, going_back: bool = False) -> list[str]:
        """Installs and pins a build, and returns the files that changed. `going_back` shortens the history."""
        with self._site.locked():
            site, before = self._site, self._site.pin
            wanted, new, undone = self._changes_for(record)
            pin = self._next_pin(record, wanted, going_back=going_back)

            def commit() -> None:
                probe.require_found(self._project, record)
                self._events.committing()
                documents.save(site.pin_path, pin)

            with self.notes.changing(before, pin):
                return self._change(new, undone, pin.transaction, commit)

    def require_possible(self, record: Record) -> None:
        """Finds what would stop `install`, and changes nothing."""
        self._site.require_writable()
        _, new, _ = self._changes_for(record)
        self._check_syntax(new)

    def _check_syntax(self, wanted: _Files) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            bytecode.compile_all(self._project, self._stored(wanted), Path(scratch))

    def _missing(self, wanted: _Files) -> _Files:
        return {path: file for path, file in wanted.items() if self._site.digest(path) != digest_of(file)}

    def _changes_for(self, record: Record) -> tuple[_Files, _Files, list[str]]:
        """All that is wanted, what of it is not there yet, and the files that go back to their originals."""
        site, changes = self._site, record.package_changes
        wanted = site.files_of(record)
        wanted |= dict.fromkeys(self._shadows(record, wanted))
        new = self._missing(wanted)
        undone = [path for path in site.originals.digests if path not in wanted]
        sources = [path for path in new if path in changes and path not in record.outputs()]
        patched = [path for path in sources if self._is_patched(path, changes[path], not record.baseline)]
        patched += [path for path in undone if self._was_edited(path) and not path.endswith(".so")]
        self._refuse_patches(patched)
        return wanted, new, undone

    def _next_pin(self, record: Record, wanted: _Files, *, going_back: bool) -> Pin:
        assert self._store.id
        before, history, digests = self._site.pin, [], []
        if before and before.store == self._store.id:
            history, digests = [*before.history, before.build], before.digests
            drop = 2 if going_back else int(self._site.has_pinned(self._store.id, record))
            history, digests = history[: len(history) - drop], digests[: max(len(digests) - drop, 0)]
        return Pin(
            store=self._store.id,
            build=record.id,
            installed_at=time.time(),
            files=wanted,
            history=history[-_LONGEST_HISTORY:],
            environment=before.environment if before else os.urandom(8).hex(),
            transaction=os.urandom(8).hex(),
            digests=[*digests[-_LONGEST_HISTORY:], record.digest],
        )

    def restore(self) -> list[str]:
        """Puts every original back and removes buildkit's folder. Returns the files that changed."""
        site = self._site
        if not site.folder.exists():
            return []
        with site.locked():
            pin, undone = site.pin, list(site.originals.digests)
            changed = self._change({}, undone, "", lambda: site.pin_path.unlink(missing_ok=True))
            if pin:
                self.notes.forget(pin)
            files.remove_tree(site.folder)
            return changed

    def _change(self, new: _Files, undone: list[str], id: str, commit: Callable[[], None]) -> list[str]:
        site, originals, python = self._site, self._site.originals, self._project.python
        reverted = [path for path in undone if site.digest(path) != originals.digests[path]]
        changes: dict[str, Content | None] = {}
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            stored = self._stored(new)
            compiled = bytecode.compile_all(self._project, stored, Path(scratch))
            for path, file in new.items():
                forms = bytecode.cached_forms(path, python)
                changes |= {form: None for form in forms if os.path.lexists(self._project.installed_at(form))}
                changes[path] = Content(stored[path], file) if file else None
                if path in compiled:
                    compiled[path].chmod(0o644)
                    changes[forms[0]] = Content(compiled[path])
            for path in reverted:
                copy = originals.checked_copy_of(path)
                changes[path] = Content(copy) if copy else None
                for form in bytecode.cached_forms(path, python):
                    kept = originals.copy_of(form)
                    changes[form] = Content(kept) if kept.exists() else None
            for path in [*new, *reverted]:
                if self._was_edited(path):
                    self._keep_edit(path)
            originals.keep(new)
            try:
                try:
                    transaction.apply(site.scratch, changes, site.journal_path, id, commit)
                finally:
                    site.settle()
                originals.release(undone)
            except OSError as error:
                site.reload()
                if not (site.pin and site.pin.transaction == id):
                    raise
                cause = error.strerror
                self._events.warn(f"installed, but clearing up failed ({cause}): the next rebuild does that")
        site.reload()
        return sorted([*new, *reverted])

    def _stored(self, wanted: _Files) -> dict[str, Path]:
        for path, file in wanted.items():
            if file and not self._store.objects.holds(file):
                hint = "Check out that build's sources and run `buildkit rebuild`, which stores it again."
                raise Failure("damaged", f"the stored copy of {path} is lost or damaged", hint)
        return {path: self._store.objects.path(file.sha256) for path, file in wanted.items() if file}

    def _was_edited(self, path: str) -> bool:
        """Whether someone changed a file after buildkit had put it there."""
        site = self._site
        if path not in site.originals.digests:
            return False
        placed = digest_of(site.pin.files.get(path)) if site.pin else ABSENT
        known = site.digest(path) in (ABSENT, placed, site.originals.digests[path])
        return not (known or self._store.objects.has_copy_of(self._project.installed_at(path)))

    def _is_patched(self, path: str, change: PackageChange, by_content: bool) -> bool:
        site = self._site
        if path in site.originals.digests:
            return self._was_edited(path)
        if site.digest(path) == ABSENT or self._store.objects.has_copy_of(self._project.installed_at(path)):
            return False
        if by_content:
            return site.wheel.lists(path) and not site.wheel.wrote(path)
        return site.digest(path) != change.baseline_digest

    def _refuse_patches(self, paths: list[str]) -> None:
        if paths and not self._overwrite:
            fact = f"in {self._project.installed}, {some(paths)} matches neither the baseline nor any build"
            raise Failure("patched", f"{fact}: a vendor or a person has patched it", _PATCHED)

    def _keep_edit(self, path: str) -> None:
        copy = self._store.folder / "displaced" / time.strftime("%Y%m%d-%H%M%S") / path
        files.write(copy, self._project.installed_at(path).read_bytes(), durable=True)
        message = f"{path} was changed in the environment after buildkit installed it: kept as {copy}"
        self._events.warn(message)

    def _shadows(self, record: Record, wanted: Collection[str]) -> list[str]:
        """Files that would win the import over one of ours. Those that were moved aside once stay aside."""
        site, found = self._site, []
        hint = "Remove it; or pass --overwrite, which moves it to the backups until `restore`."
        for library in record.libraries():
            for rival in site.rivals(library):
                if rival in wanted or site.original_digest(rival) == ABSENT:
                    continue
                if rival not in site.originals.digests:
                    message = f"Python would import {self._project.installed_at(rival)} instead of {library}"
                    if not self._overwrite or (self._project.editable and rival.endswith(".py")):
                        raise Failure("shadowed", message, hint)
                    self._events.warn(f"{message}: moved it to the backups")
                found.append(rival)
        return found
