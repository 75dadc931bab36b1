"""Loads a candidate library in the service's Python before it is installed."""

import contextlib
import json
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from buildkit.base import files, process
from buildkit.base.errors import Failure, suggest
from buildkit.model.project import Project
from buildkit.project import advice, interpreter

_TIMEOUT_S = 600


class Prober:
    """Gives each library a fresh process. The first is started at once, to import torch meanwhile."""

    def __init__(self, project: Project, stack: contextlib.ExitStack, *, with_torch: bool) -> None:
        self._project = project
        self._stack = stack
        self._imports = ["torch", *project.preset.device.imports] if with_torch else []
        self._warm: subprocess.Popen[str] | None = None

    def warm_up(self) -> None:
        if self._warm is None:
            command = interpreter.probe_command(self._project.python.executable, "load")
            starting = process.started(
                command, cwd=Path("/"), env=self._project.service_env, stdin=subprocess.PIPE
            )
            self._warm = self._stack.enter_context(starting)
            assert self._warm.stdin
            print(json.dumps(self._imports), file=self._warm.stdin, flush=True)

    def load(self, view: Path, library: str) -> list[str]:
        """The ops that a library registers. `library` is its path in the package's `view`."""
        self.warm_up()
        child, self._warm = self._warm, None
        assert child
        module = ".".join(
            [self._project.package, *Path(library).parent.parts, Path(library).name.partition(".")[0]]
        )
        try:
            output = child.communicate(
                json.dumps({"path": str(view / library), "module": module}) + "\n", _TIMEOUT_S
            )
            answer = interpreter.read_answer(
                process.Finished("", child.returncode, *output), self._project.python.executable
            )
        except subprocess.TimeoutExpired:
            answer = {"error": f"no answer in {_TIMEOUT_S} s"}
        except Failure as crash:
            answer = {"error": crash.message}
        if error := answer["error"]:
            error = _demangled(error.replace(f"{view}/", ""))
            raise Failure(
                "import", f"{library} was built but does not load: {error}", advice.for_failure(error)
            )
        ops: list[str] = answer["ops"]
        return ops


@contextlib.contextmanager
def prober(project: Project, *, with_torch: bool) -> Iterator[Prober]:
    with contextlib.ExitStack() as stack:
        yield Prober(project, stack, with_torch=with_torch)


def make_view(project: Project, candidates: Mapping[str, Path], folder: Path) -> Path:
    """The package as it would be with the candidates in it, in links, so that `$ORIGIN` finds their neighbours."""
    files.remove_tree(folder)
    depth = project.package.count(".") + 1
    top = project.installed.parents[depth - 1]
    package = folder.joinpath(*project.installed.parts[-depth:])
    for path, source in candidates.items():
        (package / path).parent.mkdir(parents=True, exist_ok=True)
        (package / path).symlink_to(source)
    for made, folders, names in list(os.walk(folder)):
        real = top / os.path.relpath(made, folder)
        for name in set(os.listdir(real) if real.is_dir() else ()) - {*folders, *names}:
            Path(made, name).symlink_to(real / name)
    return package


def match_op(wanted: str, registered: list[str]) -> list[str]:
    """`wanted` may leave out the namespace and the overload."""
    name = re.sub(r"^torch\.ops\.(\w+)\.", r"\1::", wanted)
    return [op for op in registered if re.fullmatch(rf"(\w+::)?{re.escape(name)}(\.\w+)?", op)]


def require_ops(target: str, wanted: list[str], registered: list[str]) -> None:
    for name in wanted:
        if not match_op(name, registered):
            known = {op.rpartition("::")[2] for op in registered}
            hint = (
                suggest(name, known)
                if known
                else "Check its TORCH_LIBRARY block, and [ops] in buildkit.toml."
            )
            raise Failure("ops", f"{target} loads, but does not register the op '{name}'", hint)


def _demangled(text: str) -> str:
    from buildkit.binary import kernels

    for symbol in re.findall(r"undefined symbol: (_Z\w+)", text):
        text = text.replace(symbol, f"{symbol}, which is {kernels.demangle([symbol])[0]}")
    return text
