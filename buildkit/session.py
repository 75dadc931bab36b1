"""What every command starts from: the project, its store and the service's environment."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from buildkit.base import files, process, temporary
from buildkit.base.digest_index import Digests
from buildkit.base.events import Events
from buildkit.base.lock import is_locked, locked
from buildkit.cluster.link import Link
from buildkit.install.installer import Installer
from buildkit.install.site import Site
from buildkit.model.project import Project
from buildkit.model.record import Record
from buildkit.model.snapshot import Snapshot
from buildkit.project.fingerprints import Fingerprints
from buildkit.project.resolve import Request, resolve
from buildkit.source import constants, scan
from buildkit.store.builds import Store
from buildkit.store.confirmations import Confirmations

# Beside the work dir's lock, and shared by all who wait for that.
_QUEUE = "queue"
# Also beside it: the file that names the checkout, by which `gc` tells that one is gone.
OWNER = "checkout"


@dataclass(frozen=True)
class Session:
    """One look at a project. It changes only caches in the work dir; to change more, use `exclusive`."""

    request: Request
    events: Events
    need_toolchain: bool
    project: Project
    digests: Digests
    store: Store
    confirmations: Confirmations
    site: Site
    # None unless the config names a cluster.
    cluster: Link | None

    @classmethod
    def open(cls, request: Request, events: Events, *, need_toolchain: bool = True) -> "Session":
        project, known = resolve(request, need_toolchain=need_toolchain)
        temporary.keep_in(project.work.cache.parent)
        store, site = Store(project.state_dir, known, events), Site(project, known, events)
        site.reload()
        cluster = Link(project, events) if project.config.cluster.ray else None
        confirmations = Confirmations(store)
        session = cls(request, events, need_toolchain, project, known, store, confirmations, site, cluster)
        if project.recalled and request.with_last_values and (project.defined or project.constants):
            pinned = session.pinned()
            if pinned and not pinned.values:  # `use` or `rollback` has since pinned a build without them.
                return cls.open(
                    request._replace(with_last_values=False), events, need_toolchain=need_toolchain
                )
        if project.recalled:
            events.once("using", f"{' '.join(project.recalled)}, as the last rebuild did")
        return session

    def renewed(self) -> "Session":
        """A new look at everything, which takes this one's place in memory."""
        self.digests.close()
        return Session.open(self.request, self.events, need_toolchain=self.need_toolchain)

    def leaving_the_cluster(self) -> contextlib.AbstractContextManager[object]:
        """Ends the link with the block, if it was used."""
        return contextlib.closing(self.cluster) if self.cluster else contextlib.nullcontext()

    def pinned(self) -> Record | None:
        """The build that the pin names, if it is this store's and its record can be read."""
        pin = self.site.pin
        record = self.store.record(pin.build) if pin and pin.store == self.store.id else None
        return record if record and self.site.has_pinned(self.store.id, record) else None

    def installer(self, *, overwrite: bool = False) -> Installer:
        return Installer(self.site, self.store, self.events, overwrite=overwrite)

    def bare_fingerprints(self) -> Fingerprints:
        """Fingerprints with no snapshot, for work that asks nothing about the checkout."""
        return Fingerprints(self.project, Snapshot({}, None), self.digests)

    def scan(self, also: Iterable[str] = ()) -> scan.Scan:
        """Takes a snapshot of the checkout, with the files `also` whether they are ignored or not."""
        project, pin = self.project, self.site.pin
        outputs = {project.in_checkout(path) for path in pin.files} if pin and project.editable else set()
        found = scan.scan(project, self.digests, outputs, [*self.store.looked_for(), *also])
        return found._replace(snapshot=constants.applied(project, found.snapshot))


def exclusive(
    request: Request, events: Events, *, need_toolchain: bool = True, patient: bool = False
) -> contextlib.AbstractContextManager[Session]:
    return taken_over(Session.open(request, events, need_toolchain=need_toolchain), patient=patient)


@contextlib.contextmanager
def taken_over(session: Session, *, whole_store: bool = False, patient: bool = False) -> Iterator[Session]:
    """A session that has the work dir to itself, with what an earlier run left half done put right.

    Work in the background gives way to whoever waits for it, unless that one is `patient`.
    """
    events = session.events
    with (
        _work_dir_lock(session.project, events, patient=patient) as (lock, has_waited),
        session.store.lock(shared=not whole_store),
        process.supervised(lock),
    ):
        if has_waited or session.store.has_waited:
            session = session.renewed()
        if session.digests.was_damaged:
            text = "the index of file digests was damaged or another version's: hashing again"
            events.say("repaired", text)
        session.store.establish(session.site.pin)
        session.site.repair()
        files.write_if_changed(session.project.work.path.parent / OWNER, str(session.project.checkout))
        if (pin := session.site.pin) and pin.store == session.store.id:
            # This environment may be a copy, of which the store has not heard.
            with contextlib.suppress(OSError):
                session.installer().notes.write(pin)
        try:
            with session.leaving_the_cluster():
                yield session
            with events.optional("a damaged file is still in the store"):
                session.store.set_damaged_aside()
        finally:
            with contextlib.suppress(OSError):
                session.digests.save()


def is_awaited(project: Project) -> bool:
    """Whether another buildkit waits for the work dir."""
    return is_locked(project.work.path.parent / _QUEUE)


@contextlib.contextmanager
def _work_dir_lock(project: Project, events: Events, *, patient: bool) -> Iterator[tuple[int, bool]]:
    """Gives the lock, and whether another had it first."""
    home, has_waited = project.work.path.parent, False

    def wait() -> None:
        nonlocal has_waited
        has_waited = True
        events.say("waiting", f"for another buildkit in {project.checkout}")
        if not patient:
            queue.enter_context(locked(home / _QUEUE, lambda: None, shared=True))

    with contextlib.ExitStack() as queue, locked(home / "lock", wait) as lock:
        queue.close()
        yield lock, has_waited
