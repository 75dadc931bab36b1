"""A standard wheel: the installed distribution as it was without buildkit, with one build's files in it."""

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

from buildkit.base import files, temporary
from buildkit.base.digests import ABSENT
from buildkit.base.errors import Failure, UsageError, some
from buildkit.model.record import Record
from buildkit.session import Session

# What an installer adds, and what is written anew.
_ADDED = ("INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json")
_WRITTEN_ANEW = ("RECORD", "RECORD.jws", "RECORD.p7s", "WHEEL")
_NO_TIME = (1980, 1, 1, 0, 0, 0)


def write(session: Session, record: Record, folder: Path, label: Sequence[str], mode: int) -> Path:
    """Writes the wheel into `folder`. `label` names the build in the local version."""
    project = session.project
    if project.editable or not (project.python.wheel_record and project.python.package_version):
        message = f"{project.package} was not installed from a wheel here, so there is no distribution to start from"
        hint = "Export it without --wheel, or in an environment that has the wheel."
        raise UsageError("editable", message, hint)
    info = Path(project.python.wheel_record).parent
    local = re.sub(r"[^a-z0-9]+", ".", ".".join(["buildkit", *label]).lower()).strip(".")
    version = project.python.package_version + ("." if "+" in project.python.package_version else "+") + local
    stem, tag = f"{info.name.partition('-')[0]}-{version}", _tag(session, record, info)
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


def _tag(session: Session, record: Record, info: Path) -> str:
    """The wheel's tag. It is never manylinux: the libraries were built against this machine's."""
    python, platform = session.project.python, re.sub(r"[-.]", "_", sysconfig.get_platform())
    described = files.read_text(info / "WHEEL") if (info / "WHEEL").exists() else ""
    stable = re.search(r"^Tag: (cp\d+-abi3)-", described, re.MULTILINE)
    if stable and not any(".cpython-" in name for name in record.libraries()):
        return f"{stable[1]}-{platform}"
    abi = python.suffixes[0].split("-")[1]
    return f"cp{re.sub(r'[a-z]', '', abi)}-cp{abi}-{platform}"
