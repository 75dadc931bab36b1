"""Loads a candidate library in the service's Python before it is installed."""

import contextlib
import json
import os
import re
import subprocess
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from buildkit.base import digests, elf, files, process
from buildkit.base.errors import Failure, suggest
from buildkit.base.events import Events
from buildkit.binary import names
from buildkit.model.project import Project
from buildkit.model.record import Record
from buildkit.project import advice, interpreter

OTHER_COPY = "Remove that copy, or take its folder off LD_LIBRARY_PATH and LD_PRELOAD."
_TIMEOUT_S = 600


class ImportCheck:
    """Gives each library a fresh process. The first is started at once, to import torch meanwhile."""

    def __init__(
        self, project: Project, events: Events, stack: contextlib.ExitStack, *, with_torch: bool
    ) -> None:
        self._events = events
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

    def load(
        self, view: Path, library: str, helpers: Collection[str], *, alone: bool = False
    ) -> dict[str, str]:
        """The schemas of the ops that a library registers. It and its `helpers` are paths in the package's `view`."""
        self.warm_up()
        child, self._warm = self._warm, None
        assert child
        question = {
            "path": os.path.normpath(view / library),
            "module": self._project.module_at(library),
            "installed": str(self._project.installed_at(library)),
            "others": [
                [str(view / path), self._project.module_at(path)]
                for path in ([] if alone else companions(view, library, self._project))
            ],
        }
        try:
            output = child.communicate(json.dumps(question) + "\n", _TIMEOUT_S)
            answer = interpreter.read_answer(
                process.Finished("", child.returncode, *output), self._project.python.executable
            )
        except subprocess.TimeoutExpired:
            answer = {"error": f"no answer in {_TIMEOUT_S} s"}
        except Failure as crash:
            answer = {"error": crash.message.strip(":\n")}
        if error := answer["error"]:
            error = _demangled(error.replace(f"{view}/", ""))
            raise Failure(
                "import",
                f"{library} was built but does not load: {error}",
                advice.for_failure(error, "import"),
            )
        for clash in answer["clashes"]:
            message = f"{library} and {clash['module']} each load alone, but not together: {clash['error']}"
            if not clash["as_before"]:
                raise Failure("import", message, advice.for_failure(message, "import"))
            self._events.warn(f"{library} does not load together with {clash['module']}, and did not before")
        if stray := other_copy(answer["mapped"], [view / path for path in helpers]):
            raise Failure(
                "shadowed", f"{library} loads {stray}, not the one that was built with it", OTHER_COPY
            )
        return dict(answer["schemas"])


@contextlib.contextmanager
def import_check(project: Project, events: Events, *, with_torch: bool) -> Iterator[ImportCheck]:
    with contextlib.ExitStack() as stack:
        yield ImportCheck(project, events, stack, with_torch=with_torch)


def companions(view: Path, library: str, project: Project) -> list[str]:
    """The project's other extensions, but for variants of one module, of which a service loads only one."""
    own = _init_functions(view / library)
    if own and f"PyInit_{Path(library).name.partition('.')[0]}" not in own:
        return []
    tops = [project.prefix] * bool(project.prefix) + [
        top for top in project.python.top_level if top != project.prefix.partition("/")[0]
    ]
    root = Path(os.path.normpath(view / project.path_from_wheel("")))
    paths = (
        project.path_from_wheel(os.path.relpath(path, root))
        for top in tops
        for path in (*map(str, root.glob(f"{top}.*so")), *_libraries_in(root / top))
    )
    return sorted(
        path
        for path in paths
        if project.module_at(path) != project.module_at(library)
        and (
            not (inits := _init_functions(view / path))
            or f"PyInit_{Path(path).name.partition('.')[0]}" in inits
        )
        and (inits or not Path(path).name.startswith("lib"))
    )


def _libraries_in(folder: Path) -> Iterator[str]:
    for top, folders, listed in os.walk(folder, followlinks=True):
        folders[:] = set(folders) - {"__pycache__"}
        yield from (f"{top}/{name}" for name in listed if name.endswith(".so"))


def _init_functions(library: Path) -> set[str]:
    try:
        return elf.load(library).init_functions()
    except (OSError, elf.Malformed):
        return set()


def other_copy(mapped: Iterable[str], libraries: Iterable[Path]) -> str | None:
    """A loaded file that stands in for one of these helper libraries, and holds something else."""
    ours: dict[str, set[str]] = {}
    for path in libraries:
        if path.name.startswith("lib"):
            ours.setdefault(path.name.partition(".so")[0], set()).add(digests.of_file(path))
    for file in mapped:
        same = ours.get(os.path.basename(file).partition(".so")[0])
        if same and os.path.isfile(file) and digests.of_file(file) not in same:
            return file
    return None


def make_view(project: Project, candidates: Mapping[str, Path], folder: Path) -> Path:
    """The package as it would be with the candidates in it, in links, so that `$ORIGIN` finds their neighbours."""
    files.remove_tree(folder)
    top, package = project.installed_at(project.path_from_wheel("")), folder / project.prefix
    package.mkdir(parents=True)
    for path, source in candidates.items():
        (link := folder / project.in_wheel(path)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source)
    for made, folders, linked in list(os.walk(folder)):
        # In an editable install, the package's folder may have any name.
        inside = files.relative_to(f"{made}/", package)
        real = top / os.path.relpath(made, folder) if inside is None else project.installed / inside
        for name in set(os.listdir(real) if real.is_dir() else ()) - {*folders, *linked}:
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
    for symbol in re.findall(r"undefined symbol: (_Z\w+)", text):
        text = text.replace(symbol, f"{symbol}, which is {names.demangle([symbol])[0]}")
    return text


# MERGED Asks the service's import system whether it finds a build's files where they were put.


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
