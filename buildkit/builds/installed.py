"""What there is to say about a build once it is installed."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from buildkit.base import units
from buildkit.base.errors import BuildkitError, some
from buildkit.base.events import Events
from buildkit.install import old_processes, probe
from buildkit.model.project import Project
from buildkit.model.record import Record, Target
from buildkit.session import Session


class TargetReport(Struct, frozen=True):
    # What this run did with its sources.
    hipified: list[str]
    compiled: list[str]
    cached: list[str]
    untouched: list[str]
    linked: bool
    archs: list[str]
    arch_unproven: str | None
    ops: list[str]
    sha256: str | None
    installed: str | None


def target_report(project: Project, target: Target, *, is_fresh: bool, is_installed: bool) -> TargetReport:
    """The report on a target, which is fresh if this run built it."""
    evidence = target.evidence
    return TargetReport(
        hipified=evidence.hipified if is_fresh else [],
        compiled=evidence.sources("compiled") if is_fresh else [],
        cached=evidence.sources("cached") if is_fresh else [],
        untouched=evidence.sources("untouched") if is_fresh else [unit.source for unit in evidence.compiles],
        linked=is_fresh and evidence.linked,
        archs=evidence.archs,
        arch_unproven=evidence.arch_unproven,
        ops=evidence.ops,
        sha256=target.sha256,
        installed=str(project.installed_at(target.main)) if is_installed else None,
    )


def say_installed(session: Session, record: Record, changed: list[str]) -> None:
    project, events, rest = session.project, session.events, set(changed)
    for name, target in record.targets.items():
        wanted, registered = project.config.ops.get(name), target.evidence.ops
        named = ", ".join(wanted) if wanted else units.plural(len(registered), "op")
        ops = f"  {named} registered" if registered else ""
        for path in (path for path in target.libraries if path in rest):
            rest.discard(path)
            sha256 = target.files[path].sha256
            events.say("install", f"{project.installed_at(path)}  sha256 {sha256[:12]}{ops}", sha256=sha256)
    if (replay := session.store.replay(record.id)) and not replay.is_right:
        events.warn(f"build {record.id} was not right against build {replay.a}: {replay.summary}")
    installs = record.installs()
    for label, paths in (
        ("install", [path for path in rest if installs.get(path)]),
        ("remove", [path for path in rest if path in installs and not installs[path]]),
        ("revert", [path for path in rest if path not in installs]),
    ):
        if paths:
            events.say(label, some(map(project.in_wheel, sorted(paths))), files=sorted(paths))


def on_disk(session: Session, record: Record) -> old_processes.OnDisk:
    folder, pin = session.project.package_place, session.site.pin
    libraries = [str(session.project.installed_at(path)) for path in record.libraries()]
    return old_processes.OnDisk(libraries, record.id, pin.installed_at if pin else 0.0, str(folder))


def warn_of_old_processes(session: Session, record: Record) -> None:
    def known(library: str) -> list[tuple[int, Path]]:
        path = os.path.relpath(library, session.project.installed)
        outputs = ((other.id, other.outputs().get(path)) for other in session.store.records)
        return [(build, session.store.objects.path(file.sha256)) for build, file in outputs if file]

    for warning in old_processes.warnings(*on_disk(session, record), known=known):
        session.events.warn(warning)


def unmet_needs(project: Project) -> list[str]:
    needs = ((need, project.own_env.get(need.variable)) for need in project.preset.service_needs)
    return [
        f"start the service with {need.variable}={value}, or {need.otherwise}"
        for need, value in needs
        if os.environ.get(need.variable) != value
    ]


def checkout_copies(session: Session, record: Record) -> list[str]:
    """Warnings of libraries in the checkout: `python -m` and `python -c` look in the current folder first."""
    project = session.project
    if project.editable or not project.package_dir:
        return []
    names = (name for library in record.libraries() for name in (*session.site.rivals(library), library))
    copies = (project.checkout / project.in_checkout(name) for name in names if name.endswith(".so"))
    return [
        f"a service started in {project.checkout} would load {copy}, not this build"
        for copy in copies
        if session.digests.seen.note(copy)
    ]


def problems(session: Session, pinned: Record | None) -> list[str]:
    """The ways in which the environment does not hold the pinned build."""
    site = session.site
    found = ["an install was interrupted"] if site.interrupted() else []
    if site.pin_damaged:
        return [*found, f"{site.pin_path} is damaged"]
    if site.pin is None:
        return [*found, "no build is installed in this environment"]
    if pinned is None:
        is_lost = site.pin.store == session.store.id and not session.store.record(site.pin.build)
        whose = "has no readable record" if is_lost else "is another checkout's"
        return [*found, f"the installed build, {site.pin.build}, {whose}"]
    if drift := site.drift():
        found.append(f"no longer installed as pinned: {some(drift)}")
    for library in pinned.libraries():
        found += [f"{shadow} is imported instead of {library}" for shadow in site.shadows(library)]
    return found + probe.misdirected(session.project, pinned)


def schemas_before(project: Project, pinned: Record | None, record: Record) -> dict[str, str]:
    """The schemas of the libraries that `record` will replace. One that no record describes is loaded."""
    found: dict[str, str] = {}
    for name, target in record.targets.items():
        before = pinned.targets.get(name) if pinned else None
        if before and (before.evidence.schemas or not before.evidence.ops):
            found |= before.evidence.schemas
        elif target.evidence.schemas and project.installed_at(target.main).exists():
            with probe.ImportCheck(project, Events(), with_torch=True) as importer, suppress(BuildkitError):
                found |= importer.load(project.installed, target.main, (), alone=True)
    return found


def schema_warning(before: Mapping[str, str], record: Record, env: Mapping[str, str]) -> str | None:
    """Warns when an op's schema changes: graphs that torch.compile has cached on disk still call it the old way."""
    after = {op: schema for each in record.targets.values() for op, schema in each.evidence.schemas.items()}
    changed = sorted(op for op, schema in after.items() if before.get(op, schema) != schema)
    if not changed:
        return None
    user = env.get("USER") or env.get("LOGNAME") or "USER"
    torch = env.get("TORCHINDUCTOR_CACHE_DIR") or os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
    cache = env.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    vllm = os.path.join(env.get("VLLM_CACHE_ROOT") or f"{cache}/vllm", "torch_compile_cache")
    return (
        f"the schema of {some(changed)} has changed, and torch.compile's caches do not notice that. "
        f"Delete {torch} and {vllm} before the service starts"
    )
