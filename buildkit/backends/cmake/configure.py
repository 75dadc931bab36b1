"""Runs CMake, and finds out what it read."""

import re
from pathlib import Path

from buildkit.backends.api import DownloadFailed
from buildkit.backends.cmake import (
    arch_lists,
    cmake_presets,
    configure_inputs,
    downloads,
    file_api,
)
from buildkit.backends.cmake.cmake_presets import Given
from buildkit.backends.cmake.searches import Searches
from buildkit.backends.cmake.trace import Download, Trace
from buildkit.backends.ninja import access_times, configuring
from buildkit.backends.ninja.tree import Tree
from buildkit.base import digests, files, process
from buildkit.base.errors import BuildkitError, Failure, UsageError, some
from buildkit.model.inputs import Input
from buildkit.project import advice

_NO_COMPILER = re.compile(
    r"No CMAKE_\w+_COMPILER could|CMAKE_\w+_COMPILER not set|not a full path|Could not find (the )?compiler"
)
_COMPLAINT = re.compile(r"\b(error|fatal|FAILED)\b", re.IGNORECASE)
_OUR_MESSAGE = "-- buildkit: "


def summary(tree: Tree) -> str:
    return digests.of_bytes(repr(cmake_presets.cache_variables(tree.project, tree.ninja)))


def run(tree: Tree, given: Given | None = None) -> set[Input]:
    """Returns what CMake looked at. For a download that fails, it gets the kept copy and runs again."""
    project, placed = tree.project, set[Download]()
    while True:
        if not given:
            configuring.start_clean(tree)
        elif placed:  # The rest of the tree may be the script's.
            for path in (project.work.deps, tree.folder / "CMakeCache.txt", tree.folder / "CMakeFiles"):
                files.remove_tree(path)
        downloads.put_in_place(tree, placed)
        watched, searches, trace = (
            access_times.start(project, tree.fingerprints),
            Searches(),
            Trace(project.work.overlay),
        )
        output = _cmake(tree, given, searches, trace_file := tree.folder / "buildkit.trace")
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
    configuring.settle(tree)
    return read


def _cmake_root(trace_file: Path) -> str:
    """From the trace, as a configure that fails gives no other answer."""
    with trace_file.open(encoding="utf-8", errors="replace") as lines:
        found = (re.search(r'"file":"([^"]*)/Modules/CMakeDetermineSystem\.cmake"', line) for line in lines)
        return next((match[1] for match in found if match), "/no modules were run")


def _cmake(tree: Tree, given: Given | None, searches: Searches, trace_file: Path) -> list[str] | None:
    """Returns what CMake printed, if it failed."""
    project, lines = tree.project, []
    variables = cmake_presets.cache_variables(project, tree.ninja, given)
    cmake_presets.write(project, tree.folder, variables, tree.env)
    file_api.request(tree.folder)
    top = project.work.overlay / project.subfolder
    source = given.source if given and not project.config.source_dir else top / project.config.source_dir
    command = [project.toolchain.cmake, "-S", str(source), *(given.arguments if given else ())]
    if source != project.work.overlay and project.config.cmake_preset:
        hint = "Give its variables under [cmake] instead."
        raise UsageError(
            "config", "cmake_preset works only for a CMakeLists.txt at the top of the checkout", hint
        )
    # A vendor's wrapper may not know presets, and ours are written at the top.
    has_preset = not (project.preset.sdk and project.preset.sdk.cmake) and source == project.work.overlay
    if has_preset:
        command += ["--preset", cmake_presets.NAME]
    if given or not has_preset:  # Only on the command line do ours win over the script's.
        command += [
            "-GNinja",
            "-B",
            str(tree.folder),
            *(f"-D{name}={value}" for name, value in variables.items()),
        ]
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
    folder = given.folder if given else tree.folder
    return lines if process.stream(command, on_line, cwd=folder, env=tree.env).code else None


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
