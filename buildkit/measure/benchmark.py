"""Two stored builds under any benchmark, with no service: each in its view, and run in pairs. Nothing is installed."""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from buildkit.base import digests, process
from buildkit.base.errors import Failure, some
from buildkit.install import view
from buildkit.measure import figures, noise
from buildkit.model.record import Record
from buildkit.session import Session

DURATION = "workload_seconds"
# Unless the user says how many pairs: these many, and then more for as long as that takes.
LEAST_PAIRS, MOST_PAIRS, PATIENCE_S = 5, 20, 30
_TAIL_BYTES = 3000


class BenchmarkRun(msgspec.Struct, frozen=True):
    build: int
    metrics: dict[str, float]


class Benchmark(NamedTuple):
    """A command in one build's view."""

    session: Session
    record: Record
    command: Sequence[str]
    # Files that the command writes.
    written: Sequence[Path]
    variables: dict[str, str]
    output: Path

    def measure(self, **env: str) -> figures.Figures:
        # Such as that of --benchmark_out=FILE, or of --benchmark-json FILE.
        words = (word for word in self.command if word.endswith(".json") or "_out=" in word)
        named = [Path(word.rpartition("=")[2]) for word in words]
        before = {path: _stamp(path) for path in (*named, *self.written)}
        seconds = self._run(env)
        numbers, unread = figures.of_output(self.output)
        for path, stamp in before.items():
            if _stamp(path) not in (None, stamp):
                found = figures.of_file(path)
                numbers, unread = numbers | found.numbers, unread + found.unread
            elif path in self.written:
                raise Failure("results", f"the benchmark did not write {path}", "Correct --results.")
        for remark in unread[:3]:
            self.session.events.warn(f"a figure of the benchmark's is left out: {remark}")
        return figures.Figures(numbers | {DURATION: seconds}, unread)

    def warm_up(self) -> figures.Figures:
        """This run is not counted. The loader lists what it loads in it, which shows that the build is what runs."""
        project, record = self.session.project, self.record
        with tempfile.TemporaryDirectory() as folder:
            found = self.measure(LD_DEBUG="libs", LD_DEBUG_OUTPUT=f"{folder}/loaded")
            logs = (os.fsdecode(path.read_bytes()) for path in Path(folder).iterdir())
            loaded = {path for log in logs for path in re.findall(r"calling init: (.+)", log)}
        ours = {project.in_wheel(path): record.outputs()[path].digest for path in record.libraries()}
        # By the folder too: torch has a `_C` of its own.
        paths = [
            os.path.abspath(path) for path in loaded if os.path.isfile(path) and "/torch/_C." not in path
        ]
        copies = {
            path: digest for path in paths for name, digest in ours.items() if path.endswith(f"/{name}")
        }
        if others := [path for path, digest in copies.items() if digests.of_file(path) != digest]:
            hint = f"Have it import {project.package}, in a Python that keeps PYTHONPATH and runs without -I, -E or -S."
            raise Failure(
                "shadowed", f"the benchmark loads {some(others)}, which is not build {record.id}'s", hint
            )
        if not copies:
            self.session.events.warn(
                f"the benchmark was not seen to load {some(ours)}, so it may measure neither build"
            )
        return found

    def _run(self, env: dict[str, str]) -> float:
        errors, start = self.output.with_name("errors"), time.perf_counter()
        env = self.session.project.service_env | self.variables | env
        with (
            self.output.open("wb") as stdout,
            errors.open("wb") as stderr,
            process.started(self.command, env=env, stdout=stdout, stderr=stderr) as child,
        ):
            code = child.wait()
            seconds = time.perf_counter() - start
        if code:
            said = (_tail(self.output) + _tail(errors)).strip()[-_TAIL_BYTES:]
            message = f"with build {self.record.id}, the benchmark {process.describe_exit(code)}:\n{said}"
            raise Failure("workload", message, f"Run it by hand after `buildkit use {self.record.id}`.")
        return seconds


@contextlib.contextmanager
def on(
    session: Session, record: Record, command: Sequence[str], written: Sequence[Path] = ()
) -> Iterator[Benchmark]:
    with tempfile.TemporaryDirectory() as folder, process.supervised():
        private = view.of_build(session.site, session.store, record, Path(folder))
        yield Benchmark(session, record, command, written, private.variables, Path(folder, "output"))


def alternate(
    session: Session, a: Record, b: Record, command: Sequence[str], written: Sequence[Path], pairs: int | None
) -> tuple[list[BenchmarkRun], dict[str, noise.MetricChange]]:
    sides: tuple[list[BenchmarkRun], list[BenchmarkRun]] = ([], [])
    done: list[BenchmarkRun] = []
    with on(session, a, command, written) as first, on(session, b, command, written) as second:
        first.warm_up()
        second.warm_up()
        deadline = time.monotonic() + PATIENCE_S
        for number in range(pairs or MOST_PAIRS):
            if not pairs and number >= LEAST_PAIRS and time.monotonic() > deadline:
                break
            session.events.say("compare", f"pair {number + 1}" + (f" of {pairs}" if pairs else ""))
            for side in noise.order_of_pair(number):
                benchmark = (first, second)[side]
                done.append(BenchmarkRun(benchmark.record.id, benchmark.measure().numbers))
                sides[side].append(done[-1])
    names = dict.fromkeys(name for run in done for name in run.metrics)
    everywhere = [name for name in names if all(name in run.metrics for run in done)]
    if partial := [name for name in names if name not in everywhere]:
        session.events.warn(f"not every run gave {some(partial, 3)}, so that is left out")
    return done, {
        name: noise.paired(*([run.metrics[name] for run in runs] for runs in sides)) for name in everywhere
    }


def _tail(path: Path) -> str:
    with path.open("rb") as stream:
        stream.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return stream.read().decode(errors="replace")


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_mtime_ns, path.stat().st_ino) if os.path.isfile(path) else None
