"""What `rebuild`, `use` and `watch` say about a build once it is installed."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from buildkit.base import units
from buildkit.base.errors import some
from buildkit.install import old_processes
from buildkit.model.project import Project
from buildkit.model.record import Evidence, Record, Target
from buildkit.project import remarks
from buildkit.rebuild.target_plan import TargetPlan
from buildkit.session import Session

if TYPE_CHECKING:
    from buildkit.rebuild.check import Candidate


def target_report(
    session: Session, target: Target, fresh: Evidence | None, *, installed: bool
) -> dict[str, Any]:
    """`fresh` is the evidence of this run, if it built the target."""
    main = target.main
    evidence = target.evidence
    return {
        "hipified": fresh.hipified if fresh else [],
        "compiled": fresh.sources("compiled") if fresh else [],
        "cached": fresh.sources("cached") if fresh else [],
        "untouched": fresh.sources("untouched") if fresh else [unit.source for unit in evidence.compiles],
        "linked": bool(fresh and fresh.linked),
        "archs": evidence.archs,
        "arch_unproven": evidence.arch_unproven,
        "ops": evidence.ops,
        "sha256": target.files[main].sha256,
        "installed": str(session.project.installed / main) if installed else None,
    }


def say_choices(session: Session) -> None:
    project = session.project
    version = {"sdk_root": project.toolchain.sdk_version, "package": project.python.package_version}
    described = []
    for choice in project.choices:
        details = [
            version.get(choice.key),
            "editable" if choice.key == "package" and project.editable else None,
            choice.origin,
        ]
        remark = ", ".join(filter(None, details))
        described.append(f"{choice.key} {choice.value}" + (f" ({remark})" if remark else ""))
    session.events.once("using", "  ".join(described[:-2]))
    session.events.once("using", "  ".join(described[-2:]))
    if spare := remarks.spare_archs(project, session.digests, session.pinned()):
        session.events.once("note", f"{spare.message}. {spare.fix}")
    # Until something is pinned, any figure that the user has is the wheel's.
    if not session.site.pin and (flags := remarks.wheel_flags(project)):
        session.events.once("note", flags)


def say_kernels(session: Session, plan: TargetPlan, candidate: "Candidate") -> None:
    """Which kernels differ from the target's previous build."""
    from buildkit.binary import device, kernels

    objects = session.store.objects
    stored = [plan.previous.files[path] for path in plan.previous.libraries] if plan.previous else []
    before = [
        kernel
        for file in stored
        if objects.holds(file)
        for kernel in device.read(objects.path(file.sha256)).kernels
    ]
    on_device = sum(1 << number for number, unit in enumerate(candidate.evidence.compiles) if unit.archs)
    edited = [
        change.subject
        for change in plan.changes
        if change.key[0] == "."
        and change.key[-1] != "/"
        and int(candidate.inputs.readers.get(change.key, "0"), 16) & on_device
    ]
    for label, text in kernels.describe(before, candidate.kernels, edited):
        session.events.say(label, text)


def say_installed(session: Session, record: Record, changed: list[str]) -> None:
    project, rest = session.project, set(changed)
    for name, target in record.targets.items():
        wanted, registered = project.config.ops.get(name), target.evidence.ops
        ops = (
            f"{', '.join(wanted) if wanted else units.plural(len(registered), 'op')} registered"
            if registered
            else ""
        )
        for path in (path for path in target.libraries if path in rest):
            rest.discard(path)
            sha256 = target.files[path].sha256
            session.events.say(
                "install", f"{project.installed / path}  sha256 {sha256[:12]}  {ops}".rstrip(), sha256=sha256
            )
    installs = record.installs()
    for label, paths in (
        ("install", [path for path in rest if installs.get(path)]),
        ("remove", [path for path in rest if path in installs and not installs[path]]),
        ("revert", [path for path in rest if path not in installs]),
    ):
        if paths:
            session.events.say(
                label, some(f"{project.package}/{path}" for path in sorted(paths)), files=sorted(paths)
            )


def process_question(session: Session, record: Record) -> dict[str, Any]:
    """The arguments for `stale.warnings`, in plain types."""
    installed, pin = session.project.installed, session.site.pin
    libraries = [str(installed / path) for path in record.libraries()]
    return {
        "pinned": libraries,
        "build": record.id,
        "installed_at": pin.installed_at if pin else 0.0,
        "package": str(installed),
    }


def warn_of_old_processes(session: Session, record: Record) -> None:
    def known(library: str) -> list[tuple[int, Path]]:
        path = str(Path(library).relative_to(session.project.installed))
        outputs = ((other.id, other.outputs().get(path)) for other in session.store.records)
        return [(build, session.store.objects.path(file.sha256)) for build, file in outputs if file]

    for warning in old_processes.warnings(**process_question(session, record), known=known):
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
    copies = (project.checkout / project.package_dir / name for name in names if name.endswith(".so"))
    return [
        f"a service started in {project.checkout} would load {copy}, not this build"
        for copy in copies
        if session.digests.seen.note(copy)
    ]
