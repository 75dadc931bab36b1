"""All that there is to say about one build, for its page."""

import contextlib
from typing import NamedTuple

from buildkit.base import files
from buildkit.base.errors import Failure
from buildkit.binary import kernels as kernel_diff
from buildkit.binary.names import demangle, signature
from buildkit.builds import kernels
from buildkit.model.gate import Gate
from buildkit.model.record import Record
from buildkit.session import Session
from buildkit.store.builds import PATCH
from buildkit.verify.gates import GateOptions, verify


class BuildReport(NamedTuple):
    record: Record
    gates: list[Gate]
    # When the gates were judged: None for just now, or for never if there are none.
    judged: float | None
    # The build that the kernels are compared with, and per changed kernel its name, arch and figures.
    earlier: int | None
    kernels: list[tuple[str, str, str]]
    patch: str | None


def report_on(session: Session, record: Record) -> BuildReport:
    """Gathers the report. Its gates are those of the build's last run; with none, a pinned build is judged now."""
    gates, judged = [], None
    if runs := session.store.runs(record.id):
        gates, judged = runs[-1].gates, runs[-1].started
    elif session.pinned() == record:
        gates = verify(session, GateOptions()).gates
    earlier = next((other for other in session.store.records if other.id < record.id), None)
    changes = []
    for name in record.targets:
        with contextlib.suppress(Failure):
            before = kernels.of_target(session, earlier, name) if earlier else []
            changes += kernel_diff.diff(before, kernels.of_target(session, record, name))
    names = demangle(change.kernel.name for change in changes)
    rows = [
        (signature(name), change.kernel.arch, kernel_diff.figures(change))
        for name, change in zip(names, changes, strict=True)
    ]
    path = session.store.build_folder(record.id) / PATCH
    patch = files.read_text(path) if path.exists() else None
    return BuildReport(record, gates, judged, earlier.id if earlier else None, rows, patch)
