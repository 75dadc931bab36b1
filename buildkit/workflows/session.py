"""What every command starts from: the project, its store and the service's environment."""

import contextlib
import functools
from collections.abc import Iterator

from buildkit.base import process
from buildkit.base.events import Events
from buildkit.base.lock import locked
from buildkit.install.installer import Installer
from buildkit.install.site import Site
from buildkit.model.record import Record
from buildkit.project.resolve import Request, resolve
from buildkit.source import scan
from buildkit.store.builds import Store


class Session:
    """By itself it changes nothing but caches in the work dir. To change more, use `exclusive`."""

    def __init__(self, request: Request, events: Events, *, need_toolchain: bool = True) -> None:
        self.request, self.events, self._need_toolchain = request, events, need_toolchain
        self.project, self.digests = resolve(request, need_toolchain=need_toolchain)
        self.store = Store(self.project.state_dir, self.digests, events)
        self.site = Site(self.project, self.digests, events)

    def renewed(self) -> "Session":
        """A new look at everything, which takes this one's place in memory."""
        self.digests.close()
        return Session(self.request, self.events, need_toolchain=self._need_toolchain)

    def pinned(self) -> Record | None:
        """The build that the pin names, if it is this store's and its record can be read."""
        pin = self.site.pin
        return self.store.record(pin.build) if pin and pin.store == self.store.id else None

    def installer(self, *, overwrite: bool = False) -> Installer:
        return Installer(self.site, self.store, self.events, overwrite=overwrite)

    def scan(self) -> scan.Scan:
        project, pin = self.project, self.site.pin
        outputs = (
            {f"{project.package_dir}/{path}" for path in pin.files} if pin and project.editable else set()
        )
        return scan.scan(project, self.digests, outputs)


@contextlib.contextmanager
def exclusive(
    request: Request, events: Events, *, need_toolchain: bool = True, whole_store: bool = False
) -> Iterator[Session]:
    """A session that has the work dir to itself, with what an earlier run left half done put right."""
    session = Session(request, events, need_toolchain=need_toolchain)
    waiting = functools.partial(events.say, "waiting", f"for another buildkit in {session.project.checkout}")
    with (
        locked(session.project.work.path.parent / "lock", waiting) as lock,
        session.store.lock(shared=not whole_store),
        process.supervised(lock),
    ):
        if events.texts("waiting"):
            session = session.renewed()
        if session.digests.was_damaged:
            events.say(
                "repaired", "the index of file digests was damaged or another version's: hashing again"
            )
        session.store.establish(session.site.pin)
        session.site.repair()
        try:
            yield session
            session.store.set_damaged_aside()
        finally:
            with contextlib.suppress(OSError):
                session.digests.save()
