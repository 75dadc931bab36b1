"""Two builds or drafts under any benchmark, with no service: each runs in its view, in turns. Nothing is installed."""

import contextlib
import functools
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from buildkit.base import digests, process
from buildkit.base.errors import Failure, some
from buildkit.install import view
from buildkit.measure import evidence, figures, noise, turns
from buildkit.model.record import Record
from buildkit.model.replay import name_of
from buildkit.session import Session

DURATION = "workload_seconds"
# Unless the user says how many pairs: these many, and then more for as long as that takes.
_LEAST_PAIRS, _MOST_PAIRS, _PATIENCE_S = 5, 20, 30


class Version(NamedTuple):
    """A build or a draft that a command can run on."""

    # None for a draft.
    build: int | None
    # Each library's digest, by its path.
    libraries: dict[str, str]
    make_view: Callable[[Path], view.View]

    @classmethod
    def of_build(cls, session: Session, record: Record) -> "Version":
        libraries = {path: record.outputs()[path].digest for path in record.libraries()}
        make_view = functools.partial(view.of_build, session.site, session.store, record)
        return cls(record.id, libraries, make_view)


class Benchmark(NamedTuple):
    """A command in one version's view."""

    session: Session
    version: Version
    command: Sequence[str]
    # Files that the command must write.
    results: Sequence[Path]
    variables: dict[str, str]
    output: Path

    def measure(self, **env: str) -> figures.Figures:
        # Such as that of --benchmark_out=FILE, or of --benchmark-json FILE.
        words = (word for word in self.command if word.endswith(".json") or "_out=" in word)
        named = [Path(word.rpartition("=")[2]) for word in words]
        before = {path: _stamp(path) for path in (*named, *self.results)}
        seconds = self._run(env)
        numbers, unread = figures.of_output(self.output)
        for path, stamp in before.items():
            if _stamp(path) not in (None, stamp):
                found = figures.of_file(path)
                numbers, unread = numbers | found.numbers, unread + found.unread
            elif path in self.results:
                raise Failure("results", f"the benchmark did not write {path}", "Correct --results.")
        for remark in unread[:3]:
            self.session.events.warn(f"a figure of the benchmark's is left out: {remark}")
        return figures.Figures(numbers | {DURATION: seconds}, unread)

    def warm_up(self) -> figures.Figures:
        """Runs the command once, uncounted, and checks by the loader's log that this version is what it loads."""
        project = self.session.project
        with tempfile.TemporaryDirectory() as folder:
            found = self.measure(LD_DEBUG="libs", LD_DEBUG_OUTPUT=f"{folder}/loaded")
            logs = (os.fsdecode(path.read_bytes()) for path in Path(folder).iterdir())
            loaded = {path for log in logs for path in re.findall(r"calling init: (.+)", log)}
        ours = {project.in_wheel(path): digest for path, digest in self.version.libraries.items()}
        # By the folder too: torch has a `_C` of its own.
        paths = [os.path.abspath(p) for p in loaded if os.path.isfile(p) and "/torch/_C." not in p]
        copies = {path: ours[name] for path in paths for name in ours if path.endswith(f"/{name}")}
        if others := [path for path, digest in copies.items() if digests.of_file(path) != digest]:
            message = f"the benchmark loads {some(others)}, which is not {name_of(self.version.build)}'s"
            hint = f"Have it import {project.package}, in a Python that keeps PYTHONPATH and runs without -I, -E or -S."
            raise Failure("shadowed", message, hint)
        if not copies:
            warning = f"the benchmark was not seen to load {some(ours)}, so it may measure neither build"
            self.session.events.warn(warning)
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
            said = (evidence.tail(self.output) + evidence.tail(errors)).strip()[-evidence.TAIL_BYTES :]
            build = self.version.build
            message = f"with {name_of(build)}, the benchmark {process.describe_exit(code)}:\n{said}"
            how = f"after `buildkit use {build}`" if build else "under `buildkit try`"
            raise Failure("workload", message, f"Run it by hand {how}.")
        return seconds


@contextlib.contextmanager
def on(
    session: Session, version: Version, command: Sequence[str], results: Sequence[Path] = ()
) -> Iterator[Benchmark]:
    with tempfile.TemporaryDirectory() as folder, process.supervised():
        private = version.make_view(Path(folder))
        yield Benchmark(session, version, command, results, private.variables, Path(folder, "output"))


def alternate(
    session: Session,
    a: Version,
    b: Version,
    command: Sequence[str],
    results: Sequence[Path],
    pairs: int | None,
) -> tuple[list[tuple[int, dict[str, float]]], dict[str, noise.MetricChange]]:
    """Runs the command on both builds in turn. Returns each run's side and figures, and each figure's change."""
    runs: list[tuple[int, dict[str, float]]] = []

    def measure(side: int) -> dict[str, float]:
        numbers = sides[side].measure().numbers
        runs.append((side, numbers))
        return numbers

    def rounds() -> Iterator[Sequence[int]]:
        deadline = time.monotonic() + _PATIENCE_S
        for number, order in enumerate(turns.alternating(pairs or _MOST_PAIRS)):
            if not pairs and number >= _LEAST_PAIRS and time.monotonic() > deadline:
                return
            session.events.say("compare", f"pair {number + 1}" + (f" of {pairs}" if pairs else ""))
            yield order

    with on(session, a, command, results) as first, on(session, b, command, results) as second:
        sides = first, second
        first.warm_up()
        second.warm_up()
        changes = noise.of_runs(*turns.take(measure, rounds()))
    if partial := dict.fromkeys(name for _, numbers in runs for name in numbers if name not in changes):
        session.events.warn(f"not every run gave {some(partial, 3)}, so that is left out")
    return runs, changes


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_mtime_ns, path.stat().st_ino) if os.path.isfile(path) else None
