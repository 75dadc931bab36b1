"""Looks for what will go wrong, before a long build finds it. Each finding has its fix."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from buildkit.backends.api import DownloadFailed, LeftOut
from buildkit.base.errors import BuildkitError, some
from buildkit.base.events import Events
from buildkit.cluster import installs
from buildkit.cluster.messages import Look
from buildkit.doctor import environment, toolchain
from buildkit.model.doctor_check import Check
from buildkit.project import advice, remarks
from buildkit.project.resolve import Request
from buildkit.rebuild import status
from buildkit.session import Session

_LONGEST_LINE = 1 << 16


def examine(request: Request, events: Events) -> Iterator[Check]:
    """Makes every check. A missing SDK or arch does not stop those that can do without it."""
    session, complete = None, True
    for need_toolchain in (True, False):
        try:
            session = Session.open(request, events, need_toolchain=need_toolchain)
            break
        except BuildkitError as error:
            if complete:
                yield Check(error.kind, "error", error.message, error.hint)
            complete = False
    if session is None:
        return
    project = session.project
    checks = {
        "sdk": toolchain.sdk(project) if complete or project.toolchain.sdk else (),
        "compiler": toolchain.compilers(project),
        "torch": toolchain.torch_and_devices(project),
        "settings": environment.settings(session) if complete else (),
        "tools": toolchain.tools(project),
        "disks": toolchain.disks(project),
        "machine": environment.machine(session),
        "git": environment.sources(session),
        "package": environment.package(session),
        "leftovers": environment.leftovers(session),
        "cluster": _cluster(session),
    }
    for name, found in checks.items():
        for check in _or_error(name, found):
            complete &= check.status != "error"
            yield check
    if complete:
        yield from _or_error("project", _buildable(session))
    yield from (Check("note", "ok", note) for note in project.preset.notes)


def _buildable(session: Session) -> Iterator[Check]:
    """Sees whether buildkit can take a project that was never built."""
    yield from (Check("project", "warning", warning) for warning in remarks.unfilled(session.project))
    if session.store.ids() or status.may_download(session.project):
        return
    try:
        found = status.survey(session, [])
    except (DownloadFailed, LeftOut) as error:
        yield Check("project", "warning", f"not tried to the end: {error.message}", error.hint)
        return
    known = f"with the targets {some(found.targets, 8)}"
    targets = known if found.targets else "whose first build will tell the targets"
    yield Check("project", "ok", f"{session.project.backend}, {targets}")
    yield from (Check("project", "warning", warning) for warning in found.warnings)


def _cluster(session: Session) -> Iterator[Check]:
    with session.leaving_the_cluster():
        answers = installs.ask(session, Look(), None)
    for name, answer in answers.items():
        if problem := answer.problem:
            yield Check("cluster", "error", f"node {name}: {problem.message}", problem.hint)
        else:
            yield Check("cluster", "ok", f"node {name} holds {answer.holds}")


def _or_error(name: str, checks: Iterable[Check]) -> Iterator[Check]:
    try:
        yield from checks
    except BuildkitError as error:
        yield Check(name, "error", error.message, error.hint)


def explain(log: Path) -> Iterator[Check]:
    """The failures in a build's or a service's log that have a known cause, each once."""
    seen = set()
    with log.open(encoding="utf-8", errors="replace") as stream:
        for line in iter(lambda: stream.readline(_LONGEST_LINE), ""):
            if (fix := advice.explain(line)) and fix not in seen:
                seen.add(fix)
                yield Check("log", "error", re.sub(r"\x1b\[[\d;]*m", "", line).strip()[:300], fix)
    if not seen:
        yield Check("log", "ok", f"{log} has no failure that buildkit knows")
