"""Warns of live processes that still run an older build. With none, it only reads each process's maps."""

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple


class OnDisk(NamedTuple):
    """What is installed, as the first arguments of `warnings`."""

    libraries: list[str]
    build: int
    installed_at: float
    package: str


def warnings(
    libraries: list[str],
    build: int,
    installed_at: float,
    package: str,
    *,
    known: Callable[[str], Iterable[tuple[int, os.PathLike[str]]]] = lambda library: (),
) -> list[str]:
    """A warning for each process that runs other code than the pinned `libraries` in the folder `package`.

    `known` gives, for a library's path, the stored builds' ids and files, to name the build that is run.
    """
    if not libraries:
        return []
    # Wherever in site-packages the old file was moved to, its name still starts as the module's does.
    site = os.fsencode(os.path.dirname(package))
    stems = [b"/%s." % os.fsencode(os.path.basename(path).partition(".")[0]) for path in libraries]
    pids = [pid for pid in os.listdir("/proc") if pid.isdigit() and _maps_any(pid, site, stems)]
    if not pids:
        return []

    from buildkit.install import loaded, processes

    extension = loaded.Extension(libraries, package, installed_at, known)
    findings = ((process, loaded.judge(process, extension)) for process in processes.each(map(int, pids)))
    return [
        f"{process} {finding.text}, not build {build}: restart it, and recapture its graphs"
        for process, finding in findings
        if finding and finding.status == "fail"
    ]


def _maps_any(pid: str, site: bytes, stems: list[bytes]) -> bool:
    try:
        with open(f"/proc/{pid}/maps", "rb") as stream:
            maps = stream.read()
    except OSError:
        return False
    return site in maps and any(stem in maps for stem in stems)
