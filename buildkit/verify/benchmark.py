"""Two stored builds under any benchmark, with no service: installed in turn, and run in pairs."""

import os
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from buildkit.base import digests, process, secrets
from buildkit.base.errors import Failure, UsageError, some
from buildkit.builds import switch
from buildkit.model.record import Record
from buildkit.session import Session
from buildkit.verify import figures, results, spread

DURATION = "workload_seconds"
# Unless the user says how many pairs: these many, and then more for as long as that takes.
LEAST_PAIRS, MOST_PAIRS, PATIENCE_S = 5, 20, 30


class BenchmarkRun(msgspec.Struct, frozen=True):
    build: int
    metrics: dict[str, float]


def alternate(
    session: Session, a: Record, b: Record, command: Sequence[str], written: Sequence[Path], pairs: int | None
) -> tuple[list[BenchmarkRun], dict[str, spread.MetricChange]]:
    """`session` must be exclusive, and its pin is left to the caller. `written` are files that the command writes."""
    secrets.learn_from_command(" ".join(command))
    for record in (a, b):
        _warm_up(session, record, command)
    sides: tuple[list[BenchmarkRun], list[BenchmarkRun]] = ([], [])
    done: list[BenchmarkRun] = []
    deadline = time.monotonic() + PATIENCE_S
    for number in range(pairs or MOST_PAIRS):
        if not pairs and number >= LEAST_PAIRS and time.monotonic() > deadline:
            break
        session.events.say("compare", f"pair {number + 1}" + (f" of {pairs}" if pairs else ""))
        # B, A, A, B: neither is always the one that runs first.
        for side in (0, 1) if number % 2 else (1, 0):
            record = (a, b)[side]
            done.append(BenchmarkRun(record.id, _measure(session, record, command, written)))
            sides[side].append(done[-1])
    return done, {
        name: spread.paired(*([run.metrics[name] for run in runs] for runs in sides))
        for name in done[0].metrics
        if all(name in run.metrics for run in done)
    }


def _run(session: Session, record: Record, command: Sequence[str], **env: str) -> tuple[str, float]:
    """What it printed, and its seconds."""
    if not switch.holds(session, record):
        switch.install(session, record)
        session.site.reload()
    start = time.perf_counter()
    done = process.run(command, env=session.project.service_env | env)
    if done.code:
        output = (done.stdout + done.stderr).strip()[-3000:]
        message = f"with build {record.id}, the benchmark {process.describe_exit(done.code)}:\n{output}"
        raise Failure("workload", message, f"Run it by hand after `buildkit use {record.id}`.")
    return done.stdout, time.perf_counter() - start


def _warm_up(session: Session, record: Record, command: Sequence[str]) -> None:
    """This run is not counted. The loader lists what it loads in it, which shows that the build is what runs."""
    with tempfile.TemporaryDirectory() as folder:
        _run(session, record, command, LD_DEBUG="libs", LD_DEBUG_OUTPUT=f"{folder}/loaded")
        logs = (os.fsdecode(path.read_bytes()) for path in Path(folder).iterdir())
        loaded = {path for log in logs for path in re.findall(r"calling init: (.+)", log)}
    ours = {session.project.in_wheel(path): record.outputs()[path].digest for path in record.libraries()}
    # By the folder too: torch has a `_C` of its own.
    paths = [os.path.abspath(path) for path in loaded if os.path.isfile(path) and "/torch/_C." not in path]
    copies = {path: digest for path in paths for name, digest in ours.items() if path.endswith(f"/{name}")}
    if others := [path for path, digest in copies.items() if digests.of_file(path) != digest]:
        hint = (
            f"Run it with {session.project.python.executable}, in a folder that has no copy of the package."
        )
        raise Failure(
            "shadowed", f"the benchmark loads {some(others)}, which is not build {record.id}'s", hint
        )
    if not copies:
        session.events.warn(
            f"the benchmark was not seen to load {some(ours)}, so it may measure neither build"
        )


def _measure(
    session: Session, record: Record, command: Sequence[str], written: Sequence[Path]
) -> dict[str, float]:
    # Such as that of --benchmark_out=FILE, or of --benchmark-json FILE.
    named = [Path(word.rpartition("=")[2]) for word in command if word.endswith(".json") or "_out=" in word]
    before = {path: _stamp(path) for path in (*named, *written)}
    text, seconds = _run(session, record, command)
    found = figures.read(text[-results.LIMIT :])
    for path, stamp in before.items():
        if _stamp(path) in (None, stamp):
            if path in written:
                raise Failure("results", f"the benchmark did not write {path}", "Correct --results.")
        elif path.stat().st_size > results.LIMIT:
            raise UsageError(
                "limit", f"{path} is over the limit of 256 MB for results", "Have it write less."
            )
        else:
            found |= figures.read(path.read_text("utf-8-sig", errors="replace"))
    return found | {DURATION: seconds}


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_mtime_ns, path.stat().st_ino) if os.path.isfile(path) else None
