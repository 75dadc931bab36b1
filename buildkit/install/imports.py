"""Asks the service's import system whether it finds a build's files where they were put."""

import os

from buildkit.base.errors import Failure
from buildkit.model.project import Project
from buildkit.model.record import Record
from buildkit.project import interpreter


def misdirected(project: Project, record: Record) -> list[str]:
    """A sentence for each file that is not the one imported. Without an import hook, its path alone decides."""
    if not project.python.has_hooks:
        return []
    sources = project.python.package_folder if project.editable else project.installed
    expected = {
        path: os.path.normpath(f"{sources}/{path}")
        for path, change in record.package_changes.items()
        if change.file
    }
    expected |= {path: str(project.installed_at(path)) for path in record.outputs()}
    directory = project.service_dir and str(project.service_dir)
    question = {"package": project.prefix.replace("/", "."), "directory": directory, "paths": list(expected)}
    origins = interpreter.ask(project.python.executable, "origins", question, project.service_env)
    return [
        f"Python imports {origin} instead of {expected[path]}"
        if origin
        else f"Python does not find {expected[path]}"
        for path, origin in origins.items()
        if os.path.realpath(origin or "") != os.path.realpath(expected[path])
        # Of a module that has both, the library wins, and rightly.
        and not (path.endswith(".py") and origin in expected.values())
    ]


def require_found(project: Project, record: Record) -> None:
    if problems := misdirected(project, record):
        hint = "An import hook, such as an editable install's, decides that. Install the package again, or as a wheel."
        raise Failure("shadowed", problems[0], hint)
