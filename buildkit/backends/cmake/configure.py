"""Runs CMake, and finds out what it read."""

import os
import re
import shutil
import time
from pathlib import Path

from buildkit.backends.api import DownloadFailed
from buildkit.backends.cmake import file_api, presets
from buildkit.backends.cmake.presets import Given
from buildkit.backends.cmake.trace import Download, Searches, Trace, inputs_of
from buildkit.backends.ninja import commands, configure
from buildkit.backends.ninja.tree import Tree
from buildkit.base import digests, files, process
from buildkit.base.errors import BuildkitError, Failure, UsageError, some
from buildkit.model.inputs import Input
from buildkit.model.project import Project
from buildkit.project import advice
from buildkit.source.overlay import PRESETS, PROJECT_PRESETS

_NO_COMPILER = re.compile(
    r"No CMAKE_\w+_COMPILER could|CMAKE_\w+_COMPILER not set|not a full path|Could not find (the )?compiler"
)
_COMPLAINT = re.compile(r"\b(error|fatal|FAILED)\b", re.IGNORECASE)
_OUR_MESSAGE = "-- buildkit: "
_ARCH_LIST = re.compile(r"\s*set\s*\(\s*(\w*SUPPORTED_ARCH\w*)\s+(.*gfx.*)", re.IGNORECASE)


def run(tree: Tree, given: Given | None = None) -> set[Input]:
    """Configures, and returns what CMake looked at. If a download fails, it runs again with the kept copy."""
    project, placed = tree.project, set[Download]()
    while True:
        if not given:
            configure.start_clean(tree)
        elif placed:  # The rest of the tree may be the script's.
            for path in (project.work.deps, tree.folder / "CMakeCache.txt", tree.folder / "CMakeFiles"):
                files.remove_tree(path)
        # CMake skips a download whose file has the expected hash, and so does a project that tests for it.
        for download in placed:
            os.makedirs(os.path.dirname(download.path), exist_ok=True)
            shutil.copy(_kept_copy(tree, download), download.path)
        watched, searches, trace = commands.watch_reads(tree), Searches(), Trace(tree.work.overlay)
        trace_file = tree.folder / "buildkit.trace"
        output = _cmake(tree, given, searches, trace_file)
        if trace_file.exists():
            cmake_root = _cmake_root(trace_file)
            trace.load(trace_file, cmake_root)
            trace.lookups.update(searches.lookups(cmake_root, tree.fingerprints.disk))
            trace_file.unlink()
        failed = (each for each in trace.downloads - placed if not _has_content(each.path))
        more = {each for each in failed if _kept_copy(tree, each).exists()}
        if not more:
            break
        placed |= more
        names = some(Path(each.path).name for each in more)
        tree.events.warn(f"{names} was not downloaded: using the last copy")
    read = inputs_of(tree, trace, watched.reads(), succeeded=output is None)
    if output is not None:
        # So that `watch` knows what to wait for, and a file that was left out is noticed.
        tree.fingerprints.take(read)
        raise _failure(tree, output)
    for download in trace.downloads:
        if _has_content(download.path):
            files.write_if_changed(_kept_copy(tree, download), Path(download.path).read_bytes())
    configure.settle(tree)
    return read


def _kept_copy(tree: Tree, download: Download) -> Path:
    """Where a `file(DOWNLOAD)` is kept for a day without network. fetch.cmake does that for FetchContent."""
    name = f"{digests.of_bytes(os.path.basename(download.path))[:8]}-{digests.of_bytes(download.source)[:16]}"
    return tree.work.fetched / name / "file"


def _has_content(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


def _cmake_root(trace_file: Path) -> str:
    """CMake's own folder, from the trace: a configure that fails gives no other answer."""
    with trace_file.open(encoding="utf-8", errors="replace") as lines:
        found = (re.search(r'"file":"([^"]*)/Modules/CMakeDetermineSystem\.cmake"', line) for line in lines)
        return next((match[1] for match in found if match), "/no modules were run")


def _cmake(tree: Tree, given: Given | None, searches: Searches, trace_file: Path) -> list[str] | None:
    """Runs CMake once. Returns what it printed, if it failed."""
    project, lines = tree.project, []
    variables = presets.cache_variables(project, tree.ninja, given)
    presets.write(project, tree.folder, variables, tree.env)
    file_api.request(tree.folder)
    top = project.work.overlay / project.subfolder
    source = given.source if given and not project.config.source_dir else top / project.config.source_dir
    command = [project.toolchain.cmake, "-S", str(source), *(given.arguments if given else ())]
    if source != project.work.overlay and project.config.cmake_preset:
        message = "cmake_preset works only for a CMakeLists.txt at the top of the checkout"
        raise UsageError("config", message, "Give its variables under [cmake] instead.")
    # A vendor's wrapper may not know presets, and ours are written at the top.
    has_preset = not (project.preset.sdk and project.preset.sdk.cmake) and source == project.work.overlay
    if has_preset:
        command += ["--preset", presets.NAME]
    if given or not has_preset:  # Only on the command line do ours win over the script's.
        command += ["-GNinja", "-B", str(tree.folder)]
        command += [f"-D{name}={value}" for name, value in variables.items()]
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
    errors = (number for number, line in enumerate(lines) if "CMake Error" in line)
    first = next(errors, max(len(lines) - 30, 0))
    # When a program that CMake ran has failed, its own words come before CMake's.
    before = filter(_COMPLAINT.search, lines[max(first - 40, 0) : first])
    complaints = [line for line in before if not line.startswith("-- ")]
    shown = "\n".join([*complaints[-8:], *lines[first:][:60]]).strip()
    message = f"CMake could not configure the project:\n{shown}"
    if _NO_COMPILER.search(" ".join(message.split())):
        return UsageError("missing-compiler", message, advice.for_failure(message, "configure"))
    if "architectures" in message and (unlisted := list_lacking_arch(project, project.archs)):
        return Failure("arch", *unlisted)
    hint = advice.explain(message) or advice.for_failure("\n".join(lines), "configure")
    return (DownloadFailed if advice.is_about_network(message) else Failure)("configure", message, hint)


def list_lacking_arch(project: Project, wanted: list[str]) -> tuple[str, str] | None:
    """The message and hint, if the project has a list of supported archs that lacks some of these."""
    overlay, arch = project.work.overlay, project.preset.arch
    hint = "to that line, or use the vendor's fork of the project. "
    hint += "Then check the kernels' own arch guards: they may compile to stubs for it."
    if arch and arch.selectors and len(project.archs) > 1:
        hint += f" If it is an integrated GPU's, hide that with {arch.selectors[0]}, or name the other archs."
    # Only lists of gfx archs drop a name without a word.
    wanted = [name for name in wanted if name.startswith("gfx")]
    top = overlay / project.subfolder / project.config.source_dir
    for path in [*top.glob("CMakeLists.txt"), *sorted(top.glob("cmake/*.cmake"))]:
        for number, line in enumerate(files.read_text(path).split("\n"), 1):
            if listed := _ARCH_LIST.match(line):
                names = re.split(r"[\s;\")]+", listed[2])
                if missing := ", ".join(name for name in wanted if name not in names):
                    place = f"{path.relative_to(overlay)}:{number}"
                    return f"{listed[1]} at {place} does not list {missing}", f"Add {missing} {hint}"
    return None


def time_plainly(project: Project, sources: Path, build: Path) -> float:
    """Times CMake as a user would run it by hand, for `bench configure`."""
    build.mkdir(exist_ok=True)
    # What was fetched stays, so that only the warm-up downloads it.
    for entry in build.glob("*"):
        if entry.name != "_deps":
            files.remove_tree(entry)
    # It may use the sources that buildkit has fetched, and nothing that was built from them.
    fetched = {path.name.removesuffix("-src").upper(): path for path in project.work.deps.glob("*-src")}
    variables = {f"FETCHCONTENT_SOURCE_DIR_{name}": str(path) for name, path in fetched.items()}
    variables |= project.cache_variables | {"CMAKE_MAKE_PROGRAM": project.toolchain.ninja}
    source = sources / project.subfolder / project.config.source_dir
    command = [project.toolchain.cmake, "-GNinja", "-S", str(source), "-B", str(build)]
    if project.config.cmake_preset:
        if sources != project.checkout:
            files.write_if_changed(sources / PRESETS, (sources / PROJECT_PRESETS).read_bytes())
        command += ["--preset", project.config.cmake_preset]
    start = time.monotonic()
    command += [f"-D{name}={value}" for name, value in variables.items()]
    done = process.run(command, cwd=build, env=project.build_env)
    if done.code:
        message = f"CMake could not configure the project in {build}:\n{done.stderr.strip()}"
        raise Failure("configure", message, advice.for_failure(done.stderr, "configure"))
    return time.monotonic() - start
