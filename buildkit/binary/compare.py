"""Whether two libraries, or two object files, hold the same code, however differently it is laid out."""

import filecmp
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from buildkit.base import elf, process
from buildkit.base.elf import THREAD_LOCAL, Elf, Symbol
from buildkit.base.errors import BuildkitError, UsageError
from buildkit.binary import device, host, kernels
from buildkit.binary.device import Extra
from buildkit.binary.host import HostCode
from buildkit.binary.names import demangle, signature
from buildkit.binary.pieces import Piece, stable_name

# Code that a later link would compile or unpack. A link of host code alone drops it.
_DEFERRED = (".llvm.offloading", "__CLANG_OFFLOAD_BUNDLE__", ".gnu.lto_", ".llvm.lto")
_VISIBILITY = 3
# So that an address inside another file's array still lies in that array's stand-in.
_STAND_IN_BYTES = 1 << 16

Labels = tuple[str, str]


class Comparison(msgspec.Struct):
    """How two files differ. `functions` and `kernels` count what was compared, in the first."""

    differences: list[str] = []
    unproven: list[str] = []
    functions: int = 0
    kernels: int = 0

    @property
    def same(self) -> bool:
        """Whether nothing differs, and nothing had to be left out."""
        return not self.differences and not self.unproven

    def add(self, other: "Comparison") -> None:
        self.differences += other.differences
        self.unproven += other.unproven
        self.functions += other.functions
        self.kernels += other.kernels


def compare(a: Path, b: Path, labels: Labels = ("the first", "the second")) -> Comparison:
    """Compares two libraries or two object files, which the differences call by their `labels`."""
    result = Comparison()
    first, second = elf.load(a), elf.load(b)
    kernel_names = _compare_device(a, b, labels, result)
    if not (first.is_unlinked and second.is_unlinked):
        _compare_libraries(a, b, labels, kernel_names, result)
        return result
    if _sections_differ(a, b, lambda name: name.startswith(_DEFERRED)):
        result.unproven.append("code that is left for the linker differs in its bytes, and cannot be read")
    with tempfile.TemporaryDirectory(prefix="buildkit-") as folder:
        try:
            linked = _link_alone(a, first, Path(folder, "a.so")), _link_alone(b, second, Path(folder, "b.so"))
        except BuildkitError as error:
            if not filecmp.cmp(a, b, shallow=False):
                result.unproven.append(f"host code: {error.message}")
        else:
            _compare_libraries(*linked, labels, kernel_names, result)
    return result


def _sections_differ(a: Path, b: Path, is_wanted: Callable[[str], bool]) -> bool:
    both = elf.load(a), elf.load(b)
    old, new = ([file.content(s) for s in file.sections if is_wanted(s.name)] for file in both)
    return old != new


def _link_alone(path: Path, code: Elf, library: Path) -> Path:
    """Links an object file into a library of its own with binutils, so that it can be read as one."""
    # A library may leave a symbol undefined only if it is not hidden, and `__dso_handle` always is.
    hidden = sorted(each for each in code.symbols() if not each.section and each.other & _VISIBILITY)
    stand_ins, env = library.with_suffix(".o"), {**os.environ, "LC_ALL": "C"}
    process.run(["as", "-o", stand_ins], input="".join(map(_stand_in, hidden)), env=env).check("link")
    linker = ["ld", "-shared", "--strip-debug", "-z", "noexecstack"]
    process.run([*linker, "-o", library, path.absolute(), stand_ins], env=env).check("link")
    return library


def _stand_in(symbol: Symbol) -> str:
    name = f'"{symbol.name}"'
    section = '.section .tbss,"awT",@nobits' if symbol.type == THREAD_LOCAL else ".bss"
    declaration = f".globl {name}\n.type {name},@object\n.size {name},{_STAND_IN_BYTES}"
    return f"{section}\n{declaration}\n{name}: .zero {_STAND_IN_BYTES}\n"


def _compare_device(a: Path, b: Path, labels: Labels, result: Comparison) -> set[str]:
    """Compares the device code, and returns the names of the kernels."""
    old, new = device.read(a), device.read(b)
    if reason := old.unreadable or new.unreadable:
        if _sections_differ(a, b, device.is_device_section):
            result.unproven.append(f"device code differs in its bytes, and cannot be read ({reason})")
        return set()
    result.kernels = len(old.kernels)
    result.differences += _only_in_one("arch", old.archs, new.archs, labels)
    shared = set(old.archs) & set(new.archs)
    changes = [change for change in kernels.diff(old.kernels, new.kernels) if change.kernel.arch in shared]
    for change, name in zip(changes, demangle(each.kernel.name for each in changes), strict=True):
        detail = kernels.figures(change) or "its code differs"
        result.differences.append(f"kernel {signature(name)} ({change.kernel.arch}): {detail}")
    sides = [Counter(each for each in side.extras if each.arch in shared) for side in (old, new)]
    _compare_extras(sides[0] - sides[1], sides[1] - sides[0], labels, result)
    return {stable_name(kernel.name) for kernel in (*old.kernels, *new.kernels)}


def _compare_extras(old: Counter[Extra], new: Counter[Extra], labels: Labels, result: Comparison) -> None:
    """Words the device code, other than kernels, that each side has and the other has no equal of."""
    counts: dict[tuple[str, str, str], tuple[list[int], list[int]]] = {}
    for side, extras in enumerate((old, new)):
        for arch, kind, name, copies in extras.elements():
            counts.setdefault((arch, kind, name), ([], []))[side].append(len(copies))
    keys = sorted(counts)
    for key, name in zip(keys, demangle(name for _, _, name in keys), strict=True):
        (arch, kind, _), (before, after) = key, counts[key]
        subject = f"device {kind} {name} ({arch})"
        if kind == "unread":
            result.unproven.append(f"the {name} for {arch} differs in its bytes, and cannot be read")
        elif kind == "image" or sorted(before) == sorted(after):
            result.differences.append(f"device {name} ({arch}) differs")
        elif (most := max(before + after)) > 1:
            label, fewer = (labels[0], after) if most in before else (labels[1], before)
            other = f", not {max(fewer)}" if fewer else ""
            result.differences.append(f"{subject} has {most} copies in one code object of {label}{other}")
        else:
            result.differences.append(f"{subject} is missing from {labels[len(before) > len(after)]}")


def _compare_libraries(a: Path, b: Path, labels: Labels, kernel_names: set[str], result: Comparison) -> None:
    first, second = elf.load(a), elf.load(b)
    result.differences += _only_in_one("needed library", first.needed(), second.needed(), labels)
    result.differences += _only_in_one("exported symbol", _exports(first), _exports(second), labels)
    stripped = not (first.of_type(elf.SYMTAB) and second.of_type(elf.SYMTAB))
    try:
        sides = [host.read(path, as_stripped=stripped) for path in (a, b)]
    except UsageError as error:
        if elf.code_digest(a) != elf.code_digest(b):
            result.unproven.append(f"host code: {error.message}")
        return
    result.functions = len(sides[0].functions)
    result.differences += _unregistered(sides, kernel_names, labels)
    odd = zip(sides, _unmatched(sides), strict=True)
    found = sorted({_describe(side, start) for side, starts in odd for start in starts})
    names = demangle(name for _, name in found)
    result.differences += (text.replace("{}", name, 1) for (text, _), name in zip(found, names, strict=True))


def _exports(library: Elf) -> list[str]:
    names = (stable_name(symbol.name) for symbol in library.symbols(exported=True) if symbol.section)
    # Whether a file's id is a variable at all depends on how the file was compiled.
    return [name for name in names if name != "__hip_"]


def _only_in_one(what: str, first: Iterable[str], second: Iterable[str], labels: Labels) -> Iterator[str]:
    old, new = set(first), set(second)
    for label, names in zip(labels, (old - new, new - old), strict=True):
        yield from (f"{what} {name} is only in {label}" for name in demangle(sorted(names)))


def _unregistered(sides: list[HostCode], kernel_names: set[str], labels: Labels) -> Iterator[str]:
    old, new = (Counter(map(stable_name, side.registered)) for side in sides)
    for label, lacking in zip(labels, (sorted(new - old), sorted(old - new)), strict=True):
        for mangled, name in zip(lacking, demangle(lacking), strict=True):
            kind = "kernel" if mangled in kernel_names else "variable"
            yield f"{kind} {signature(name)} is not registered by the host code of {label}"


def _unmatched(sides: list[HostCode]) -> list[list[int]]:
    """The pieces of each side that have no equal in the other.

    Pieces are coloured by name and content, then again and again by the colours of what they refer to,
    until the sides differ or no colour splits. Stopping there names the cause, not all its callers.
    """
    palette: dict[object, int] = {}

    def colour(key: object) -> int:
        return palette.setdefault(key, len(palette))

    def at_first(side: HostCode, piece: Piece) -> int:
        links = ((at, to if isinstance(to, str) else side.pieces[to].name, by) for at, to, by in piece.links)
        return colour((piece.name, piece.content, tuple(links)))

    def refined(side: HostCode, old: dict[int, int], start: int) -> int:
        targets = (to for _, to, _ in side.pieces[start].links if isinstance(to, int))
        return colour((old[start], *(old[to] for to in targets)))

    colours = [{start: at_first(side, piece) for start, piece in side.pieces.items()} for side in sides]
    distinct = 0
    while True:
        counts = [Counter(each.values()) for each in colours]
        if counts[0] != counts[1] or len(palette) == distinct:
            pairs = zip(colours, (counts[0] - counts[1], counts[1] - counts[0]), strict=True)
            return [[start for start, shade in each.items() if shade in surplus] for each, surplus in pairs]
        distinct = len(palette)
        palette.clear()
        coloured = zip(sides, colours, strict=True)
        colours = [{start: refined(side, old, start) for start in old} for side, old in coloured]


def _describe(side: HostCode, start: int) -> tuple[str, str]:
    """A sentence with a place for a name, and that name, mangled."""
    name, content, links = side.pieces[start]
    if name:
        return f"host {'function' if start in side.functions else 'data'} {{}} differs", name
    if start in side.functions:
        return "host function at {} differs", hex(start)
    users = (piece.name for piece in side.pieces.values() if any(to == start for _, to, _ in piece.links))
    user = next(filter(None, users), "")
    shown = "a table" if links else f"constant {content[:60]!r}".replace("{}", "{ }")
    return f"host data differs: {shown}{', used by ' if user else ''}{{}}", user
