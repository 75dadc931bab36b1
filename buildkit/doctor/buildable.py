"""Sees whether buildkit can take a project that was never built."""

from collections.abc import Iterator

from buildkit.backends.api import DownloadFailed, LeftOut
from buildkit.base.errors import some
from buildkit.model.doctor_check import Check
from buildkit.project import remarks
from buildkit.rebuild import survey
from buildkit.session import Session


def project(session: Session) -> Iterator[Check]:
    for warning in remarks.unfilled(session.project):
        yield Check("project", "warning", warning)
    if session.store.ids() or survey.may_download(session.project):
        return
    try:
        found = survey.survey(session, [])
    except (DownloadFailed, LeftOut) as error:
        yield Check("project", "warning", f"not tried to the end: {error.message}", error.hint)
        return
    targets = (
        f"with the targets {some(found.targets, 8)}"
        if found.targets
        else "whose first build will tell the targets"
    )
    yield Check("project", "ok", f"{session.project.backend}, {targets}")
    yield from (Check("project", "warning", warning) for warning in found.warnings)
