"""The catalogue: which operators there are, and how to run and check each."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec

from buildkit.base.errors import UsageError, suggest
from buildkit.project import schema

Category = Literal["attention", "normalization", "activation", "communication", "memory management", "other"]
Role = Literal["", "bandwidth peak", "arithmetic peak", "link peak", "kv read", "kv write", "kv rest"]
Dtype = Literal["float16", "bfloat16", "float32"]
CATEGORIES: tuple[Category, ...] = get_args(Category)
Size = Annotated[int, msgspec.Meta(gt=0)]

_BUILT_IN = Path(__file__).with_name("catalogue.toml")
_SNIPPETS = ("setup", "prepare", "call", "result", "reference", "bytes", "flops")


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    category: Category = "other"
    core: bool = False
    optional: bool = False
    role: Role = ""
    untested: str = ""
    keys: list[str] = []
    dtypes: list[Dtype] = []
    group: bool = False
    setup: str = ""
    host: list[str] = []
    prepare: str = ""
    call: str = ""
    result: str = "value"
    reference: str = ""
    tolerance: Annotated[float, msgspec.Meta(ge=0)] | None = None
    bytes: str = ""
    flops: str = "0"
    launches: Size = 1
    grows: str = ""
    strided: list[str] = []
    contiguous_only: bool = False

    @property
    def operator(self) -> str:
        """The dispatcher's name: without a `[variant]`, and empty for a recipe in plain torch."""
        return self.name.partition("[")[0] if "::" in self.name else ""

    @property
    def namespace(self) -> str:
        return self.operator.partition("::")[0]


class _File(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal[1] = 1
    sizes: dict[str, Size] = {}
    cpu_sizes: dict[str, Size] = {}
    modules: dict[str, list[str]] = {}
    categories: dict[Category, str] = {}
    patterns: dict[Literal["fallback", "kv_read", "kv_write", "step", "decode_step"], str] = {}
    helpers: dict[str, str] = {}
    ops: dict[str, dict[str, Any]] = {}


class Catalogue:
    """The built-in file, with the user's laid over it key by key."""

    def __init__(self, extensions: Sequence[Path] = ()) -> None:
        self.entries: dict[str, Recipe] = {}
        self.modules: dict[str, list[str]] = {}
        self.patterns: dict[str, re.Pattern[str]] = {}
        self._sizes: dict[str, int] = {}
        self._cpu_sizes: dict[str, int] = {}
        self._categories: dict[Category, re.Pattern[str]] = {}
        self._helpers: dict[str, str] = {}
        for path in (_BUILT_IN, *extensions):
            self._add(path)

    def _add(self, path: Path) -> None:
        file = schema.convert_document(schema.read_toml(path, "catalogue"), _File, str(path), "catalogue")
        self._sizes |= file.sizes
        self._cpu_sizes |= file.sizes | file.cpu_sizes
        self._helpers |= file.helpers
        folder = path.absolute().parent
        for namespace, modules in file.modules.items():
            self.modules[namespace] = [str(folder / m) if m.endswith(".so") else m for m in modules]
        try:
            self._categories |= {name: re.compile(text) for name, text in file.categories.items()}
            self.patterns |= {name: re.compile(text) for name, text in file.patterns.items()}
        except re.error as error:
            raise _fault(str(path), f"{error.pattern!r}: {error}", "Correct the pattern.") from None
        for name, fields in file.ops.items():
            self.entries[name] = self._entry(name, fields, f'{path}: [ops."{name}"]')

    def _entry(self, name: str, fields: dict[str, Any], where: str) -> Recipe:
        like = str(fields.pop("like", name))
        if like != name and like not in self.entries:
            raise _fault(where, f"no operator {like} above it", suggest(like, self.entries))
        inherited = msgspec.structs.asdict(self.entries[like]) if like in self.entries else {}
        entry = schema.convert_document({**inherited, **fields, "name": name}, Recipe, where, "catalogue")
        if not entry.operator and not entry.role.startswith("kv"):
            raise _fault(where, "not an operator's name", 'Write "namespace::name".')
        if not entry.untested and not (entry.call and entry.reference):
            hint = "Give both, or say in `untested` why it cannot be run."
            raise _fault(where, "needs `call` and `reference`", hint)
        if entry.grows and entry.grows not in self._sizes:
            raise _fault(where, f"no size {entry.grows}", suggest(entry.grows, self._sizes))
        for key in _SNIPPETS:
            text = getattr(entry, key)
            try:
                compile(text if key in ("setup", "prepare") else f"(\n{text}\n)", key, "exec")
            except SyntaxError as error:
                raise _fault(where, f"`{key}`: {error.msg}", "It must be Python.") from None
        return entry

    def sizes(self, key: str, overrides: Mapping[str, int]) -> dict[str, int]:
        for name in overrides.keys() - self._sizes.keys():
            raise UsageError("usage", f"there is no size called {name}", suggest(name, self._sizes))
        return {**(self._cpu_sizes if key == "CPU" else self._sizes), **overrides}

    def select(self, words: Sequence[str]) -> list[Recipe]:
        """The operators that these names, patterns or categories stand for; with no words, all."""
        operators = [entry for entry in self.entries.values() if entry.operator]
        chosen: set[str] = set()
        for word in words:
            found = [word] if word in self.entries else [e.name for e in operators if _matches(word, e)]
            if not found:
                nearest = suggest(word, [*self.entries, *CATEGORIES])[:200]
                hint = f"{nearest} `--catalogue FILE` adds operators."
                raise UsageError("unknown-op", f"the catalogue has no operator {word}", hint)
            chosen.update(found)
        return [entry for entry in operators if entry.name in chosen or not words]

    def with_role(self, *roles: Role) -> list[Recipe]:
        return [entry for entry in self.entries.values() if entry.role in roles]

    def category(self, name: str, source: str = "") -> Category:
        """The category of any operator, listed or not: by its entry, else by its name, else by its file's."""
        if name in self.entries:
            return self.entries[name].category
        found = (c for text in (name, source) for c, regex in self._categories.items() if regex.search(text))
        return next(found, "other")

    def recipe(self, entry: Recipe) -> dict[str, Any]:
        """What the probe needs of an entry, with only the helpers that it uses."""
        recipe = {key: getattr(entry, key) for key in _SNIPPETS}
        used: set[str] = set()
        pending = list(recipe.values())
        while pending:
            new = (self._helpers.keys() & re.findall(r"(?<![.\w])\w+", pending.pop())) - used
            used |= new
            pending += [self._helpers[name] for name in new]
        helpers = "\n".join(text for name, text in self._helpers.items() if name in used)
        recipe |= {key: getattr(entry, key) for key in ("tolerance", "strided", "host", "group", "grows")}
        modules = self.modules.get(entry.namespace, [])
        return {"operator": entry.operator, "modules": modules, "helpers": helpers, **recipe}


def _matches(word: str, entry: Recipe) -> bool:
    if word == "core":
        return entry.core
    plain = entry.name.partition(".")[0]
    short = (plain, plain.partition("::")[2], entry.name.partition("::")[2])
    names = (entry.category, entry.category.split()[0], *short)
    return word in names or fnmatch.fnmatchcase(entry.name, word)


def _fault(where: str, what: str, hint: str) -> UsageError:
    return UsageError("catalogue", f"{where}: {what}", hint)
