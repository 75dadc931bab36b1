"""Byte-compiling with the service's Python, which is also the check for syntax errors."""

import os
from collections.abc import Mapping
from pathlib import Path

from buildkit.base.errors import Failure
from buildkit.model.project import Interpreter, Project
from buildkit.project import interpreter


def cached_forms(path: str, python: Interpreter) -> list[str]:
    """Where Python may keep a file's bytecode: plain first, then for -O and -OO."""
    if not path.endswith(".py"):
        return []
    folder, name = os.path.split(path[:-3])
    stem = os.path.join(folder, "__pycache__", f"{name}.{python.cache_tag}")
    return [f"{stem}{level}.pyc" for level in ("", ".opt-1", ".opt-2")]


def compile_all(project: Project, sources: Mapping[str, Path], folder: Path) -> dict[str, Path]:
    """Compiles the Python files among `sources`, which are keyed by their path in the package."""
    outputs = {path: folder / f"{number}.pyc" for number, path in enumerate(sources) if path.endswith(".py")}
    jobs = []
    for path, output in outputs.items():
        source, installed = str(sources[path]), str(project.installed_at(path))
        jobs.append({"path": path, "source": source, "output": str(output), "installed": installed})
    errors = interpreter.ask(project.python.executable, "bytecode", jobs, project.service_env) if jobs else []
    lines = []
    for error in errors:
        source = os.path.relpath(project.checkout / project.in_checkout(error["path"]))
        lines.append(f"{source}:{error['line']}: {error['message']}")
    if lines:
        raise Failure("syntax", "\n".join(lines), "Python cannot parse that line, so nothing was installed.")
    return outputs
