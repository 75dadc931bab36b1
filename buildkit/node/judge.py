"""Gates 3 to 5 on a node."""

import os
import time

from buildkit.base.errors import some
from buildkit.cluster.messages import JudgeFiles, JudgeProcesses
from buildkit.install.processes import Process
from buildkit.model.gate import Finding
from buildkit.model.record import Record
from buildkit.node import install
from buildkit.session import Session
from buildkit.verify import installed, service


def files(session: Session, record: Record, step: JudgeFiles) -> dict[int, list[Finding]]:
    if missing := install.missing(session, record):
        text = f"holds {install.holding(session)[1]}, and {some(missing)} is not as in build {record.id}"
        return {3: [Finding("fail", text, f"Run `buildkit rebuild`, or `buildkit use {record.id}`.")]}
    targets = {name: record.targets[name] for name in step.targets}
    with installed.probing(session.project, targets) as answers:
        return {
            3: list(installed.install(session.site, session.store, record, targets, answers)),
            4: list(installed.ops(session.project, targets, step.ops, answers)),
        }


def processes(session: Session, record: Record, step: JudgeProcesses, actor: Process) -> list[Finding]:
    """`actor` is buildkit's own worker, and so a child of this node's raylet."""
    project, since, deadline = (
        session.project,
        _installed_at(session, record),
        time.monotonic() + step.patience_s,
    )
    while True:
        services = service.of_build(session, record, step.targets, step.wanted, since)
        if not step.is_idle:
            return list(services.below_raylet(actor, is_named=step.is_named))
        found = list(services.idle(None, project.preset.device.nodes))
        if all(finding.passed for finding in found) or time.monotonic() > deadline:
            return found
        time.sleep(0.2)


def _installed_at(session: Session, record: Record) -> float:
    """A node may have the build from a wheel or a file, and no pin of ours."""
    if session.site.pin and session.site.has_pinned(session.store.id, record):
        return session.site.pin.installed_at
    paths = map(session.project.installed_at, record.installs())
    return max((os.stat(path).st_ctime for path in paths if path.exists()), default=0)
