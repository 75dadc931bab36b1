"""What Ninja runs for each compile. Its exit code and stderr are a compiler's."""

import contextlib
import dataclasses
import functools
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType

from buildkit.base import digests, files, priority
from buildkit.shim import ccache, depfile, inputs, plain, receipt, recording, self_test, settings, toolchain
from buildkit.shim.cache import Cache
from buildkit.shim.command import Command, parse, split_via
from buildkit.shim.processes import Processes
from buildkit.shim.recording import Recorded
from buildkit.shim.task import Compiled, Failed, Task

# The faster ways to compile, which the shim is given since it may not import them.
Accelerator = Callable[[Task], Compiled]


def main(arguments: list[str], accelerator: Accelerator, precompile: Callable[[Task], None]) -> int:
    """Runs one compile. `precompile` makes the headers that a draft of the source would need."""
    folder, *words = arguments
    priority.extend_to_session()  # As when `watch` confirms a build.
    # A setup.py gives each of its commands a folder and variables.
    while words and words[0].startswith(("--in=", "--env=")):
        option, _, value = words.pop(0).partition("=")
        if option == "--in":
            os.chdir(value)
        else:
            name, is_set, text = value.partition("=")
            os.environ[name] = text
            if not is_set:
                del os.environ[name]
    via, argv = split_via(words)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _unwind)
    try:
        if not argv:
            raise Failed(2, b"usage: shim [--via=WORD]... COMPILER ARGUMENT...\n")
        chosen = settings.load(folder)
        command = parse(via, argv, os.path.abspath(chosen.work_dir))
        if os.environ.get(settings.ONLY_HEADERS):
            if command:
                with _task(folder, chosen, command) as task:
                    precompile(task)
            return 0
        if command is None:
            os.execvp((via or argv)[0], via + argv)
        if command.absolute(command.source) in chosen.plain_sources:
            chosen = dataclasses.replace(chosen, accelerate="off")
        code, stderr = 0, _build(folder, chosen, command, accelerator)
    except Failed as failure:
        code, stderr = failure.code, failure.stderr
    except inputs.Changed as path:
        code, stderr = 1, os.fsencode(f"buildkit: error: {path} changed during the compile; build again\n")
    except OSError as error:
        code, stderr = 1, os.fsencode(f"buildkit: error: cannot compile with {argv[0]}: {error}\n")
    sys.stderr.buffer.write(stderr)
    return code


def _unwind(number: int, _frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


@contextlib.contextmanager
def _task(folder: str, chosen: settings.Settings, command: Command) -> Iterator[Task]:
    with receipt.scratch_folder(folder, command.absolute(command.output)) as temporary:
        processes = Processes(folder, chosen.jobs, temporary)
        # A forced build trusts nothing older than itself, but its sources still share what they make.
        since_ns = os.stat(os.path.join(folder, settings.SETTINGS)).st_mtime_ns if chosen.recache else 0
        cache = Cache(os.path.abspath(chosen.cache_dir), since_ns)
        tools = toolchain.inspect(command, processes, cache)
        yield Task(chosen, command, tools, processes, cache, receipt.started_ns(temporary))


def _build(folder: str, chosen: settings.Settings, command: Command, accelerator: Accelerator) -> bytes:
    """Leaves the object and its receipt, and returns the compiler's messages."""
    began = time.monotonic()
    receipt.clear(command.output)
    with _task(folder, chosen, command) as task:
        tools = task.toolchain
        try:
            gap = self_test.recording_gap(task)
            make = functools.partial(_make, task, gap, accelerator)
            is_cacheable = chosen.ccache and tools.jobs and not gap
            recorded = ccache.compile(task, folder, make) if is_cacheable else make()
            issued = receipt.Receipt(
                source=command.absolute(command.source),
                object_digest=digests.of_file(command.output),
                outcome="cached" if recorded.cached else "compiled",
                method=recorded.method,
                reads=recorded.inputs.reads | tools.reads,
                absent=sorted(recorded.inputs.absent.union(tools.absent)),
                seconds=round(time.monotonic() - began, 3),
                peak_bytes=resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024,
                remote_error=ccache.remote_failed(task),
                notes=recorded.notes,
                incomplete=recorded.incomplete,
                part=recorded.part,
            )
            receipt.save(command.output, issued)
        except BaseException as error:
            files.remove(command.output)
            if isinstance(error, inputs.Changed):
                receipt.note_unsettled(command.output)
            raise
    return recorded.stderr


def _make(task: Task, gap: str, accelerator: Accelerator) -> Recorded:
    """Compiles, and records the inputs. `gap` says why this toolchain's cannot all be known, if so."""
    command = task.command
    # ccache's key relies on this: any other object that it stores is a plain compile's. It stores no draft.
    is_offered = task.may_be_accelerated or (task.is_draft and task.settings.accelerate != "off")
    compiled = accelerator(task) if is_offered and not gap else plain.compile(task)
    recorded = recording.record(task, compiled)
    if recorded.has_hidden_inputs and compiled.method != "plain":
        compiled = plain.compile(task)
        compiled.notes.append("compiled plainly: it depends on a file that the preprocessor does not read")
        recorded = recording.record(task, compiled)
    recorded = recorded._replace(incomplete=gap or recorded.incomplete)
    if recorded.incomplete:
        note = f"{recorded.incomplete}, so its sources are compiled in every rebuild, with no cache"
        compiled.notes.append(note)
    elif not task.toolchain.jobs:
        compiled.notes.append(
            f"{command.compiler} does not list its jobs, so its objects are not cached, "
            "and only the compiler itself and the headers in its depfile are watched"
        )
    inputs.check_unchanged(recorded.inputs, task.toolchain.reads, task.started_ns)
    depfile.write(command.depfile, command.target, sorted(map(command.portable, recorded.inputs.reads)))
    return recorded
