"""Asks the service's Python whether a build's libraries load, and whether its files are the ones imported."""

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
_NO_OPS = "Check its TORCH_LIBRARY block, and [ops] in buildkit.toml."
_TIMEOUT_S = 600
_Schemas = dict[str, str]


class ImportCheck(contextlib.ExitStack):
    """Gives each library a fresh process. The first is started at once, to import torch meanwhile."""

    def __init__(self, project: Project, events: Events, *, with_torch: bool) -> None:
        super().__init__()
        self._project, self._events = project, events
        self._imports = ["torch", *project.preset.device.imports] if with_torch else []
        self._warm: subprocess.Popen[str] | None = None

    def warm_up(self) -> None:
        if self._warm is None:
            command = interpreter.probe_command(self._project.python.executable, "load")
            env = self._project.service_env
            starting = process.started(command, cwd=Path("/"), env=env, stdin=subprocess.PIPE)
            self._warm = self.enter_context(starting)
            assert self._warm.stdin
            print(json.dumps(self._imports), file=self._warm.stdin, flush=True)

    def load(self, view: Path, library: str, helpers: Collection[str], *, alone: bool = False) -> _Schemas:
        """The schemas of the ops that a library registers. It and its `helpers` are paths in the package's `view`."""
        self.warm_up()
        child, self._warm = self._warm, None
        assert child
        others = [] if alone else _companions(view, library, self._project)
        question = {
            "path": os.path.normpath(view / library),
            "module": self._project.module_at(library),
            "installed": str(self._project.installed_at(library)),
            "others": [[str(view / path), self._project.module_at(path)] for path in others],
        }
        try:
            output = child.communicate(json.dumps(question) + "\n", _TIMEOUT_S)
            done = process.Finished("", child.returncode, *output)
            answer = interpreter.read_answer(done, self._project.python.executable)
        except subprocess.TimeoutExpired:
            answer = {"error": f"no answer in {_TIMEOUT_S} s"}
        except Failure as crash:
            answer = {"error": crash.message.strip(":\n")}
        if error := answer["error"]:
            raise load_failure(library, error.replace(f"{view}/", ""))
        for clash in answer["clashes"]:
            message = f"{library} and {clash['module']} each load alone, but not together: {clash['error']}"
            if not clash["as_before"]:
                raise Failure("import", message, advice.for_failure(message, "import"))
            self._events.warn(f"{library} does not load together with {clash['module']}, and did not before")
        if stray := other_copy(answer["mapped"], [view / path for path in helpers]):
            message = f"{library} loads {stray}, not the one that was built with it"
            raise Failure("shadowed", message, OTHER_COPY)
        return dict(answer["schemas"])


def load_failure(what: str, error: str) -> Failure:
    for symbol in re.findall(r"undefined symbol: (_Z\w+)", error):
        error = error.replace(symbol, f"{symbol}, which is {names.demangle([symbol])[0]}")
    message = f"{what} was built but does not load: {error}"
    return Failure("import", message, advice.for_failure(error, "import"))


def _companions(view: Path, library: str, project: Project) -> list[str]:
    """The project's other extensions, but for variants of one module, of which a service loads only one."""
    own = _init_functions(view / library)
    if own and _init_function_for(library) not in own:
        return []

    def is_extension(path: str) -> bool:
        inits = _init_functions(view / path)
        return _init_function_for(path) in inits if inits else not Path(path).name.startswith("lib")

    tops = [project.prefix] if project.prefix else []
    tops += [top for top in project.python.top_level if top != project.prefix.partition("/")[0]]
    root = Path(os.path.normpath(view / project.path_from_wheel("")))
    found = (path for top in tops for path in _libraries_in(root, top))
    paths = (project.path_from_wheel(os.path.relpath(path, root)) for path in found)
    module = project.module_at(library)
    return sorted(path for path in paths if project.module_at(path) != module and is_extension(path))


def _libraries_in(root: Path, top: str) -> Iterator[str]:
    yield from map(str, root.glob(f"{top}.*so"))
    for parent, folders, listed in os.walk(root / top, followlinks=True):
        folders[:] = set(folders) - {"__pycache__"}
        yield from (f"{parent}/{name}" for name in listed if name.endswith(".so"))


def _init_function_for(library: str) -> str:
    return f"PyInit_{Path(library).name.partition('.')[0]}"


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
        link = folder / project.in_wheel(path)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source)
    for made, folders, linked in list(os.walk(folder)):
        # In an editable install, the package's folder may have any name.
        inside = files.relative_to(f"{made}/", package)
        real = top / os.path.relpath(made, folder) if inside is None else project.installed / inside
        for name in set(os.listdir(real) if real.is_dir() else ()) - {*folders, *linked}:
            Path(made, name).symlink_to(real / name)
    return package


def match_op(wanted: str, registered: list[str]) -> list[str]:
    """The registered ops that `wanted` names, which may leave out the namespace and the overload."""
    name = re.sub(r"^torch\.ops\.(\w+)\.", r"\1::", wanted)
    return [op for op in registered if re.fullmatch(rf"(\w+::)?{re.escape(name)}(\.\w+)?", op)]


def require_ops(target: str, wanted: list[str], registered: list[str]) -> None:
    for name in wanted:
        if not match_op(name, registered):
            known = {op.rpartition("::")[2] for op in registered}
            hint = suggest(name, known) if known else _NO_OPS
            raise Failure("ops", f"{target} loads, but does not register the op '{name}'", hint)


def misdirected(project: Project, record: Record) -> list[str]:
    """A sentence for each file that is not the one imported. Without an import hook, its path alone decides."""
    if not project.python.has_hooks:
        return []
    sources = project.python.package_folder if project.editable else project.installed
    changed = (path for path, change in record.package_changes.items() if change.file)
    expected = {path: os.path.normpath(f"{sources}/{path}") for path in changed}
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
