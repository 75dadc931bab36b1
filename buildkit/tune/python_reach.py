"""What an edit has changed in the package's Python and data files, and whether a judged call has used it."""

import ast
import contextlib
import functools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from buildkit.tune import python_places
from buildkit.tune.python_places import is_comment

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Usage(Struct, frozen=True):
    """What a function's worker has seen."""

    # The file and the first line of each function that ran; and the files that were read.
    places: list[tuple[str, int]] = []
    opened: list[str] = []
    # The Triton kernels that were launched: each a saved binary's path, its arch, and its shared memory.
    binaries: list[tuple[str, str, int]] = []
    # The file and the number of each line that ran, or that went into a Triton kernel that was launched.
    lines: list[tuple[str, int]] = []
    # The same outside functions, for edited files.
    outer_lines: list[tuple[str, int]] = []
    # For each edited JSON file that was seen to be parsed, the keys that lead to each value that was read.
    table_keys: dict[str, list[tuple[str, ...]]] = {}

    @classmethod
    def of(cls, answer: Mapping[str, object]) -> "Usage":
        return msgspec.convert(answer, cls)


class _Function(NamedTuple):
    lines: range
    text: str
    node: ast.stmt


class _Change(NamedTuple):
    """A changed file, a name in it, or a place in one of its functions."""

    path: str
    name: str = ""
    start: int = 0
    stop: int = 0

    def is_among(self, lines: Iterable[int]) -> bool:
        return any(self.start <= line < self.stop for line in lines)


class _Module:
    """A Python file as its functions, and the names that it binds outside them."""

    def __init__(self, path: Path) -> None:
        self.functions: dict[str, list[_Function]] = {}
        # For each name: the statements that bind or change it, and the names that those read.
        self.bindings: dict[str, list[str]] = {}
        self.reads: dict[str, set[str]] = {}
        # For each name, the lines of the statements that assign to it.
        self.bound_at: dict[str, set[int]] = {}
        self.body: list[ast.stmt] = []
        self.is_read = False
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            self.body = ast.parse(path.read_bytes()).body
            self._add(self.body, "", "")
            self.is_read = True

    def texts_of(self, function: str) -> list[str]:
        return [each.text for each in self.functions[function]]

    def function_at(self, line: int) -> str | None:
        return next(
            (name for name, found in self.functions.items() if any(line in each.lines for each in found)),
            None,
        )

    def _add(self, body: list[ast.stmt], owner: str, conditions: str) -> None:
        for node in body:
            if isinstance(node, _FUNCTIONS):
                lines = python_places.lines_of([node])
                node.body = [each for each in node.body if not is_comment(each)]
                function = _Function(lines, conditions + ast.dump(node), node)
                self.functions.setdefault(owner + node.name, []).append(function)
            elif isinstance(node, ast.ClassDef):
                self._bind([node.name], conditions, [*node.bases, *node.keywords, *node.decorator_list])
                self._add(node.body, f"{owner}{node.name}.", conditions)
            elif isinstance(node, ast.If):
                self._add(node.body, owner, f"{conditions} if {ast.dump(node.test)}")
                self._add(node.orelse, owner, f"{conditions} unless {ast.dump(node.test)}")
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = alias.asname or alias.name.partition(".")[0]
                    self._bind([name], f"{conditions} {getattr(node, 'module', '')}", [alias])
                    self.reads[name].add(alias.name)
            elif not is_comment(node):
                self._bind(_bound_by(node), conditions, [node])
                for name in _bound_by(node):
                    self.bound_at.setdefault(name, set()).update(python_places.lines_of([node]))

    def _bind(self, names: Iterable[str], conditions: str, nodes: Sequence[ast.AST]) -> None:
        for name in names:
            self.bindings.setdefault(name, []).append(conditions + "".join(map(ast.dump, nodes)))
            self.reads.setdefault(name, set()).update(_names_in(nodes))


def _places(old: list[_Function], new: list[_Function]) -> list[range]:
    """Where the definitions of one name differ. If that is in no statement, it is anywhere in them."""
    found = python_places.changed([each.node for each in old], [each.node for each in new])
    return list(found) or [range(new[0].lines.start, new[-1].lines.stop)]


def _names_in(nodes: Iterable[ast.AST]) -> frozenset[str]:
    """The names that this code reads. An attribute starts with a dot, as it may be any module's."""
    found = [each for node in nodes for each in ast.walk(node)]
    attributes = (f".{each.attr}" for each in found if isinstance(each, ast.Attribute))
    imported = (f".{each.name}" for each in found if isinstance(each, ast.alias))
    return frozenset([*(each.id for each in found if isinstance(each, ast.Name)), *attributes, *imported])


def _bound_by(statement: ast.stmt) -> Iterator[str]:
    """The names that a statement gives a value, or whose value it may change: `TABLE[1] = 2`, `TABLE.clear()`."""
    for node in ast.walk(statement):
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if is_stored or isinstance(node, ast.Expr):
            yield from [each.id for each in ast.walk(node) if isinstance(each, ast.Name)][:1]
        elif isinstance(node, _FUNCTIONS):
            yield node.name


def _values_in(table: Path) -> dict[tuple[str, ...], str]:
    """A JSON file's values that are no objects, by the keys that lead to them."""

    def below(keys: tuple[str, ...], value: object) -> Iterator[tuple[tuple[str, ...], str]]:
        if isinstance(value, dict) and value:
            for key, each in value.items():
                yield from below((*keys, key), each)
        elif keys:
            yield keys, repr(value)

    with contextlib.suppress(OSError, ValueError):
        return dict(below((), json.loads(table.read_bytes())))
    return {}


class PythonReach:
    """The differences between two views in some files, which go by their names in the wheel."""

    def __init__(self, a: Path, b: Path, edited: Collection[str]) -> None:
        self._modules = functools.cache(lambda root, path: _Module(root / path))
        self.roots, self.edited = (a, b), set(edited)
        # Each is a file with one of its functions, or with one of its names.
        self._functions: set[tuple[str, str]] = set()
        self._names: set[tuple[str, str]] = set()
        self._files: set[str] = set()
        # Whether a call may depend on the edit without entering a changed function.
        self.is_everywhere = False
        for path in edited:
            self._compare(path)
        self.is_everywhere |= bool(self._files) or not self._functions
        self._unused = set(map(_Change, self._files))
        for path, name in self._functions:
            places = _places(*(self._modules(root, path).functions[name] for root in (a, b)))
            self._unused |= {_Change(path, name, each.start, each.stop) for each in places}
        for path in {path for path, _ in self._names}:
            self._unused |= self._assignments(path)
        # What B has run outside functions.
        self._outer_lines: set[tuple[str, int]] = set()
        self._count = len(self._unused)

    def reaches(self, in_a: Usage) -> bool:
        return self.is_everywhere or not self._functions.isdisjoint(
            self._ran(self.roots[0], in_a, self.edited)
        )

    def note_import(self, usage: Usage) -> None:
        """Notes the changed functions that B's import has run. They need no call, and may change any."""
        ran = self._ran(self.roots[1], usage, self.edited)
        self.is_everywhere |= not self._functions.isdisjoint(ran)
        self._note_run(ran, usage)

    def note_judged(self, usage: Usage, opened_by_a: Collection[str]) -> None:
        # Any function may read a changed name.
        ran = self._ran(self.roots[1], usage, None if self._names else self.edited)
        self._note_run(ran, usage)
        for path in {each.path for each in self._unused} & self._files & {*usage.opened, *opened_by_a}:
            self._note_opened(path, usage.table_keys.get(path))
        read = set[tuple[str, str]]()
        for (path, function), lines in ran.items():
            nodes = [each.node for each in self._modules(self.roots[1], path).functions[function]]
            read |= {(path, name) for name in _names_in(python_places.entered(nodes, lines))}
        edited = {path for path, _ in self._names if path in usage.opened}
        names = self._names & self._with_origins(read, edited)
        for change in [each for each in self._unused if each[:2] in names]:
            assigned = (line for path, line in self._outer_lines if path == change.path)
            if not change.start or change.is_among(assigned):
                self._unused.remove(change)

    def why_unproven(self, *, is_chosen: bool) -> str:
        if not self._unused or (is_chosen and len(self._unused) < self._count):
            return ""
        (path, name, line, _), *others = sorted(self._unused)
        place = f"{f'{name} of ' if name else ''}{path}{f':{line}' if line else ''}"
        more = f" and {len(others)} more" if others else ""
        return f"the edit changes {place}{more}, which no judged call has used"

    def _compare(self, path: str) -> None:
        """Notes the functions and names that differ in a module; or any other file as a whole."""
        versions = [self._modules(root, path) for root in self.roots if path.endswith(".py")]
        if not (versions and all(each.is_read for each in versions)):
            self._files.add(path)
            return
        old, new = versions
        functions = old.functions.keys() & new.functions
        self._functions |= {(path, name) for name in functions if old.texts_of(name) != new.texts_of(name)}
        names = old.bindings.keys() & new.bindings
        self._names |= {(path, name) for name in names if old.bindings[name] != new.bindings[name]}
        self.is_everywhere |= old.bindings != new.bindings or old.functions.keys() != new.functions.keys()

    def _note_opened(self, path: str, read: Collection[tuple[str, ...]] | None) -> None:
        """A table counts as used once any of its changed values is read, as a template does with any instance."""
        self._unused = {each for each in self._unused if each.path != path}
        if read is not None:
            old, new = (_values_in(root / path) for root in self.roots)
            changed = [keys for keys in new if keys not in old or old[keys] != new[keys]]
            # What was removed cannot be read, and its lack may count in any call.
            if changed and old.keys() <= new.keys() and set(changed).isdisjoint(read):
                self._unused.add(_Change(path, f"the entry {json.dumps(changed[0][0])}"))

    def _assignments(self, path: str) -> set[_Change]:
        """A file's changed names, each with any changed place that gives it its value. An `if` may skip that."""
        old, new = (self._modules(root, path) for root in self.roots)
        places, found = python_places.changed(old.body, new.body), set[_Change]()
        for name in (name for file, name in self._names if file == path):
            own = [place for place in places if place.start in new.bound_at.get(name, ())]
            found |= {_Change(path, name, place.start, place.stop) for place in own} or {_Change(path, name)}
        return found

    def _note_run(self, ran: Mapping[tuple[str, str], set[int]], usage: Usage) -> None:
        self._outer_lines.update(usage.outer_lines)
        self._unused -= {each for each in self._unused if each.is_among(ran.get(each[:2], ()))}

    def _ran(self, root: Path, usage: Usage, only: Collection[str] | None) -> dict[tuple[str, str], set[int]]:
        """The lines that have run of each function. Where those are not known, as under torch.compile, all count."""
        found: dict[tuple[str, str], set[int]] = {}
        for places, are_lines in ((usage.lines, True), (usage.places, False)):
            for path, line in (each for each in places if only is None or each[0] in only):
                module = self._modules(root, path)
                name = module.function_at(line)
                if name and are_lines:
                    found.setdefault((path, name), set()).add(line)
                elif name and (path, name) not in found:
                    found[path, name] = {number for each in module.functions[name] for number in each.lines}
        return found

    def _with_origins(self, read: set[tuple[str, str]], edited: set[str]) -> set[tuple[str, str]]:
        """Names of files, with all that their values were made from. One from another module may be an edited one's."""
        waiting = list(read)
        for path, name in waiting:
            if name.startswith("."):
                origins = {(each, name[1:]) for each in (path, *edited)}
            else:
                origins = {(path, each) for each in self._modules(self.roots[1], path).reads.get(name, ())}
                if "*" in self._modules(self.roots[1], path).bindings:
                    origins.add((path, f".{name}"))
            waiting += origins - read
            read |= origins
        return read
