"""Times fresh CMake configures of the same sources on different disks."""

import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from buildkit.backends.cmake import cmake_presets
from buildkit.base import files, mounts, process, units
from buildkit.base.errors import Failure
from buildkit.base.events import Activity
from buildkit.model.project import Project, WorkDir
from buildkit.project import advice
from buildkit.session import Session
from buildkit.source.overlay import Overlay

# A smaller difference is not worth moving anything for, however steady the runs.
_NEGLIGIBLE = 0.1
_LATENCY_SAMPLES = 30


class _Place(NamedTuple):
    label: str
    path: Path
    sources: Path
    build: Path


def bench_configure(session: Session, extra: list[Path], runs: int) -> dict[str, Any]:
    project = session.project
    snapshot = session.scan().snapshot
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
        if _writes_among_sources(project, work):
            shared = with_copy("checkout", project.checkout, state)
        else:
            shared = _Place(
                "checkout", project.checkout, project.checkout, stack.enter_context(_scratch_in(state))
            )
        places = [shared, work, *(with_copy(str(path), path, path) for path in extra)]
        mixed = _Place(
            "sources there, build tree here", project.checkout, shared.sources, work.build.with_name("mixed")
        )
        times: list[list[float]] = [[] for _ in (*places, mixed)]
        for run in range(runs + 1):
            for place, seconds in zip([*places, mixed], times, strict=True):
                name = f"{place.label}: {f'run {run} of {runs}' if run else 'warm-up'}"
                session.events.progress([Activity(name, time.time(), seconds[-1] if seconds else None)])
                seconds.append(_configure(project, place))
                session.events.say("configure", f"{name}  {units.duration(seconds[-1])}")
        session.events.progress([])
        locations: list[dict[str, Any]] = [
            _summary(place, seconds[1:])
            | {"filesystem": mounts.filesystem(place.build), "latency_ms": _latency(place.build)}
            for place, seconds in zip(places, times, strict=False)
        ]
    report: dict[str, Any] = {
        "ok": True,
        "runs": runs,
        "locations": locations,
        "mixed": _summary(mixed, times[-1][1:]),
        "ratio": round(locations[0]["median_s"] / locations[1]["median_s"], 2),
        "overlay_s": round(overlay_seconds, 2),
        "files": len(snapshot.files),
    }
    return report | {"advice": advise(report)}


def advise(report: dict[str, Any]) -> list[str]:
    checkout, work, *others = report["locations"]
    lines = []
    if _is_faster(work, checkout):
        saving = checkout["median_s"] - work["median_s"]
        lines.append(
            f"The work dir configures {report['ratio']:.1f} times as fast as the checkout's disk. The overlay costs "
            f"{units.duration(report['overlay_s'])} once, and saves {units.duration(saving)} on each configure."
        )
        if not _is_faster(work, report["mixed"]):
            lines.append("It is the build tree's place that matters: with plain CMake, put -B on local disk.")
    elif _is_faster(checkout, work):
        lines.append("The work dir is slower than the checkout's disk. Set work_dir to a faster local disk.")
    else:
        lines.append(
            "No difference between the checkout's disk and the work dir, beyond the spread of the runs."
        )
    best = min(others, key=lambda location: location["median_s"], default=None)
    if best and _is_faster(best, work):
        lines.append(
            f"{best['path']} is faster than the work dir: set work_dir to a folder of your own in it."
        )
    elif best:
        lines.append("No other folder is faster than the work dir.")
    return lines


def _is_faster(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return bool(one["max_s"] < other["min_s"] and one["median_s"] < other["median_s"] * (1 - _NEGLIGIBLE))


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


def _writes_among_sources(project: Project, place: _Place) -> bool:
    def times() -> dict[Path, int]:
        return {
            path: path.lstat().st_mtime_ns
            for path in place.sources.rglob("*")
            if path.name != cmake_presets.FILE
        }

    before = times()
    _configure(project, place)
    return times() != before


def _configure(project: Project, place: _Place) -> float:
    build = place.build
    build.mkdir(exist_ok=True)
    # What was fetched stays, so that only the warm-up downloads it.
    for entry in build.glob("*"):
        if entry.name != "_deps":
            if entry.is_dir() and not entry.is_symlink():
                files.remove_tree(entry)
            else:
                entry.unlink()
    variables = cmake_presets.fetched_sources(project) | project.cache_variables
    variables["CMAKE_MAKE_PROGRAM"] = project.toolchain.ninja
    command = [project.toolchain.cmake, "-GNinja", "-S", str(place.sources), "-B", str(build)]
    if project.config.cmake_preset:
        if place.sources != project.checkout:
            presets = place.sources / cmake_presets.PROJECT_FILE
            files.write_if_changed(presets.with_name(cmake_presets.FILE), presets.read_bytes())
        command += ["--preset", project.config.cmake_preset]
    start = time.monotonic()
    command += [f"-D{name}={value}" for name, value in variables.items()]
    done = process.run(command, cwd=build, env=project.build_env)
    if done.code:
        message = f"CMake could not configure the project in {place.path}:\n{done.stderr.strip()}"
        raise Failure("configure", message, advice.for_failure(done.stderr, "configure"))
    return time.monotonic() - start


def _summary(place: _Place, seconds: list[float]) -> dict[str, Any]:
    figures = {"median_s": statistics.median(seconds), "min_s": min(seconds), "max_s": max(seconds)}
    return {
        "label": place.label,
        "path": str(place.path),
        **{key: round(value, 3) for key, value in figures.items()},
    }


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
        seconds = []
        for path in paths:
            start = time.perf_counter()
            operation(path)
            seconds.append(time.perf_counter() - start)
        found[name] = round(statistics.median(seconds) * 1000, 3)
    return found
