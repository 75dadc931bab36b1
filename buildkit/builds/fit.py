"""Refuses a build that was made for other surroundings than this environment's. It changes nothing."""

from buildkit.base.errors import UsageError
from buildkit.model.project import Project, Surroundings
from buildkit.model.record import Record
from buildkit.project import archs


def require_surroundings(
    project: Project, record: Record, made_for: Surroundings, name: str, hint: str
) -> None:
    """Refuses a build, called `name` in the message, that is for another package, Python, torch or baseline."""
    ours = Surroundings.of(project)
    pairs = [("package", record.package, project.package), ("Python ABI", made_for.abi, ours.abi)]
    if made_for.torch:
        pairs.append(("torch", made_for.torch, ours.torch or "none"))
    pairs.append(("baseline", f"{record.package} {made_for.version}", f"{project.package} {ours.version}"))
    if made_for.commit and ours.commit:
        pairs.append(("baseline", f"commit {made_for.commit}", f"commit {ours.commit}"))
    for what, wanted, present in pairs:
        if wanted != present:
            message = f"{name} is for another {what}: {wanted}, and {project.python.executable} has {present}"
            raise UsageError("mismatch", message, hint)


def require_archs(project: Project, record: Record, name: str, hint: str) -> None:
    for target in record.targets.values():
        held = target.evidence.archs
        if held and (lacking := archs.lacking(project.archs, held)):
            both = f"{', '.join(held)}, and this machine has {', '.join(lacking)}"
            raise UsageError("mismatch", f"{name} is for another arch: {both}", hint)
