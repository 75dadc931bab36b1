"""Decides which kernels are compiled together, so that an edit leaves most groups as they were."""

import re
from collections import defaultdict

import xxhash

from buildkit.compile.ir import Module
from buildkit.compile.task import Declined

GROUP_BYTES = 400_000  # Of IR: about a second of work, against a tenth for starting the compiler.
SMALL_FAMILY = 10  # A family under a tenth of a group shares one with the other small ones.
INDIRECT_CALL = re.compile(rb" %[-\w.]+\(")
VARIABLE = re.compile(rb"\S+ = (.*?)\b(global|constant|alias|ifunc) ")
COPYABLE = re.compile(rb"private|internal|linkonce|weak|available_externally")
MANGLED_SCOPE = re.compile(rb"@_ZN?L?")
MANGLED_LENGTH = re.compile(rb"L?(\d+)")


def split(module: Module, group_bytes: int = GROUP_BYTES) -> list[list[bytes]]:
    """The roots of each group. Groups, and the roots in each, are in the order of the file."""
    families: dict[bytes, list[list[bytes]]] = defaultdict(list)
    for unit in _units(module):
        families[_family(unit[0])].append(unit)

    def size(units: list[list[bytes]]) -> int:
        return sum(len(module.entities[name].text) for unit in units for name in unit)

    small = [name for name, units in families.items() if size(units) * SMALL_FAMILY < group_bytes]
    families[b""] = [unit for name in small for unit in families.pop(name)]
    groups: dict[tuple[bytes, int], list[bytes]] = defaultdict(list)
    for family, units in families.items():
        # A power of two, so that a family seldom regroups as it grows.
        count = 1 << (size(units) // group_bytes).bit_length()
        for unit in units:
            groups[family, xxhash.xxh3_64_intdigest(unit[0]) % count] += unit

    def position(name: bytes) -> float:
        return module.entities[name].position

    ordered = [sorted(roots, key=position) for roots in groups.values()]
    return sorted(ordered, key=lambda roots: position(roots[-1]))


def _units(module: Module) -> list[list[bytes]]:
    """Roots that must stay together, since they reach something of which there can be only one."""
    symbols = {name: entity for name, entity in module.entities.items() if name.startswith(b"@")}
    if any(
        INDIRECT_CALL.search(entity.text) for entity in symbols.values() if entity.text.startswith(b"define")
    ):
        raise Declined("the device code calls through a pointer")
    defined = [name for name, entity in symbols.items() if _is_defined(entity.heading)]
    kernels = module.kernels()
    single = {*kernels, *module.used, *(name for name in defined if _is_single(module, name))}
    reached = set(module.reach(kernels, b"@"))
    roots = kernels + [name for name in defined if name not in reached and name in single]

    leaders = {name: name for name in single}

    def leader(name: bytes) -> bytes:
        while leaders[name] != name:
            name = leaders[name]
        return name

    for root in roots:
        for name in single.intersection(module.reach([root], b"@")):
            leaders[leader(root)] = leader(name)
    units = defaultdict(list)
    for root in roots:
        units[leader(root)].append(root)
    return list(units.values())


def _is_defined(heading: bytes) -> bool:
    variable = VARIABLE.match(heading)
    return heading.startswith(b"define") or bool(
        variable and not re.match(rb"extern(al|_weak) ", variable[1])
    )


def _is_single(module: Module, name: bytes) -> bool:
    heading = module.entities[name].heading
    if heading.startswith(b"define"):
        # The optimiser fits a function that stays a function to all of its callers.
        return b" noinline " in module.attributes(name)
    variable = VARIABLE.match(heading)
    assert variable
    traits, kind = variable.groups()
    if b"addrspace(3)" in traits:  # Shared memory belongs to each kernel anyway.
        return False
    return kind == b"global" or b"externally_initialized" in traits or not COPYABLE.search(traits)


def _family(name: bytes) -> bytes:
    """A kernel's mangled name, up to its template arguments."""
    scope = MANGLED_SCOPE.match(name)
    if not scope:
        return name
    end = scope.end()
    while length := MANGLED_LENGTH.match(name, end):
        end = length.end() + int(length[1])
    return name[:end]
