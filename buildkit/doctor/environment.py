"""`doctor`'s checks of the checkout, the installed package and what earlier work left behind."""

import glob
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from buildkit.base import units
from buildkit.base.errors import some
from buildkit.base.events import Events
from buildkit.builds import installed
from buildkit.install import package_changes, probe
from buildkit.install.loaded import Extension
from buildkit.model.doctor_check import Check
from buildkit.project import jobs, remarks, remote_cache
from buildkit.session import Session
from buildkit.source import baseline
from buildkit.verify.service import Services


def settings(session: Session) -> Iterator[Check]:
    if spare := remarks.spare_archs(session.project, session.digests, session.pinned()):
        yield spare
    if flags := remarks.wheel_flags(session.project):
        yield Check("note", "ok", flags)


def machine(session: Session) -> Iterator[Check]:
    project, capacity = session.project, jobs.capacity()
    count = jobs.choose(project, capacity, 0, Events())
    cores = units.plural(capacity.cores, "core")
    described = f"{units.size(capacity.memory)} available and {cores}: {units.plural(count, 'job')}"
    if capacity.memory < count * jobs.ASSUMED_PEAK:
        fix = "One vLLM file takes up to 2.7 GB: raise the container's limit, or lower jobs."
        yield Check("memory", "warning", described, fix)
    else:
        yield Check("memory", "ok", described)
    if remote := project.config.cache.remote:
        if problem := remote_cache.problem(remote):
            yield Check("cache", "warning", problem, "Check [cache] remote.")
        else:
            yield Check("cache", "ok", remote)


def sources(session: Session) -> Iterator[Check]:
    scan = session.scan()
    found, _ = baseline.find(session.project, scan, session.digests)
    plan = package_changes.plan(session.site, session.store, scan.snapshot, found)
    if plan.notes:
        fix = "Make git usable here, and fetch the tags or set baseline."
        yield Check("git", "warning", plan.notes[0], fix)
    else:
        count = len(plan.changes)
        against = f"{count} of the package's differ from {found.name}" if found else "no baseline is needed"
        yield Check("git", "ok", f"{units.plural(len(scan.snapshot.files), 'file')}; {against}")
    for warning in plan.warnings:
        yield Check("git", "warning", warning, "Set baseline to the revision that it was made from.")


def package(session: Session) -> Iterator[Check]:
    project, site = session.project, session.site
    kind = "editable" if project.editable else project.python.package_version or "no version"
    yield Check("package", "ok", f"{project.package} ({kind}) in {project.installed}")
    parts = project.package.split(".")
    copies = {os.path.realpath(Path(folder, *parts)) for folder in project.python.search_path}
    for copy in sorted(copies - {str(project.installed)}):
        if os.path.exists(f"{copy}/__init__.py"):
            fix = "Uninstall it: a service with another PYTHONPATH or folder would import that one."
            yield Check("package", "warning", f"another copy lies in {copy}", fix)
    for warning in installed.unmet_needs(project):
        yield Check("package", "warning", warning, "Export it in the shell that starts the service.")

    pinned = session.pinned()
    names = [*project.config.targets, *(pinned.targets if pinned else ())]
    libraries = {path.name for name in names for path in project.installed.glob(f"{glob.escape(name)}.*so")}
    for library in sorted(libraries):
        if shadows := site.shadows(library):
            message = f"{shadows[0]} is imported instead of {library}"
            yield Check("package", "error", message, "Remove the older of the two.")
            continue
        with (
            probe.ImportCheck(project, session.events, with_torch=bool(project.python.torch)) as importer,
            tempfile.TemporaryDirectory() as scratch,
        ):
            view = probe.make_view(project, {library: project.installed_at(library)}, Path(scratch, "view"))
            ops = importer.load(view, library, ())
        yield Check("package", "ok", f"{library} loads, and registers {units.plural(len(ops), 'op')}")
    if project.package_dir and not project.editable:
        for copy in sorted(map(str, (project.checkout / project.package_dir).glob("*.so"))):
            message = f"a service started in the checkout would load {copy}"
            yield Check("package", "warning", message, "Remove it, or start the service in another folder.")


def leftovers(session: Session) -> Iterator[Check]:
    project, site = session.project, session.site
    found = []
    if site.pin or site.pin_damaged or site.interrupted():
        problems = installed.problems(session, session.pinned())
        found += [Check("leftovers", "warning", problem, "Run `buildkit rebuild`.") for problem in problems]
    place = project.package_place
    if abandoned := sorted(path.name for path in place.parent.glob(f"~{place.name[1:]}*")):
        message = f"an interrupted pip left {some(abandoned)}"
        found.append(Check("leftovers", "warning", message, "Remove that."))
    services = Services(Extension([], str(place), 0, lambda library: ()), [])
    orphans = (finding for finding in services.running([], None) if finding.status == "fail")
    found += [Check("leftovers", "warning", orphan.text, orphan.fix) for orphan in orphans]
    yield from found or [Check("leftovers", "ok", "none")]
