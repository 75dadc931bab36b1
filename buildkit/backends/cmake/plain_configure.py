"""Runs CMake as a user would by hand, for `bench configure`."""

import time
from pathlib import Path

from buildkit.backends.cmake import cmake_presets
from buildkit.base import files, process
from buildkit.base.errors import Failure
from buildkit.model.project import Project
from buildkit.project import advice


def timed(project: Project, sources: Path, build: Path) -> float:
    build.mkdir(exist_ok=True)
    # What was fetched stays, so that only the warm-up downloads it.
    for entry in build.glob("*"):
        if entry.name != "_deps":
            files.remove_tree(entry)
    variables = cmake_presets.fetched_sources(project) | project.cache_variables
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
            presets = sources / cmake_presets.PROJECT_FILE
            files.write_if_changed(presets.with_name(cmake_presets.FILE), presets.read_bytes())
        command += ["--preset", project.config.cmake_preset]
    start = time.monotonic()
    command += [f"-D{name}={value}" for name, value in variables.items()]
    done = process.run(command, cwd=build, env=project.build_env)
    if done.code:
        message = f"CMake could not configure the project in {build}:\n{done.stderr.strip()}"
        raise Failure("configure", message, advice.for_failure(done.stderr, "configure"))
    return time.monotonic() - start
