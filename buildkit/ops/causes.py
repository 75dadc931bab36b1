"""Groups a build's failures by root cause, and counts the operators that each one blocks."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from buildkit.base import files
from buildkit.base.errors import some
from buildkit.measure.catalogue import Catalogue, Category

# In what a compiler or a linker prints.
_AT = r"(?P<file>\S[^:]*):(?P<line>\d+)(?::\d+)?: "
_ERROR = re.compile(rf"{_AT}(?:[a-z]+ |internal compiler )?error[^:]*: (?P<message>.*)")
_MACRO = re.compile(rf"{_AT}note: expanded from macro")
_INCLUDED = re.compile(r"(?:In file included|\s+) from (?P<file>[^:]+):(?P<line>\d+)")
_UNPLACED = re.compile(
    r"(?:\berror|\bfatal)\s*: (.*)|(undefined reference to .*|multiple definition of .*|cannot find -l.*)"
)
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")

# In a target's sources.
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*")', re.DOTALL)
_LIBRARY = re.compile(
    r"\b(?:(?:STABLE_)?TORCH_LIBRARY\w*|PYBIND11_MODULE)\s*\(\s*(?:CONCAT\s*\(\s*(\w+)\s*,\s*(\w+)\s*\)|(\w+))"
)
# The operator's name, the rest of its schema, and then the other arguments.
_REGISTRATION = re.compile(r'\.(?:def|impl)\s*\(\s*"\s*(?:\w+::)?([\w.]+)[^"]*"(?:\s*"[^"]*")*([^;"]*)')
_FUNCTION = re.compile(r"(\w+)(?:<[^<>]*>)?[\s),]*$")
_DEFINITION = re.compile(r"\b(\w+)\s*\((?:[^(){};]|\([^(){};]*\))*\)\s*(?:noexcept\s*)?\{")
_OWN_NAME = re.compile(r"#\s*define\s+TORCH_EXTENSION_NAME\s+(\w+)")

# Whose fault a failure is, which is also the status of what it blocks.
Scope = Literal["own error", "shared header", "missing header", "toolchain", "link", "not built"]
Status = Literal["compiled", "no code"] | Scope

# The first that matches. Those marked True name something that is lacking, wherever it is asked for.
_KINDS = [
    ("missing header", True, r"file not found|No such file or directory|cannot open source file"),
    ("out of memory", True, r"(?i)killed|out of memory|cannot allocate memory"),
    ("compiler crash", False, r"(?i)internal compiler error|frontend command failed|segmentation fault"),
    ("unsupported arch", True, r"invalid target ID|[Uu]nsupported (gpu|HIP gpu) architecture|device library"),
    ("unsupported instruction", True, r"needs target feature|instruction|in asm|unknown builtin"),
    ("resource limit", False, r"exceeds limit|too much (shared|local)|out of registers"),
    ("undefined symbol", True, r"undefined (reference|symbol)|cannot find -l|unable to find library"),
    ("undeclared name", True, r"undeclared|not (been )?declared|is undefined|unknown type|not name a type"),
    ("missing member", True, r"no (type|template) named|no member|not a member"),
    ("no matching overload", False, r"no matching|ambiguous|no instance of|no viable|no match for"),
    ("redefinition", False, r"redefin|conflicting|multiple definition|duplicate symbol"),
    ("failed assertion", False, r"static.assert|#error"),
    ("type error", False, r"conver(t|sion)|invalid operands|incomplete type|cannot initialize"),
    ("syntax error", False, r"expected|unterminated|stray"),
]  # fmt: skip


class SourceLine(NamedTuple):
    """A line of a file. `file` is relative to the checkout, absolute if outside it, and empty if none was named."""

    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class Error(NamedTuple):
    place: SourceLine
    message: str
    # The includes that lead to it, from the source file on.
    chain: tuple[SourceLine, ...] = ()
    # clang reports a macro's error where the macro is used, and names its definition in a note.
    macro: SourceLine | None = None


def errors(lines: Sequence[str], checkout: Path) -> list[Error]:
    """The errors in a failed command's output: at least one. Relative paths start at the current folder."""

    def place(match: re.Match[str]) -> SourceLine:
        if match["file"].startswith("<"):  # <inline asm>, <unknown>
            return SourceLine()
        path = os.path.abspath(match["file"])
        return SourceLine(files.relative_to(path, checkout) or path, int(match["line"]))

    found: list[Error] = []
    chain: list[SourceLine] = []
    lines = [_COLOUR.sub("", line) for line in lines if line.strip()]
    for line in lines:
        if match := _INCLUDED.match(line):
            # clang lists them from the source inwards, and GCC, with indented lines, from the header out.
            chain.insert(0 if line[0] == " " else len(chain), place(match))
            continue
        if match := _ERROR.match(line):
            found.append(Error(place(match), match["message"], tuple(chain)))
        elif found and (match := _MACRO.match(line)):
            macro = place(match)
            found[-1] = found[-1] if os.path.isabs(macro.file) else found[-1]._replace(macro=macro)
        elif not re.match(r"\s*\d* \|", line) and (match := _UNPLACED.search(line)):
            found.append(Error(SourceLine(), match[1] or match[2]))
        if re.match(_AT, line):
            chain = []
    return found or [Error(SourceLine(), lines[-1] if lines else "it failed and printed nothing")]


class Binding(NamedTuple):
    """An operator, the source files that register it, and those that hold its code, if any does."""

    name: str
    registered_in: list[str]
    defined_in: list[str]

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(self.defined_in + self.registered_in))


class Unit(NamedTuple):
    """A source file; and if it compiled, its object file and the symbols defined there, as `nm` lists them."""

    text: str
    object: bytes | None = None
    symbols: str = ""


def find_bindings(target: str, units: Mapping[str, Unit]) -> list[Binding]:
    code = {path: _COMMENT_OR_STRING.sub(lambda m: m[1] or " ", unit.text) for path, unit in units.items()}
    functions = {path: set(_DEFINITION.findall(text)) for path, text in code.items()}

    def homes_of(function: str) -> list[str]:
        # Symbols show what the text hides: a function in a header, or one made by a macro.
        names = f"{len(function)}{function}", f" {function}\n"
        by_symbol = [path for path, unit in units.items() if any(name in unit.symbols for name in names)]
        return [path for path in units if function in functions[path]] or by_symbol[:1]

    found: dict[str, Binding] = {}
    for path, text in code.items():
        built = units[path].object
        for name, arguments in _registrations(target, text):
            if built is not None and name.partition("::")[2].encode() not in built:
                continue  # An `#if` took it out.
            binding = found.setdefault(name, Binding(name, [], []))
            function = _FUNCTION.search(arguments)
            if "[" in arguments or (function and function[1] in functions[path]):
                homes = [path]  # A lambda, or a function that hides any of its name in other files.
            else:
                homes = homes_of(function[1]) if function else []
            binding.registered_in[:] = dict.fromkeys([*binding.registered_in, path])
            binding.defined_in[:] = dict.fromkeys([*binding.defined_in, *homes])
    # If the registering file did not compile, only having code shows that an operator is for this platform.
    return [b for b in found.values() if b.defined_in or units[b.registered_in[0]].object is not None]


def _registrations(target: str, text: str) -> Iterator[tuple[str, str]]:
    own = _OWN_NAME.search(text)
    libraries = list(_LIBRARY.finditer(text))
    for library, following in zip(libraries, [*libraries[1:], None], strict=False):
        namespace = "".join(library.groups("")).replace("TORCH_EXTENSION_NAME", own[1] if own else target)
        end = following.start() if following else len(text)
        for name, rest in _REGISTRATION.findall(text, library.end(), end):
            yield f"{namespace}::{name}", rest


class BuildStep(NamedTuple):
    """A compile of `source`, or with no source, a link or a generator. Failed if it has `errors`."""

    target: str
    source: str
    built: bool
    errors: Sequence[Error] = ()


class Cause(msgspec.Struct):
    kind: str
    scope: Scope
    message: str
    places: list[str] = []
    included_via: list[str] = []
    files: list[str] = []
    blocks: list[str] = []
    further_errors: int = 0


class Item(msgspec.Struct, frozen=True):
    """An operator or a source file. `causes` are ranks in the report's `causes`, from 1."""

    name: str
    target: str
    category: Category
    status: Status
    reason: str
    sources: list[str]
    causes: list[int]


class TargetResult(msgspec.Struct, frozen=True):
    name: str
    built: bool


class CompileReport(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    targets: list[TargetResult]
    causes: list[Cause]
    ops: list[Item]
    files: list[Item]


def _root(step: BuildStep, error: Error) -> tuple[object, Cause]:
    """What two failures have in common if they are one, and that cause."""
    file, message = error.place.file, error.message
    matches = ((kind, lacking) for kind, lacking, pattern in _KINDS if re.search(pattern, message))
    kind, lacking = next(matches, ("other", False))
    scope: Scope
    if not step.source:
        scope = "link" if step.target else "not built"
    elif kind == "missing header":
        scope = "missing header"
    elif file == step.source or (not file and kind in ("resource limit", "unsupported instruction")):
        scope = "own error"
    else:
        scope = "toolchain" if not file or os.path.isabs(file) else "shared header"
    same = (scope, message) if lacking or not file else error.place
    return same, Cause(kind, scope, message, included_via=[str(place) for place in error.chain])


def analyse(
    targets: Sequence[TargetResult],
    steps: Sequence[BuildStep],
    bindings: Mapping[str, Sequence[Binding]],
    catalogue: Catalogue,
) -> CompileReport:
    causes: dict[object, Cause] = {}
    failed: dict[tuple[str, str], list[Cause]] = {}
    # Only a step's first error counts, as later ones often follow from it.
    firsts = [(step, step.errors[0]) for step in steps if step.errors]
    repeats = Counter((error.macro, error.message) for _, error in firsts)
    for step, error in firsts:
        if error.macro and repeats[error.macro, error.message] > 1:
            error = error._replace(place=error.macro)  # One that a macro repeats is the macro's.
        same, cause = _root(step, error)
        cause = causes.setdefault(same, cause)
        _add(cause.places, str(error.place))
        _add(cause.files, step.source)
        cause.further_errors = max(cause.further_errors, len({each[:2] for each in step.errors}) - 1)
        failed.setdefault((step.target, step.source), []).append(cause)
    unbuilt = {(step.target, step.source) for step in steps if not step.built}

    def blockers(target: str, sources: Sequence[str]) -> list[Cause]:
        found = [cause for source in sources for cause in failed.get((target, source), [])]
        if not found and any((target, source) in unbuilt for source in sources):
            return failed.get(("", ""), [])
        return found

    bound = [(target, binding) for target, found in bindings.items() for binding in found]
    for target, binding in bound:
        for cause in blockers(target, binding.sources) + failed.get((target, ""), []):
            _add(cause.blocks, binding.name)
    ranked = sorted(causes.values(), key=lambda cause: (-len(cause.blocks), -len(cause.files), cause.places))

    def item(name: str, target: str, sources: list[str], extra: Sequence[Cause] = ()) -> Item:
        found = [*blockers(target, sources), *extra]
        waiting = any((target, source) in unbuilt for source in sources)
        status: Status = found[0].scope if found else "not built" if waiting else "compiled"
        reason = f"{some(found[0].places, 1) or found[0].kind}: {found[0].message}" if found else status
        ranks = sorted({ranked.index(cause) + 1 for cause in found})
        return Item(name, target, catalogue.category(name, sources[0]), status, reason, sources, ranks)

    ops = []
    for target, binding in bound:
        op = item(binding.name, target, binding.sources, failed.get((target, ""), []))
        if not binding.defined_in and op.status == "compiled":
            reason = "no source of the target is seen to define it"
            op = msgspec.structs.replace(op, status="no code", reason=reason)
        ops.append(op)
    sources_tried = [item(step.source, step.target, [step.source]) for step in steps if step.source]
    return CompileReport(targets=list(targets), causes=ranked, ops=ops, files=sources_tried)


def _add(names: list[str], name: str) -> None:
    if name and name not in names:
        names.append(name)
