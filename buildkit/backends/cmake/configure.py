"""Runs CMake, and finds out what it read."""

import re
import time
from pathlib import Path

from buildkit.backends.api import DownloadFailed
from buildkit.backends.cmake import file_api, presets
from buildkit.backends.cmake.presets import FILE, PROJECT_FILE, Given, fetched_sources
from buildkit.backends.cmake.trace import (
    Download,
    Searches,
    Trace,
    failed_but_kept,
    inputs_of,
    keep_downloads,
    put_downloads_in_place,
)
from buildkit.backends.ninja import commands, configure
from buildkit.backends.ninja.tree import Tree
from buildkit.base import digests, files, process
from buildkit.base.errors import BuildkitError, Failure, UsageError, some
from buildkit.model.inputs import Input
from buildkit.model.project import Project
from buildkit.project import advice

# MERGED Finds the line of a project's CMake files that drops an arch without a word.


_ARCH_LIST = re.compile(r"\s*set\s*\(\s*(\w*SUPPORTED_ARCH\w*)\s+(.*gfx.*)", re.IGNORECASE)


def list_lacking_arch(project: Project, wanted: list[str]) -> tuple[str, str] | None:
    """The message and hint, if the project has a list of supported archs that lacks some of these."""
    overlay = project.work.overlay
    # Only lists of gfx archs drop a name without a word.
    wanted = [arch for arch in wanted if arch.startswith("gfx")]
    top = overlay / project.subfolder / project.config.source_dir
    for path in [*top.glob("CMakeLists.txt"), *sorted(top.glob("cmake/*.cmake"))]:
        for number, line in enumerate(files.read_text(path).split("\n"), 1):
            if listed := _ARCH_LIST.match(line):
                names = re.split(r"[\s;\")]+", listed[2])
                if missing := ", ".join(arch for arch in wanted if arch not in names):
                    place = f"{Path(path).relative_to(overlay)}:{number}"
                    return (
                        f"{listed[1]} at {place} does not list {missing}",
                        f"Add {missing} to that line, or use the vendor's fork of the project. "
                        "Then check the kernels' own arch guards: they may compile to stubs for it."
                        + _how_to_hide(project),
                    )
    return None


def _how_to_hide(project: Project) -> str:
    arch = project.preset.arch
    if not (arch and arch.selectors and len(project.archs) > 1):
        return ""
    return f" If it is an integrated GPU's, hide that with {arch.selectors[0]}, or name the other archs."


# MERGED Runs CMake as a user would by hand, for `bench configure`.


def time_plainly(project: Project, sources: Path, build: Path) -> float:
    build.mkdir(exist_ok=True)
    # What was fetched stays, so that only the warm-up downloads it.
    for entry in build.glob("*"):
        if entry.name != "_deps":
            files.remove_tree(entry)
    variables = fetched_sources(project) | project.cache_variables
    variables["CMAKE_MAKE_PROGRAM"] = project.toolchain.ninja
    command = [
        project.toolchain.cmake,
        "-GNinja",
        "-S",
        str(sources / project.subfolder / project.config.source_dir),
        "-B",
        str(build),
    ]
    if project.config.cmake_preset:
        if sources != project.checkout:
            presets = sources / PROJECT_FILE
            files.write_if_changed(presets.with_name(FILE), presets.read_bytes())
        command += ["--preset", project.config.cmake_preset]
    start = time.monotonic()
    command += [f"-D{name}={value}" for name, value in variables.items()]
    done = process.run(command, cwd=build, env=project.build_env)
    if done.code:
        message = f"CMake could not configure the project in {build}:\n{done.stderr.strip()}"
        raise Failure("configure", message, advice.for_failure(done.stderr, "configure"))
    return time.monotonic() - start


_NO_COMPILER = re.compile(
    r"No CMAKE_\w+_COMPILER could|CMAKE_\w+_COMPILER not set|not a full path|Could not find (the )?compiler"
)
_COMPLAINT = re.compile(r"\b(error|fatal|FAILED)\b", re.IGNORECASE)
_OUR_MESSAGE = "-- buildkit: "


def summary(tree: Tree) -> str:
    return digests.of_bytes(repr(presets.cache_variables(tree.project, tree.ninja)))


def run(tree: Tree, given: Given | None = None) -> set[Input]:
    """Returns what CMake looked at. For a download that fails, it gets the kept copy and runs again."""
    project, placed = tree.project, set[Download]()
    while True:
        if not given:
            configure.start_clean(tree)
        elif placed:  # The rest of the tree may be the script's.
            for path in (project.work.deps, tree.folder / "CMakeCache.txt", tree.folder / "CMakeFiles"):
                files.remove_tree(path)
        put_downloads_in_place(tree, placed)
        watched, searches, trace = (
            commands.watch_reads(project, tree.fingerprints),
            Searches(),
            Trace(project.work.overlay),
        )
        output = _cmake(tree, given, searches, trace_file := tree.folder / "buildkit.trace")
        if trace_file.exists():
            trace.load(trace_file, cmake_root := _cmake_root(trace_file))
            trace.lookups.update(searches.lookups(cmake_root, tree.fingerprints.disk))
            trace_file.unlink()
        if not (more := failed_but_kept(tree, trace.downloads) - placed):
            break
        placed |= more
        tree.events.warn(
            f"{some(Path(each.path).name for each in more)} was not downloaded: using the last copy"
        )
    read = inputs_of(tree, trace, watched.reads(), succeeded=output is None)
    if output is not None:
        # So that `watch` knows what to wait for, and a file that was left out is noticed.
        tree.fingerprints.take(read)
        raise _failure(tree, output)
    keep_downloads(tree, trace.downloads)
    configure.settle(tree)
    return read


def _cmake_root(trace_file: Path) -> str:
    """From the trace, as a configure that fails gives no other answer."""
    with trace_file.open(encoding="utf-8", errors="replace") as lines:
        found = (re.search(r'"file":"([^"]*)/Modules/CMakeDetermineSystem\.cmake"', line) for line in lines)
        return next((match[1] for match in found if match), "/no modules were run")


def _cmake(tree: Tree, given: Given | None, searches: Searches, trace_file: Path) -> list[str] | None:
    """Returns what CMake printed, if it failed."""
    project, lines = tree.project, []
    variables = presets.cache_variables(project, tree.ninja, given)
    presets.write(project, tree.folder, variables, tree.env)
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
        command += ["--preset", presets.NAME]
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
    if "architectures" in message and (unlisted := list_lacking_arch(project, project.archs)):
        return Failure("arch", *unlisted)
    hint = advice.explain(message) or advice.for_failure("\n".join(lines), "configure")
    return (DownloadFailed if advice.is_about_network(message) else Failure)("configure", message, hint)
