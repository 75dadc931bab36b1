"""Runs the user's program, and keeps the calls of ops and functions that could best show a kernel wrong."""

import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from buildkit import probes
from buildkit.base import process, secrets, units
from buildkit.base.errors import Failure, UsageError, some
from buildkit.model.replay import Call, Recording
from buildkit.probes.ops import op_names
from buildkit.session import Session
from buildkit.store import recordings
from buildkit.tune import foreground, shares

_OWN_BENCHMARK = "time it with a benchmark of your own: `buildkit compare A B -- COMMAND`."

# As a process and a shell report the signals by which a service is stopped.
_ASKED_TO_END = [code for number in (signal.SIGINT, signal.SIGTERM) for code in (-number, 128 + number)]


def record(
    session: Session,
    command: Sequence[str],
    name: str,
    ops: Sequence[str],
    limit: float,
    *,
    samples_time: bool,
) -> Recording:
    """Records calls, with at most `limit` bytes of data. Of `ops`, a function's name adds it, and a pattern chooses."""
    project, store, events = session.project, session.store, session.events
    recordings.folder_of(store, name)
    functions = [each for each in ops if op_names.is_function(each) and not set("*?[") & set(each)]
    patterns = [each for each in ops if each not in functions]
    if any(each.startswith(("__main__:", ":")) or each.endswith(":") for each in functions):
        hint = "Move the function into a module of the project, which a replay can import."
        raise UsageError("usage", "--op takes MODULE:FUNCTION, and a script is no module", hint)
    if not project.python.torch:
        message = f"{project.python.executable} has no torch, which keeps and judges a call's arrays"
        raise UsageError("not-torch-ops", message, f"Install its CPU build. Or: {_OWN_BENCHMARK}")
    build = session.pinned() or next(iter(store.records), None)
    with scratch() as folder:
        wanted = {
            "folder": str(folder),
            "limit": limit,
            "samples_time": samples_time,
            "ops": patterns,
            "functions": functions,
            "modules": sorted({project.package.partition(".")[0], *project.python.top_level}),
            "libraries": [f"/{project.in_wheel(path)}" for path in build.libraries()] if build else [],
            "package": os.path.realpath(project.package_place) + ("/" if project.prefix else "."),
        }
        search = [str(Path(probes.__file__).with_name("recorder")), project.service_env.get("PYTHONPATH")]
        env = {"BUILDKIT_RECORDING": json.dumps(wanted), "PYTHONPATH": os.pathsep.join(filter(None, search))}
        events.say("record", f"{process.quote(command)}  (Ctrl-C ends it, and keeps what was recorded)")
        # Standard output is kept for the report.
        ended = foreground.run(command, project.service_env | env, sys.stderr.fileno(), is_obsolete=None)
        code = 0 if ended.was_interrupted or ended.code in _ASKED_TO_END else ended.code
        calls = collect(folder)
        if not calls:
            raise _why_nothing(folder, ops, code)
        if code and name in recordings.names(store):
            message = f"the program {process.describe_exit(code)}, so the recording '{name}' stays as it was"
            hint = "See its output above. To keep such a run, give it another --name."
            raise Failure("workload", message, hint)
        if code:
            events.warn(f"the program {process.describe_exit(code)}")
        for missed in sorted(set(functions) - {call.op for call in calls}):
            events.warn(f"no call of {missed} was seen: check its name, and that the program calls it")
        for reason, count in Counter(call.lacks for call in calls if call.lacks).most_common(3):
            lacking = some(dict.fromkeys(call.op for call in calls if call.lacks == reason), 3)
            events.warn(f"{units.plural(count, 'call')} of {lacking} cannot be replayed: {reason}")
        spent = shares.collect(session, build, folder, calls)
        recording = Recording(time.time(), secrets.redact(process.quote(command)), calls, spent)
        with store.lock(shared=True):
            saved = recordings.save(store, name, recording, folder / recordings.DATA)
    events.say("note", f"{saved} holds your program's data, such as weights and prompts: share it with care")
    return recording


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A folder on local disk for a recorder to write in."""
    with tempfile.TemporaryDirectory(prefix="recording-", ignore_cleanup_errors=True) as folder:
        for name in ("calls", "counts", shares.FOLDER, recordings.DATA):
            os.mkdir(f"{folder}/{name}")
        yield Path(folder)


def collect(folder: Path) -> list[Call]:
    """The calls that a recorder has kept, in the order in which they were first seen."""
    counts, dummies = Counter[str](), Counter[str]()
    for path in (folder / "counts").iterdir():
        for row in path.read_text().splitlines():
            name, count, earlier = row.strip("\0").split()
            counts[name] += int(count)
            dummies[name] += int(earlier)
    found = [
        json.loads(path.read_text()) | {"count": counts[path.stem] or 1, "dummies": dummies[path.stem]}
        for path in folder.glob("calls/*.json")
    ]
    calls = [msgspec.convert(fields, Call) for fields in sorted(found, key=lambda fields: fields["time"])]
    needed = {span.file for call in calls for span in call.spans}
    for path in (folder / recordings.DATA).iterdir():
        if path.name not in needed:
            path.unlink()
    return calls


def _why_nothing(folder: Path, patterns: Sequence[str], code: int) -> Failure:
    path = folder / "loaded"
    loaded = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    ops = sorted({op for _, registered in loaded for op in registered})
    if code:
        message = f"the program {process.describe_exit(code)}, and called no op"
        return Failure("workload", message, "See its output above.")
    if not ops:
        message = "no Python process of the program loaded the extension, or called a function that launches a kernel"
        hint = "Run it with the service's Python, and without -I or -E. --op MODULE:FUNCTION adds a Python function."
        return Failure("no-calls", message, hint)
    which = f"an op that matches {some(patterns)}" if patterns else "any of the extension's ops or functions"
    return Failure("no-calls", f"the program did not call {which}", f"They are {some(ops, 20)}.")
