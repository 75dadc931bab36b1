"""Decides which kernels are compiled together, so that an edit leaves most groups as they were."""

import re
from collections import Counter, defaultdict

from buildkit.accelerate.kernel_groups.ir import Module, unescaped
from buildkit.shim import object_files
from buildkit.shim.task import Declined

# Inline assembly. In IR, a quote or a line break in its text is written as a backslash and two digits.
TEXT = re.compile(rb' asm (?:[a-z]+ )*"([^"]*)"')
COMMENT = re.compile(rb"(;|//).*")
# A name and its operands, so neither a label, nor a directive, nor an assignment.
INSTRUCTION = re.compile(rb"\s*(?:[A-Za-z_]\w*(?:\s+[^\s:=].*)?\s*)?")
# A comment may hide a label. The others read the assembler's own symbols, or number each use in the file.
READS_STATE = re.compile(rb"/\*|\.[A-Za-z_]|\$\{:")

GROUP_BYTES = 500_000  # Of IR, at most: about a second of work, against a tenth for starting the compiler.
SMALL_FAMILY = 10  # A family under a tenth of a group shares one with the other small ones.
VARIABLE = re.compile(rb"\S+ = (.*?)\b(global|constant|alias|ifunc) ")
COPYABLE = re.compile(rb"private|internal|linkonce|weak|available_externally")
MANGLED_SCOPE = re.compile(rb"@_ZN?L?")
MANGLED_LENGTH = re.compile(rb"L?(\d+)")


def split(module: Module, left: set[bytes], group_bytes: int) -> list[list[bytes]]:
    """The roots of each group. Groups, and the roots in each, are in the order of the file.

    `left` are the functions and constants that are known to outlast the optimiser.
    """
    families: dict[bytes, list[list[bytes]]] = defaultdict(list)
    for unit in _units(module, left):
        # A draft's empty kernels stay apart, where no edit of a body changes their group.
        families[b"emptied" if unit[0] in module.emptied else _family(unit[0])].append(unit)

    def size(units: list[list[bytes]]) -> int:
        return sum(len(module.entities[name].text) for unit in units for name in unit)

    small = [name for name, units in families.items() if size(units) * SMALL_FAMILY < group_bytes]
    families[b""] = [unit for name in small for unit in families.pop(name)]
    groups, waiting = [], list(filter(None, families.values()))
    while waiting:
        units = waiting.pop()
        if len(units) > 1 and size(units) > group_bytes:
            waiting += _halves(units)
        else:
            groups.append([name for unit in units for name in unit])

    def position(name: bytes) -> float:
        return module.entities[name].position

    ordered = [sorted(roots, key=position) for roots in groups]
    return sorted(ordered, key=lambda roots: position(roots[-1])) or [[]]


def left_in(module: Module, code: bytes) -> set[bytes]:
    """The module's functions and variables, other than kernels, that a group's object holds."""
    found = set()
    for spelled in object_files.symbols(code):
        # As IR escapes it.
        symbol = re.sub(rb'[^ -~]|["\\]', lambda byte: b"\\%02X" % byte[0][0], spelled)
        # The optimiser names a part or a variant of something after it, with a suffix.
        while symbol and not (names := module.entities.keys() & {b"@" + symbol, b'@"%s"' % symbol}):
            symbol = symbol.rpartition(b".")[0]
        found |= names if symbol else set()
    return {name for name in found.difference(module.kernels) if not name.startswith(b"@stand_in.")}


def _units(module: Module, left: set[bytes]) -> list[list[bytes]]:
    """Roots that must stay together, since they reach something of which there can be only one."""
    symbols = {name: entity for name, entity in module.entities.items() if name.startswith(b"@")}
    if any(each.calls_through_a_pointer for each in symbols.values()):
        raise Declined("the device code calls through a pointer")
    defined = [name for name, entity in symbols.items() if _is_defined(entity.heading)]
    kernels = module.kernels
    users = Counter(token for name in defined for token in symbols[name].tokens if token != name)
    single = {*kernels, *module.used, *left}
    single.update(name for name in defined if _is_single(module, name, users[name]))
    reached = set(module.reach(kernels, b"@"))
    roots = kernels + [name for name in defined if name not in reached and name in single]
    # Functions that stay functions are given their shared memory and their registers with regard to each other.
    called = [name for name in defined if name in left and symbols[name].text.startswith(b"define")]
    single.update(name for name in module.reach(called, b"@") if _is_shared_memory(symbols[name].heading))

    with_assembly = _sharing_state(module)
    single.update(with_assembly)
    leaders = {name: name for name in single}

    def leader(name: bytes) -> bytes:
        while leaders[name] != name:
            name = leaders[name]
        return name

    for together in (called, with_assembly):
        for name in together:
            leaders[leader(name)] = leader(together[0])
    for root in roots:
        for name in single.intersection(module.reach([root], b"@")):
            leaders[leader(root)] = leader(name)
    units = defaultdict(list)
    for root in roots:
        units[leader(root)].append(root)
    return list(units.values())


def _sharing_state(module: Module) -> list[bytes]:
    """The functions whose assembly may depend on each other, as one assembler reads the whole file.

    That is all that have any, once one has more than instructions: a bare name may be its macro or symbol.
    """
    texts = {name: set(TEXT.findall(each.text)) for name, each in module.entities.items() if each.has_asm}
    if all(map(_is_only_instructions, set[bytes]().union(*texts.values()))):
        return []
    return list(texts)


def _is_only_instructions(escaped: bytes) -> bool:
    lines = (COMMENT.sub(b"", line) for line in unescaped(escaped).splitlines())
    return all(INSTRUCTION.fullmatch(line) and not READS_STATE.search(line) for line in lines)


def _halves(units: list[list[bytes]]) -> list[list[list[bytes]]]:
    """Cuts units at the first bit in which their names differ, which other instances coming or going seldom move.

    So neighbours share their first template arguments, and an edit for one type or tile size spares the rest.
    """
    width = max(len(unit[0]) for unit in units)
    numbers = [int.from_bytes(unit[0].ljust(width, b"\0"), "big") for unit in units]
    bit = (min(numbers) ^ max(numbers)).bit_length() - 1
    return [
        [unit for unit, number in zip(units, numbers, strict=True) if number >> bit & 1 == side]
        for side in (0, 1)
    ]


def _is_defined(heading: bytes) -> bool:
    variable = VARIABLE.match(heading)
    is_defined_variable = bool(variable and not re.match(rb"extern(al|_weak) ", variable[1]))
    return heading.startswith(b"define") or is_defined_variable


def _is_shared_memory(heading: bytes) -> bool:
    variable = VARIABLE.match(heading)
    return bool(variable and b"addrspace(3)" in variable[1])


def _is_single(module: Module, name: bytes, users: int) -> bool:
    heading = module.entities[name].heading
    if heading.startswith(b"define"):
        # The optimiser fits a function that stays a function to all of its callers.
        return b" noinline " in module.attributes(name)
    variable = VARIABLE.match(heading)
    assert variable
    traits, kind = variable.groups()
    if _is_shared_memory(heading):
        # Each kernel has its own, but the optimiser fits it to all the functions that name it.
        return users > 1
    if b"private" in traits and b"unnamed_addr" not in traits:  # No symbol would show that it is left.
        return True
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
