"""Times fresh configures of the same sources on different disks."""

import contextlib
import functools
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from buildkit.backends.api import Backend, BuildContext
from buildkit.backends.choose import backend_for
from buildkit.base import mounts, process, units
from buildkit.base.events import Activity
from buildkit.model.project import WorkDir
from buildkit.project.fingerprints import Fingerprints
from buildkit.session import Session
from buildkit.source.overlay import PRESETS, Overlay

# A smaller difference is not worth moving anything for, however steady the runs.
_NEGLIGIBLE = 0.1
_LATENCY_SAMPLES = 30


class _Place(NamedTuple):
    label: str
    path: Path
    sources: Path
    build: Path


class Timing(msgspec.Struct, frozen=True, omit_defaults=True):
    label: str
    path: str
    median_s: float
    min_s: float
    max_s: float
    filesystem: str | None = None
    latency_ms: dict[str, float] = {}


class BenchReport(msgspec.Struct, frozen=True):
    runs: int
    # The checkout's disk, the work dir, and any others.
    locations: list[Timing]
    # The sources on the checkout's disk, and the build tree in the work dir.
    mixed: Timing
    ratio: float
    overlay_s: float
    files: int
    advice: list[str] = []


def bench_configure(session: Session, extra: list[Path], runs: int) -> BenchReport:
    project = session.project
    snapshot = session.scan().snapshot
    fingerprints = Fingerprints(project, snapshot, session.digests)
    backend = backend_for(BuildContext(project, fingerprints, session.digests, session.events))
    with process.supervised(), contextlib.ExitStack() as stack:

        def with_copy(label: str, path: Path, parent: Path) -> _Place:
            scratch = stack.enter_context(_scratch_in(parent))
            session.events.progress([Activity(f"{label}: copying the sources", time.time())])
            Overlay(WorkDir(scratch, scratch)).sync(project.checkout, snapshot, session.events)
            return _Place(label, path, scratch / "src", scratch / "build")

        start = time.monotonic()
        work = with_copy("work dir", project.work.cache.parent, project.work.cache.parent)
        overlay_seconds = time.monotonic() - start
        # Nothing in the checkout but .buildkit/ may be written to. Where that allows it, the checkout itself
        # is timed: on a slow disk each further folder in a path costs a request, so a copy would be slower.
        state = project.checkout / ".buildkit"
        if _writes_among_sources(backend, work):
            shared = with_copy("checkout", project.checkout, state)
        else:
            build = stack.enter_context(_scratch_in(state))
            shared = _Place("checkout", project.checkout, project.checkout, build)
        places = [shared, work, *(with_copy(str(path), path, path) for path in extra)]
        mixed_build = work.build.with_name("mixed")
        mixed = _Place("sources there, build tree here", project.checkout, shared.sources, mixed_build)
        times: dict[_Place, list[float]] = {place: [] for place in (*places, mixed)}
        for run in range(runs + 1):
            for place, seconds in times.items():
                name = f"{place.label}: {f'run {run} of {runs}' if run else 'warm-up'}"
                session.events.progress([Activity(name, time.time(), seconds[-1] if seconds else None)])
                seconds.append(backend.time_configure(place.sources, place.build))
                session.events.say("configure", f"{name}  {units.duration(seconds[-1])}")
        session.events.progress([])
        locations = [_with_disk(_timing(place, times[place]), place.build) for place in places]
        mixed_timing = _timing(mixed, times[mixed])
    ratio = round(locations[0].median_s / locations[1].median_s, 2)
    report = BenchReport(runs, locations, mixed_timing, ratio, round(overlay_seconds, 2), len(snapshot.files))
    return msgspec.structs.replace(report, advice=advise(report))


def advise(report: BenchReport) -> list[str]:
    checkout, work, *others = report.locations
    lines = []
    if _is_faster(work, checkout):
        saving = checkout.median_s - work.median_s
        lines.append(
            f"The work dir configures {report.ratio:.1f} times as fast as the checkout's disk. The overlay costs "
            f"{units.duration(report.overlay_s)} once, and saves {units.duration(saving)} on each configure."
        )
        if not _is_faster(work, report.mixed):
            lines.append("It is the build tree's place that matters: with plain CMake, put -B on local disk.")
    elif _is_faster(checkout, work):
        lines.append("The work dir is slower than the checkout's disk. Set work_dir to a faster local disk.")
    else:
        lines.append(
            "No difference between the checkout's disk and the work dir, beyond the spread of the runs."
        )
    best = min(others, key=lambda location: location.median_s, default=None)
    if best and _is_faster(best, work):
        lines.append(f"{best.path} is faster than the work dir: set work_dir to a folder of your own in it.")
    elif best:
        lines.append("No other folder is faster than the work dir.")
    return lines


def _is_faster(one: Timing, other: Timing) -> bool:
    return one.max_s < other.min_s and one.median_s < other.median_s * (1 - _NEGLIGIBLE)


@contextlib.contextmanager
def _scratch_in(parent: Path) -> Iterator[Path]:
    existed = parent.exists()
    parent.mkdir(exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix="buildkit-bench-", dir=parent) as folder:
            yield Path(folder)
    finally:
        if not existed:
            with contextlib.suppress(OSError):
                parent.rmdir()


def _writes_among_sources(backend: Backend, place: _Place) -> bool:
    def times() -> dict[Path, int]:
        return {path: path.lstat().st_mtime_ns for path in place.sources.rglob("*") if path.name != PRESETS}

    before = times()
    backend.time_configure(place.sources, place.build)
    return times() != before


def _timing(place: _Place, seconds: list[float]) -> Timing:
    """Sums up the runs in a place, without the first, which is the warm-up."""
    median, least, most = (round(each(seconds[1:]), 3) for each in (statistics.median, min, max))
    return Timing(place.label, str(place.path), median, least, most)


def _with_disk(timing: Timing, folder: Path) -> Timing:
    return msgspec.structs.replace(timing, filesystem=mounts.filesystem(folder), latency_ms=_latency(folder))


def _latency(folder: Path) -> dict[str, float]:
    """The median milliseconds of each operation that a configure does thousands of."""
    paths = [folder / f"probe-{number}" for number in range(_LATENCY_SAMPLES)]
    operations = {
        "create": lambda path: path.write_bytes(b"x"),
        "stat": os.stat,
        "read": Path.read_bytes,
        "delete": os.unlink,
    }
    found = {}
    for name, operation in operations.items():
        seconds = [timeit.timeit(functools.partial(operation, path), number=1) for path in paths]
        found[name] = round(statistics.median(seconds) * 1000, 3)
    return found
