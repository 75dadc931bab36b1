"""Makes sure that each value of `--set` was compiled. If not, the build would be labelled with what it is not."""

from collections.abc import Iterable, Mapping

from buildkit.backends.api import Backend, Built
from buildkit.base.errors import UsageError
from buildkit.model.inputs import Digested, FileContent
from buildkit.model.project import Project
from buildkit.model.snapshot import Snapshot
from buildkit.source import constants


def require_read(snapshot: Snapshot, read: Iterable[Digested]) -> None:
    """`read` are the inputs of each target."""
    lists = list(read)
    for path in snapshot.replaced:
        if not any(FileContent(path) in inputs for inputs in lists):
            hint = "Name the target that it belongs to, or the definition in another file: --set FILE:NAME=VALUE."
            raise UsageError("unused-constant", f"--set changed {path}, which no target reads", hint)


def require_compiled(
    project: Project, snapshot: Snapshot, backend: Backend, built: Mapping[str, Built]
) -> None:
    """The preprocessor says whether it has come to a definition that stands under a condition."""
    for value in constants.conditional(project, snapshot):
        readers = [
            (name, unit.source)
            for name, each in built.items()
            for number, unit in enumerate(each.compiles)
            if each.inputs.readers.get(FileContent(value.path), 0) >> number & 1
        ]
        if readers and not any(value.is_in(backend.preprocessed(*reader)) for reader in readers):
            message = (
                f"--set {value.name} was not compiled: the preprocessor passes over {value.path}:{value.line}"
            )
            hint = f"If the build gives {value.name} a value with -D, change that one."
            raise UsageError("unused-constant", message, hint)
