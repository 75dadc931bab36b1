"""The kernels of stored builds, read from their binaries."""

from collections.abc import Iterable

from buildkit.base.errors import Failure, UsageError
from buildkit.binary import device, kernels
from buildkit.model.kernel import Kernel
from buildkit.model.record import Record
from buildkit.session import Session
from buildkit.verify import built


def choose(session: Session, word: str | None) -> Record:
    """The named build, or else the pinned one."""
    if record := session.store.find(word) if word else session.pinned():
        return record
    raise UsageError("unknown-build", "no build is pinned", "Name one from `buildkit history`, or rebuild.")


def of_target(session: Session, record: Record, name: str) -> list[Kernel]:
    found: list[Kernel] = []
    for library in record.targets[name].libraries if name in record.targets else ():
        path = built.binary_of(session.site, session.store, record.targets[name], library)
        if path is None:
            message = f"the stored {library} of build {record.id} is damaged or gone"
            raise Failure("damaged", message, "Check out its sources, and run `buildkit rebuild`.")
        code = device.read(path)
        if code.unreadable:
            message = f"the kernels in {library} cannot be read: {code.unreadable}"
            raise Failure("unreadable", message, "Use the vendor's own tools on it.")
        found += code.kernels
    return found


def changed(session: Session, record: Record, names: Iterable[str], before: Record | None) -> list[str]:
    """The mangled names of the kernels that a build changed.

    That is against `before`, or else the last build with another binary: one that was pinned here, or
    an older one. In a first build, all are new.
    """
    pin, store = session.site.pin, session.store
    history = [store.record(build) for build in reversed(pin.history)] if pin else []
    earlier = (
        [before]
        if before
        else [*filter(None, history), *(each for each in store.records if each.id < record.id)]
    )
    found: list[str] = []
    for name in names:
        files = record.targets[name].files
        others = (each for each in earlier if name in each.targets)
        other = next((each for each in others if before or each.targets[name].files != files), None)
        changes = kernels.diff(
            of_target(session, other, name) if other else (), of_target(session, record, name)
        )
        found += (change.after.name for change in changes if change.after)
    return found
