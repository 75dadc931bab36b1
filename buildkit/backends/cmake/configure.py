"""Runs CMake when anything that it read has changed, each time as if for the first time."""

import re
import time
from pathlib import Path

from buildkit.backends.api import DownloadFailed
from buildkit.backends.cmake import arch_lists, aside, cmake_presets, configure_inputs, downloads, file_api
from buildkit.backends.cmake.searches import Searches
from buildkit.backends.cmake.trace import Download, Trace
from buildkit.backends.ninja import access_times, kept_downloads, written
from buildkit.backends.ninja.graph import Graph
from buildkit.backends.ninja.tree import Tree
from buildkit.base import digests, process, units
from buildkit.base.errors import BuildkitError, Failure, UsageError, some
from buildkit.base.events import Activity
from buildkit.model.inputs import ACCELERATE, FileContent, Input, describe
from buildkit.project import advice

_NO_COMPILER = re.compile(
    r"No CMAKE_\w+_COMPILER could|CMAKE_\w+_COMPILER not set|not a full path|Could not find (the )?compiler"
)
_COMPLAINT = re.compile(r"\b(error|fatal|FAILED)\b", re.IGNORECASE)
_OUR_MESSAGE = "-- buildkit: "


def cause(tree: Tree) -> str:
    """Why CMake has to run; empty if it need not. This changes nothing, so `--dry-run` asks it too."""
    state = tree.state
    if state.configured is None:
        return state.unfinished or "the build tree is new"
    changes = tree.fingerprints.changes(state.configured, settings=True)
    if changed := describe(change for change in changes if change.input != ACCELERATE):
        return f"changed: {some(changed, 3)}"
    if state.summary != _summary(tree):
        return "buildkit's tools or folders have changed"
    if tree.written.is_lost or tree.project.work.aside.exists():
        return "the list of what it wrote is damaged"
    hipified = {path for known in state.translations.values() for path in known.paths()}
    if damaged := list(tree.written.damaged(tree.written.configured().keys() - hipified)):
        return f"not as it wrote them: {some((Path(path).name for path in damaged), 3)}"
    return state.unfinished


def run(tree: Tree, reason: str, expected: float | None) -> None:
    """`expected` is how long it took the last time."""
    project, state, start = tree.project, tree.state, time.time()
    state.configured, state.unfinished = None, "the last one did not finish"
    tree.save()
    tree.events.progress([Activity("configure", start, expected)])
    try:
        kept_downloads.check(tree)
        read = _run_until_downloaded(tree)
    except BuildkitError:
        tree.events.say("configure", f"failed  ({reason})")
        raise
    finally:
        tree.events.progress([])
        kept_downloads.seal(tree)

    rewritten = tree.overlay.adopt_rewritten()
    read |= set(map(FileContent, rewritten))
    made = written.listing(project.work, tree.overlay.additions(tree.fingerprints.snapshot))
    aside.bring_back(
        tree, Graph.read(tree.folder), [*made, *(str(tree.overlay.path(name)) for name in rewritten)]
    )
    state.configured = (
        tree.fingerprints.take_after_step(read, start) | tree.git_answers() | tree.fingerprints.settings
    )
    state.summary, state.unfinished = _summary(tree), ""
    tree.save()
    tree.events.say("configure", f"{units.duration(tree.timeline.add('configure', '', start))}  ({reason})")


def _summary(tree: Tree) -> str:
    return digests.of_bytes(repr(cmake_presets.cache_variables(tree.project, tree.ninja)))


def _run_until_downloaded(tree: Tree) -> set[Input]:
    """Returns what CMake looked at. For a download that fails, it gets the kept copy and runs again."""
    project, placed = tree.project, set[Download]()
    while True:
        aside.clear(tree)
        tree.overlay.restore_rewritten(project.checkout, tree.fingerprints.snapshot)
        downloads.put_in_place(tree, placed)
        watched, searches, trace = (
            access_times.start(project, tree.fingerprints),
            Searches(),
            Trace(project.work.overlay),
        )
        output = _cmake(tree, searches, trace_file := tree.folder / "buildkit.trace")
        if trace_file.exists():
            trace.load(trace_file, cmake_root := _cmake_root(trace_file))
            trace.lookups.update(searches.lookups(cmake_root, tree.fingerprints.disk))
            trace_file.unlink()
        if not (more := downloads.failed_but_kept(tree, trace.downloads) - placed):
            break
        placed |= more
        tree.events.warn(
            f"{some(Path(each.path).name for each in more)} was not downloaded: using the last copy"
        )
    read = configure_inputs.find(tree, trace, watched.reads(), succeeded=output is None)
    if output is not None:
        # So that `watch` knows what to wait for, and a file that was left out is noticed.
        tree.fingerprints.take(read)
        raise _failure(tree, output)
    downloads.keep(tree, trace.downloads)
    return read


def _cmake_root(trace_file: Path) -> str:
    """From the trace, as a configure that fails gives no other answer."""
    with trace_file.open(encoding="utf-8", errors="replace") as lines:
        found = (re.search(r'"file":"([^"]*)/Modules/CMakeDetermineSystem\.cmake"', line) for line in lines)
        return next((match[1] for match in found if match), "/no modules were run")


def _cmake(tree: Tree, searches: Searches, trace_file: Path) -> list[str] | None:
    """Returns what CMake printed, if it failed."""
    project, lines = tree.project, []
    variables = cmake_presets.cache_variables(project, tree.ninja)
    cmake_presets.write(project, variables, tree.env)
    file_api.request(tree.folder)
    command = [project.toolchain.cmake, "-S", str(project.work.overlay)]
    if project.preset.sdk and project.preset.sdk.cmake:
        # A vendor's wrapper may not know presets.
        command += [
            "-GNinja",
            "-B",
            str(tree.folder),
            *(f"-D{name}={value}" for name, value in variables.items()),
        ]
    else:
        command += ["--preset", cmake_presets.NAME]
    command += ["--no-warn-unused-cli", "--debug-find", "--trace-expand", "--trace-format=json-v1"]
    command.append(f"--trace-redirect={trace_file}")

    def on_line(line: str) -> None:
        if not searches.takes(line):
            lines.append(line)
            tree.events.log(line)
            if line.startswith(_OUR_MESSAGE):
                tree.events.warn(line.removeprefix(_OUR_MESSAGE))

    tree.events.log(f"$ {process.quote(command)}")
    # Not in the overlay, where `python -c` would import the project's files and list its top folder.
    return lines if process.stream(command, on_line, cwd=tree.folder, env=tree.env).code else None


def _failure(tree: Tree, output: list[str]) -> BuildkitError:
    project = tree.project
    lines = [line.replace(str(project.work.overlay), str(project.checkout)) for line in output]
    first = next(
        (number for number, line in enumerate(lines) if "CMake Error" in line), max(len(lines) - 30, 0)
    )
    # When a program that CMake ran has failed, its own words come before CMake's.
    cause_ = [
        line for line in lines[max(first - 40, 0) : first] if _COMPLAINT.search(line) and line[:3] != "-- "
    ]
    message = (
        "CMake could not configure the project:\n" + "\n".join([*cause_[-8:], *lines[first:][:60]]).strip()
    )
    if _NO_COMPILER.search(" ".join(message.split())):
        return UsageError("missing-compiler", message, advice.for_failure(message, "configure"))
    if "architectures" in message and (unlisted := arch_lists.lacking(project, project.archs)):
        return Failure("arch", *unlisted)
    hint = advice.explain(message) or advice.for_failure("\n".join(lines), "configure")
    return (DownloadFailed if advice.is_about_network(message) else Failure)("configure", message, hint)
