"""Whether two libraries hold the same code, however differently it is laid out."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec

from buildkit.base.errors import UsageError
from buildkit.binary import device, elf, host, kernels
from buildkit.binary.elf import Elf
from buildkit.binary.host import HostCode
from buildkit.binary.pieces import stable_name


class Comparison(msgspec.Struct):
    """`functions` and `kernels` count what was compared, in the first library."""

    differences: list[str] = []
    unproven: list[str] = []
    functions: int = 0
    kernels: int = 0

    @property
    def same(self) -> bool:
        """Nothing differs, and nothing had to be left out."""
        return not self.differences and not self.unproven


def compare(a: Path, b: Path) -> Comparison:
    result = Comparison()
    first, second = elf.load(a), elf.load(b)
    _compare_device(first, second, result)
    result.differences += _only_in_one("needed library", first.needed(), second.needed())
    result.differences += _only_in_one("exported symbol", _exports(first), _exports(second))
    try:
        _compare_host(a, first, b, second, result)
    except UsageError as error:
        if elf.code_digest(a) != elf.code_digest(b):
            result.unproven.append(f"host code: {error.message}")
    return result


def _compare_device(first: Elf, second: Elf, result: Comparison) -> None:
    def raw(library: Elf) -> list[memoryview]:
        return [library.content(each) for each in library.sections if device.is_device_section(each.name)]

    old, new = device.read_elf(first), device.read_elf(second)
    if reason := old.unreadable or new.unreadable:
        if raw(first) != raw(second):
            result.unproven.append(f"device code differs in its bytes, and cannot be read ({reason})")
        return
    result.kernels = len(old.kernels)
    result.differences += _only_in_one("arch", list(old.archs), list(new.archs))
    shared = set(old.archs) & set(new.archs)
    changes = [change for change in kernels.diff(old.kernels, new.kernels) if change.kernel.arch in shared]
    for change, name in zip(changes, kernels.demangle(each.kernel.name for each in changes), strict=True):
        detail = kernels.figures(change) or "its code differs"
        result.differences.append(f"kernel {kernels.signature(name)} ({change.kernel.arch}): {detail}")
    # Whether a file's id is a variable at all depends on how the file was compiled.
    extras = {each for each in set(old.extras) ^ set(new.extras) if each.name != "__hip_"}
    for arch, name in sorted({(each.arch, each.name) for each in extras if each.arch in shared}):
        if name == "bitcode":
            result.unproven.append(f"the bitcode for {arch} differs in its bytes, and cannot be read")
        else:
            result.differences.append(f"device {name} ({arch}) differs")


def _exports(library: Elf) -> list[str]:
    return [stable_name(symbol.name) for symbol in library.symbols(exported=True) if symbol.section]


def _only_in_one(what: str, first: list[str], second: list[str]) -> Iterator[str]:
    for side, names in (("first", set(first) - set(second)), ("second", set(second) - set(first))):
        yield from (f"{what} {name} is only in the {side}" for name in kernels.demangle(sorted(names)))


def _compare_host(a: Path, first: Elf, b: Path, second: Elf, result: Comparison) -> None:
    if {first.machine, second.machine} != {host.X86_64}:
        raise UsageError("machine", "only x86-64 code can be compared apart from its addresses")
    stripped = not (first.of_type(elf.SYMTAB) and second.of_type(elf.SYMTAB))
    sides = [
        host.read(path, each, each.symbols(exported=stripped)) for path, each in ((a, first), (b, second))
    ]
    result.functions = len(sides[0].functions)
    odd = _unmatched(sides)
    found = sorted(
        {_describe(side, start) for side, starts in zip(sides, odd, strict=True) for start in starts}
    )
    names = kernels.demangle(name for _, name in found)
    result.differences += (text.replace("{}", name, 1) for (text, _), name in zip(found, names, strict=True))


def _unmatched(sides: list[HostCode]) -> list[list[int]]:
    """The pieces of each side that have no equal in the other.

    Pieces are coloured by name and content, then again and again by the colours of what they refer to,
    until the sides differ or no colour splits. Stopping there names the cause, not all its callers.
    """
    palette: dict[object, int] = {}

    def colour(key: object) -> int:
        return palette.setdefault(key, len(palette))

    def named_links(side: HostCode, start: int) -> tuple[object, ...]:
        links = side.pieces[start].links
        return tuple((at, to if isinstance(to, str) else side.pieces[to].name, by) for at, to, by in links)

    colours = [
        {
            start: colour((name, content, named_links(side, start)))
            for start, (name, content, _) in side.pieces.items()
        }
        for side in sides
    ]
    distinct = 0
    while True:
        counts = [Counter(each.values()) for each in colours]
        if counts[0] != counts[1] or len(palette) == distinct:
            pairs = zip(colours, (counts[0] - counts[1], counts[1] - counts[0]), strict=True)
            return [[start for start, shade in each.items() if shade in surplus] for each, surplus in pairs]
        distinct = len(palette)
        palette.clear()
        colours = [
            {
                start: colour((old[start], *(old[to] for _, to, _ in piece.links if isinstance(to, int))))
                for start, piece in side.pieces.items()
            }
            for side, old in zip(sides, colours, strict=True)
        ]


def _describe(side: HostCode, start: int) -> tuple[str, str]:
    """A sentence with a place for a name, and that name, mangled."""
    name, content, links = side.pieces[start]
    if name:
        return f"host {'function' if start in side.functions else 'data'} {{}} differs", name
    if start in side.functions:
        return "host function at {} differs", hex(start)
    users = (
        piece.name for piece in side.pieces.values() if any(link.target == start for link in piece.links)
    )
    user = next(filter(None, users), "")
    shown = "a table" if links else f"constant {content[:60]!r}".replace("{}", "{ }")
    return f"host data differs: {shown}{', used by ' if user else ''}{{}}", user
