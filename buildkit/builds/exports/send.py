"""`export`: writes a stored build as one file or as a wheel, and says what may surprise its receiver."""

import base64
import configparser
import csv
import hashlib
import io
import os
import re
import sysconfig
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from msgspec import Struct

from buildkit.base import elf, files, temporary
from buildkit.base.digests import ABSENT
from buildkit.base.errors import Failure, UsageError, some
from buildkit.builds import history, sources, switch
from buildkit.builds.exports import archive
from buildkit.model.inputs import Setting
from buildkit.model.project import Surroundings
from buildkit.model.record import Record
from buildkit.session import Session
from buildkit.source import baseline as baselines
from buildkit.source import patch
from buildkit.store import recordings
from buildkit.store.builds import PATCH

# What an installer adds, and what is written anew.
_ADDED = ("INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json")
_WRITTEN_ANEW = ("RECORD", "RECORD.jws", "RECORD.p7s", "WHEEL")
_NO_TIME = (1980, 1, 1, 0, 0, 0)


class ExportReport(Struct, frozen=True):
    build: int
    path: Path
    size: int
    unconfirmed: list[str]
    warnings: list[str]


def export(
    session: Session, record: Record, folder: Path, *, as_wheel: bool, force: bool, handed_on: Sequence[str]
) -> ExportReport:
    """Writes the build into `folder`, with the recordings that are `handed_on`."""
    store, events = session.store, session.events
    standing = session.confirmations.standing(record.targets.values())
    if failure := history.differing_failure(record, standing.differing):
        raise failure
    finding = history.found_wrong(session, record)
    if finding and not force:
        raise Failure("wrong", finding, "Pass --force to export it all the same. Its verdict goes with it.")
    made_for = record.made_for or _made_for_this_environment(session, record)
    stored = {}
    for name, file in record.installs().items():
        if file and not store.objects.holds(file):
            raise history.lost_failure(record, name)
        if file:
            stored[file.sha256] = store.objects.path(file.sha256)
    if standing.unconfirmed:
        remark = history.unconfirmed_remark(record.id, standing.unconfirmed)
        events.warn(f"{remark}. Run `buildkit audit --quick` first")
    for name in record.libraries():
        folders = elf.load(stored[record.outputs()[name].sha256]).search_folders()
        if local := [each for each in folders if each.startswith("/")]:
            events.warn(f"the RUNPATH of {name} points to this machine: {some(local)}")
    if record.editable and not record.baseline:
        unknown = "edits of Python files are not known, and not exported"
        events.warn(f"in an editable install with no baseline, {unknown}")

    names = [name for name, build in store.names().items() if build == record.id]
    label = [*names[:1], str(record.id), record.digest[:8]]
    mode = files.readers_of(stored.values())
    if as_wheel:
        hint = "A wheel is made from the installed one. Export it without --wheel, or where that version is installed."
        switch.require_surroundings(session.project, record, made_for, f"build {record.id}", hint)
        path = _write_wheel(session, record, folder, label, mode)
    else:
        identities = (identity for target in record.targets.values() for identity in target.accelerated())
        confirmed = list(filter(session.confirmations.is_confirmed, identities))
        handed = {name: recordings.load(store, name) for name in handed_on}
        for name, recording in handed.items():
            data = recordings.folder_of(store, name) / recordings.DATA
            stored |= {file: data / file for file in recording.files}
        mode &= 0o600 if handed else files.readers_of([store.build_folder(record.id) / PATCH])
        manifest = archive.Manifest(record, made_for, confirmed, names, store.verdict(record), handed)
        path = folder / f"{'-'.join([record.package, *label])}{archive.SUFFIX}"
        with temporary.beside(path) as first:
            archive.write(first, manifest, stored, _patch(session, record), mode)
    size = path.stat().st_size
    return ExportReport(record.id, path.absolute(), size, standing.unconfirmed, events.texts("warning"))


def _patch(session: Session, record: Record) -> bytes | None:
    """The build's patch, narrowed to its sources if release 0.3.0 or an earlier one may have made it."""
    store, path = session.store, session.store.build_folder(record.id) / PATCH
    with session.events.optional("the source patch is left out"):
        if not path.exists():
            return None
        # A build from a file is given a `made_for` whichever release made it, but it has no list of inputs.
        if record.made_for and store.objects.inputs(next(iter(record.targets.values())).inputs):
            return path.read_bytes()
        used = sources.used(session.project, sources.read_by(store, record.targets), record.package_changes)
        return patch.narrowed(path.read_bytes(), used)
    return None


def _made_for_this_environment(session: Session, record: Record) -> Surroundings:
    """The surroundings of a build of 0.3.0 or earlier, which stored none. It is refused unless they are ours."""
    project, now = session.project, session.bare_fingerprints()

    def refuse(what: str, where: str) -> NoReturn:
        message = f"build {record.id} was made for another {what} than this environment has"
        raise UsageError("mismatch", message, f"Export it where {where}, or build it again.")

    if record.baseline and project.has_checkout and not project.editable:
        baseline, _ = baselines.find(project, session.scan(), session.digests)
        if baseline and baseline.commit != record.baseline:
            refuse(f"version of {record.package}", "that version is installed")
    for target in record.targets.values():
        inputs = session.store.objects.inputs(target.inputs)
        for setting in map(Setting, ("python", "torch")):
            if inputs and inputs.digests.get(setting) != now.of(setting):
                refuse(setting.name, f"{record.python} is as it was")
    return Surroundings.of(project)


def _write_wheel(session: Session, record: Record, folder: Path, label: Sequence[str], mode: int) -> Path:
    """Writes a standard wheel: the installed distribution as it was without buildkit, with one build's files in it.

    `label` names the build in the local version.
    """
    project = session.project
    if project.editable or not (project.python.wheel_record and project.python.package_version):
        message = f"{project.package} was not installed from a wheel here, so there is no distribution to start from"
        hint = "Export it without --wheel, or in an environment that has the wheel."
        raise UsageError("editable", message, hint)
    info = Path(project.python.wheel_record).parent
    local = re.sub(r"[^a-z0-9]+", ".", ".".join(["buildkit", *label]).lower()).strip(".")
    version = project.python.package_version + ("." if "+" in project.python.package_version else "+") + local
    stem, tag = f"{info.name.partition('-')[0]}-{version}", _wheel_tag(session, record, info)
    contents = dict(_originals(session, info, stem))
    for name, file in record.installs().items():
        in_wheel = project.in_wheel(name).replace(f"{info.name}/", f"{stem}.dist-info/")
        contents.pop(in_wheel, None)
        if file:
            contents[in_wheel] = (session.store.objects.path(file.sha256), file.executable)

    path, rows = folder / f"{stem}-{tag}.whl", []
    with (
        temporary.beside(path) as first,
        files.replacing(first, durable=True, mode=mode) as stream,
        zipfile.ZipFile(stream, "w") as wheel,
    ):

        def add(name: str, content: bytes, *, executable: bool = False) -> None:
            entry = zipfile.ZipInfo(name, _NO_TIME)
            entry.external_attr = (0o100755 if executable else 0o100644) << 16
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED, 1)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
            rows.append([name, f"sha256={digest}", str(len(content))])

        for name in sorted(contents, key=lambda name: (".dist-info/" in name, name)):
            source, executable = contents[name]
            content = files.read(source)
            if name == f"{stem}.dist-info/METADATA":
                content = re.sub(rb"(?m)^Version: [^\r\n]*", f"Version: {version}".encode(), content, count=1)
            elif name.startswith(f"{stem}.data/scripts/"):
                content = re.sub(rb"\A#!\S*python[\d.]*", b"#!python", content)
            add(name, content, executable=executable)
        described = f"Wheel-Version: 1.0\nGenerator: buildkit\nRoot-Is-Purelib: false\nTag: {tag}\n"
        add(f"{stem}.dist-info/WHEEL", described.encode())
        listing = io.StringIO()
        csv.writer(listing, lineterminator="\n").writerows([*rows, [f"{stem}.dist-info/RECORD", "", ""]])
        add(f"{stem}.dist-info/RECORD", listing.getvalue().encode())
    return path


def _originals(session: Session, info: Path, stem: str) -> Iterator[tuple[str, tuple[Path, bool]]]:
    """Each file's name in the wheel, where it is, and whether it is executable."""
    project, site, patched, missing = session.project, session.site, [], []
    prefix, generated = Path(project.python.executable).parents[1], _generated_scripts(info)
    rows = filter(None, csv.reader(files.read_text(info / "RECORD").splitlines()))
    for listed in dict.fromkeys([*(row[0] for row in rows), f"{info.name}/METADATA"]):
        source = Path(os.path.normpath(info.parent / listed))
        name, path = listed, project.path_from_wheel(listed)
        is_left_out = source.parent == info and source.name in _ADDED + _WRITTEN_ANEW
        if is_left_out or source.parent.name == "__pycache__":
            continue
        if source.is_relative_to(info):
            name = f"{stem}.dist-info/{source.relative_to(info)}"
            source = (path in site.originals.digests and site.originals.checked_copy_of(path)) or source
        elif source.is_relative_to(info.parent):
            if site.originals.digests.get(path) == ABSENT:
                continue
            if path in site.originals.digests:
                source = site.originals.checked_copy_of(path) or source
            if source.is_file() and not site.wheel.wrote(path, source) and site.wheel.lists(path):
                patched.append(listed)
        elif source.parent.name != "bin":
            name = f"{stem}.data/data/{os.path.relpath(source, prefix)}"
        elif source.name in generated:
            continue
        else:
            name = f"{stem}.data/scripts/{source.name}"
        if "/../" in name:
            message = f"{source} lies outside {prefix}, where no wheel can put it"
            raise Failure("export", message, "Export it without --wheel.")
        if source.is_file():
            yield name, (source, os.access(source, os.X_OK))
        else:
            missing.append(listed)
    changed = "was changed after it was installed, and goes in as it is"
    for names, state in ((patched, changed), (missing, "is gone")):
        if names:
            session.events.warn(f"of the installed distribution, {some(names)} {state}")


def _generated_scripts(info: Path) -> set[str]:
    """The scripts that an installer makes from the entry points."""
    points = configparser.ConfigParser(delimiters=["="], interpolation=None, strict=False)
    points.optionxform = str  # type: ignore[assignment,method-assign]
    points.read(info / "entry_points.txt", "utf-8")
    return {name for kind in ("console_scripts", "gui_scripts") if kind in points for name in points[kind]}


def _wheel_tag(session: Session, record: Record, info: Path) -> str:
    """The wheel's tag. It is never manylinux: the libraries were built against this machine's."""
    python, platform = session.project.python, re.sub(r"[-.]", "_", sysconfig.get_platform())
    described = files.read_text(info / "WHEEL") if (info / "WHEEL").exists() else ""
    stable = re.search(r"^Tag: (cp\d+-abi3)-", described, re.MULTILINE)
    if stable and not any(".cpython-" in name for name in record.libraries()):
        return f"{stable[1]}-{platform}"
    abi = python.suffixes[0].split("-")[1]
    return f"cp{re.sub(r'[a-z]', '', abi)}-cp{abi}-{platform}"
