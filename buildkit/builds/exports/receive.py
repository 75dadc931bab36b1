"""`use FILE`: refuses a build that was made for other surroundings, and else takes it into the store."""

import os
import tempfile
from pathlib import Path

from msgspec.structs import replace

from buildkit.base import files
from buildkit.base.documents import Damaged
from buildkit.base.errors import Failure, some
from buildkit.builds import switch
from buildkit.builds.exports import archive
from buildkit.builds.exports.archive import Manifest
from buildkit.model.project import Project
from buildkit.model.record import Record
from buildkit.session import Session
from buildkit.store import recordings
from buildkit.store.builds import PATCH
from buildkit.store.confirmations import Confirmation


def manifest_of(path: Path) -> Manifest:
    with archive.reading(path) as opened:
        return opened.manifest()


def require_fit(session: Session, path: Path, manifest: Manifest) -> None:
    """Refuses an export that is for other surroundings, or that would install outside the package."""
    project, record = session.project, manifest.record
    hint = "Use it in the image that it was built in, or name that Python with --python."
    switch.require_surroundings(project, record, manifest.made_for, path.name, hint)
    hint = "Build it for that arch; or give --arch, if that is not the cards'."
    switch.require_archs(project, record, path.name, hint)
    for name, target in record.targets.items():
        archs = ", ".join(target.evidence.archs)
        if archs and not project.archs:
            session.events.warn(f"{name} is for {archs}, and no card was found to hold that against")
    strays = [name for name in record.installs() if not _is_inside(project, name)]
    if strays := strays + [name for name in record.libraries() if name not in record.outputs()]:
        message = f"{path.name} would install {some(strays)} outside the package {project.package}"
        raise Failure("damaged", message, "Export the build again. Nothing was changed.")


def _is_inside(project: Project, path: str) -> bool:
    name = project.in_wheel(path)
    top = name.partition("/")[0] if "/" in name else name.partition(".")[0]
    is_plain = "\0" not in path and not os.path.isabs(path) and project.path_from_wheel(name) == path
    is_ours = name.startswith(f"{project.prefix}/") or top in (*project.python.top_level, project.package)
    metadata = os.path.basename(os.path.dirname(project.python.wheel_record or ""))
    is_ours |= name == f"{metadata}/entry_points.txt"
    return is_plain and is_ours and name != project.prefix and not name.endswith(".pth")


def take_in(session: Session, path: Path, manifest: Manifest) -> Record:
    """Stores an export's build; one that the store has already keeps its id. `session` must be exclusive."""
    store, record = session.store, manifest.record
    with tempfile.TemporaryDirectory() as folder:
        wanted = list(dict.fromkeys(filter(None, record.installs().values())))
        with archive.reading(path) as opened:
            patch = opened.patch()
            for number, file in enumerate(wanted):
                if opened.extract(file.sha256, file.size, Path(folder, str(number))) != file.digest:
                    raise Damaged(path)
            # One of that name that is here already stays.
            here = recordings.names(store)
            new = {name: each for name, each in manifest.recordings.items() if name not in here}
            for number, recording in enumerate(new.values()):
                Path(folder, f"data-{number}").mkdir()
                for sha256, size in recording.files.items():
                    opened.extract(sha256, size, Path(folder, f"data-{number}", sha256))
        for number, (name, recording) in enumerate(new.items()):
            recordings.save(store, name, recording, Path(folder, f"data-{number}"))
        for number in range(len(wanted)):
            store.objects.add(Path(folder, str(number)))
    if same := next((each for each in store.records if each.digest == record.digest), None):
        return same
    # With no lists of inputs, it is always tried in the service's Python, and never taken for the checkout's.
    lost = "0" * 64
    targets = {name: replace(each, inputs=lost, outside=lost) for name, each in record.targets.items()}
    record = replace(record, targets=targets, made_for=manifest.made_for, editable=False)
    added = store.add(lambda build: replace(record, id=build, changed=[f"from {path.name}"]))
    if patch is not None:
        files.write(store.build_folder(added.id) / PATCH, patch)
    for target in added.targets.values():
        for identity, unit in target.accelerated().items():
            if identity in manifest.confirmed and identity.isalnum():
                session.confirmations.add(identity, Confirmation(unit.source, []))
    if manifest.replay:
        store.add_replay(replace(manifest.replay, b=added.id))
    for name in set(manifest.names) - store.names().keys():
        with store.naming(name, added.id):
            pass
    return added
