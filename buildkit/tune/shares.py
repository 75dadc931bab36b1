"""Where a recorded program's time went on the device: the share of each kernel, and where that is written."""

import contextlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from buildkit.accelerate.draft import cpp_text
from buildkit.base import files
from buildkit.binary import names
from buildkit.model import inputs
from buildkit.model.record import Record
from buildkit.model.replay import Call, Share
from buildkit.model.snapshot import SOURCE_SUFFIXES
from buildkit.session import Session

FOLDER = "times"
# As probes/ops/recorded_times.py labels a launch by a graph.
_GRAPH = "a graph"
_COMMENT = re.compile(cpp_text.COMMENT)
# A label, which is mostly an op, and a kernel.
_Seconds = defaultdict[tuple[str, str], float]


class _Note(Struct, frozen=True):
    """One line of what a process has sampled."""

    # Of a window: each row has a label, a kernel and its seconds.
    rows: list[tuple[str, str, float]] = []
    weight: float = 0
    on_card: bool = False
    # Whether the warm-up is over from here on, and why there are no more windows.
    is_warm: bool = False
    stopped: str = ""
    # A Python function or a Triton kernel: its name, its file and its line.
    defined: tuple[str, str, int] | None = None


def collect(session: Session, build: Record | None, folder: Path, calls: list[Call]) -> list[Share]:
    """The shares in a recorder's folder, the largest op's first. Those that cannot be judged have no op."""
    processes = [list(_notes_in(path)) for path in sorted((folder / FOLDER).iterdir())]
    notes = [note for process in processes for note in process]
    for reason in {note.stopped for note in notes} - {""}:
        session.events.warn(f"the device's time was not sampled to the end: {reason}")
    seconds = _judged(_by_op(processes), calls)
    total, of_op = sum(seconds.values()), defaultdict[str, float](float)
    for (op, _), each in seconds.items():
        of_op[op] += each
    sources = _Sources(session, build, [note.defined for note in notes if note.defined])
    ranked = sorted(filter(seconds.get, seconds), key=lambda key: (not key[0], -of_op[key[0]], -seconds[key]))
    return [
        Share(op or None, kernel or None, sources.of(op, kernel), round(100 * seconds[op, kernel] / total, 3))
        for op, kernel in ranked
    ]


def _notes_in(path: Path) -> Iterator[_Note]:
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(msgspec.DecodeError):  # The process was killed while it wrote.
            yield msgspec.json.decode(line, type=_Note)


def _by_op(processes: list[list[_Note]]) -> _Seconds:
    """Each family of kernels' time after the warm-up. In a graph, it is split as its launches outside one are."""
    on_card = any(note.on_card for process in processes for note in process)
    seconds: _Seconds = defaultdict(float)
    launchers = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))
    profiled = list({kernel for process in processes for note in process for _, kernel, _ in note.rows})
    families = dict(zip(profiled, map(names.family, names.demangle(profiled)), strict=True))
    for process in processes:
        warm = next((number for number, note in enumerate(process) if note.is_warm), 0)
        first = warm if any(note.rows for note in process[warm:]) else 0
        for number, note in enumerate(process):
            for label, kernel, spent in note.rows if note.on_card == on_card else ():
                seconds[label, families[kernel]] += spent * note.weight * (number >= first)
                if label != _GRAPH and spent:
                    launchers[families[kernel]][label] += spent
    for label, kernel in [key for key in seconds if key[0] == _GRAPH]:
        spent, ops = seconds.pop((label, kernel)), launchers[kernel] or {"": 1.0}
        for op, part in ops.items():
            seconds[op, kernel] += spent * part / sum(ops.values())
    return seconds


def _judged(seconds: _Seconds, calls: list[Call]) -> _Seconds:
    """The same times, with the part of each op's calls that have no data moved to no op."""
    counts, kept = Counter[str](), Counter[str]()
    for call in calls:
        counts[call.op] += call.count
        kept[call.op] += 0 if call.lacks else call.count
    found: _Seconds = defaultdict(float)
    for (op, kernel), spent in seconds.items():
        part = kept[op] / max(counts[op], 1)
        found[op, kernel] += spent * part
        found["", kernel] += spent * (1 - part)
    return found


class _Sources:
    """Finds the file and line of a definition. In C++ it goes by the name alone, so it is only a hint."""

    def __init__(self, session: Session, build: Record | None, defined: list[tuple[str, str, int]]) -> None:
        project = session.project
        self._python = {}
        for name, file, line in defined:
            installed = files.relative_to(os.path.realpath(file), os.path.realpath(project.installed))
            path = project.in_checkout(installed) if installed else os.path.relpath(file, project.checkout)
            self._python[name] = f"{file if path.startswith('..') else path}:{line}"
        lists = (
            (session.store.objects.inputs(each.inputs) for each in build.targets.values()) if build else ()
        )
        read = {path for found in lists if found for path in inputs.checkout_files(found.digests)}
        self._texts = {}
        for path in sorted(each for each in read if each.endswith(SOURCE_SUFFIXES)):
            with contextlib.suppress(OSError):
                self._texts[path] = files.read(project.checkout / path)

    def of(self, op: str, kernel: str) -> str | None:
        if found := self._python.get(kernel or op):
            return found
        name = os.fsencode((kernel or op).rpartition(":")[2].partition(".")[0])
        definition = re.compile(rb"%s\s*\([^;{}]*\)\s*(noexcept\s*)?\{" % re.escape(name))
        for path in (path for path, text in self._texts.items() if name and name in text):
            text = _COMMENT.sub(lambda comment: b"\n" * comment[0].count(b"\n"), self._texts[path])
            for each in definition.finditer(text):
                heading = re.split(rb"[;{}]", text[max(each.start() - 400, 0) : each.start()])[-1]
                if re.search(rb"[\s*&:]\Z", heading) and (b"__global__" in heading or not kernel):
                    line = text.count(b"\n", 0, each.start()) + 1
                    return f"{path}:{line}"
        return None
