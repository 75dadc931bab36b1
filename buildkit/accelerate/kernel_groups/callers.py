"""Stands in for what a group of kernels lacks of the whole file: its helpers' callers, and the kernels before it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from buildkit.accelerate.kernel_groups.ir import Module
from buildkit.base import digests

CALLEE = re.compile(rb'(@(?!llvm\.)(?:[-\w.$]+|"[^"]*"))\((.*)\)(?: #\d+)?(?:, !.*)?$', re.MULTILINE)
ARGUMENT = re.compile(rb"(?:[^,(<\[{]|\((?:[^()]|\([^()]*\))*\)|<[^>]*>|\[[^\]]*\]|\{[^}]*\})+")
PARAMETERS = re.compile(rb"\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)")
LITERAL = re.compile(rb"-?\d[\w.+-]*|true|false")
INTEGER = re.compile(rb"-?\d+")
LOAD = re.compile(rb"(%\S+) = load [^,]*, ptr (%[-\w.]+)")
STORE = re.compile(rb"store [^,]* (\S+), ptr (%[-\w.]+)")
PARAMETER = re.compile(rb" (%[-\w.]+)[,)]")
SILENT = b"poison"  # An argument that tells the optimiser nothing.
# LLVM makes variants of a large helper for the constants that it is given, and counts each one's callers.
SPECIALISED_BYTES = 8000

# The least and the greatest literal that a parameter receives, or None for anything else.
Span = tuple[bytes, bytes] | None
# An argument is a literal, the number of one of the caller's own parameters, or unknown.
Argument = bytes | int | None

SECTION = b".text.stand_in"  # Of the stand-ins for earlier kernels. The linker drops it.
BOUNDS = re.compile(
    rb'"(?:amdgpu-(?:flat-work-group-size|waves-per-eu|num-vgpr)|target-(?:cpu|features))"="[^"]*"'
)
# The register classes that nearly every kernel uses. A loop makes copies in each, for the coalescer to join.
TYPES = (b"i32", b"<2 x i32>", b"<4 x i32>")
LOOP = b"""  %first# = load volatile TYPE, ptr addrspace(1) %p
  br label %loop#
loop#:
  %old# = phi TYPE [ %first#, %start# ], [ %new#, %loop# ]
  store volatile TYPE %old#, ptr addrspace(1) %p
  %new# = load volatile TYPE, ptr addrspace(1) %p
  %more# = load volatile i1, ptr addrspace(1) %p
  br i1 %more#, label %loop#, label %next#
next#:
"""


class Callers:
    """Stands in for the callers that a group lacks.

    LLVM fits a helper to the constants that all its callers pass, and inlines even a large one into its
    only caller. With fewer callers a kernel would come out differently. So for each helper that is also
    called elsewhere, a group gets a stand-in that calls it with the whole file's constants. Stand-ins are
    never emitted, and only leave the optimiser with less to assume.
    """

    def __init__(self, module: Module, roots: Iterable[bytes], *, counted: bool) -> None:
        self._module = module
        self._counted = counted  # Whether the number of a helper's callers decides if it is inlined.
        self._starts: dict[bytes, bytes] = {}  # Of a call to each helper: from `call` up to its name.
        self._calls = {name: self._calls_in(name) for name in module.reach(roots, b"@")}
        self._whole = self._spans(list(self._calls))

    def stand_ins(self, roots: list[bytes]) -> list[bytes]:
        """Adds to the module what this group needs, and returns the names."""
        names = self._module.reach(roots, b"@")
        spans = self._spans(names)
        elsewhere: dict[bytes, set[tuple[bytes, ...]]] = defaultdict(set)
        for caller in self._calls.keys() - set(names) if self._counted else ():
            for callee, arguments in self._calls[caller]:
                given = (_span(argument, self._whole.get(caller, [])) for argument in arguments)
                constants = (span[0] if span and span[0] == span[1] else SILENT for span in given)
                elsewhere[callee].add(tuple(constants))
        return [
            self._add(callee, spans[callee], elsewhere[callee])
            for callee in sorted(spans)
            if spans[callee] != self._whole[callee] or elsewhere[callee]
        ]

    def _calls_in(self, name: bytes) -> set[tuple[bytes, tuple[Argument, ...]]]:
        entity = self._module.entities[name]
        text, calls = entity.text, set()
        known = {} if b" amdgpu_kernel " in entity.heading else _passed_on(text, entity.heading)
        for call in CALLEE.finditer(text, len(entity.heading)):
            callee = self._module.entities.get(call[1])
            if callee and callee.text.startswith(b"define "):
                words = (argument.rpartition(b" ")[2] for argument in ARGUMENT.findall(call[2]))
                arguments = tuple(word if LITERAL.fullmatch(word) else known.get(word) for word in words)
                calls.add((call[1], arguments))
                if call[1] not in self._starts:
                    self._starts[call[1]] = text[text.rindex(b" call ", 0, call.start()) : call.start()]
        return calls

    def _spans(self, names: list[bytes]) -> dict[bytes, list[Span]]:
        """What each function's parameters receive from the callers in `names`."""
        spans: dict[bytes, list[Span]] = {}
        calls = [(name, *call) for name in names for call in self._calls[name]]
        changed = True
        while changed:
            changed = False
            for caller, callee, arguments in calls:
                own = spans.get(caller)
                if own is None and any(isinstance(argument, int) for argument in arguments):
                    continue
                given = [_span(argument, own or []) for argument in arguments]
                joined = list(map(_join, given, spans.get(callee, given)))
                changed |= spans.get(callee) != joined
                spans[callee] = joined
        return spans

    def _add(self, callee: bytes, own: list[Span], elsewhere: set[tuple[bytes, ...]]) -> bytes:
        """Adds a helper's stand-in. The group passes it `own`, and each call from outside one of `elsewhere`."""
        entity = self._module.entities[callee]
        types = _parameter_types(entity.heading, callee)
        parameters = [b"%s %%p%d" % (kind, number) for number, kind in enumerate(types)]

        def call(values: Iterable[bytes], attribute: bytes) -> bytes:
            arguments = b", ".join(b"%s %s" % pair for pair in zip(types, values, strict=False))
            return b" %s%s(%s)%s\n" % (self._starts[callee], callee, arguments, attribute)

        body = b""
        for end in (0, 1):
            pairs = enumerate(zip(self._whole[callee], own, strict=True))
            values = (whole[end] if whole else b"%%p%d" % n if mine else SILENT for n, (whole, mine) in pairs)
            body += call(values, b" minsize")  # No variant of the helper is made for such a call.
        if len(entity.text) > SPECIALISED_BYTES:
            body += b"".join(call(values, b"") for values in sorted(elsewhere))
        name = b"@stand_in." + digests.of_bytes(body).encode()
        # Without unnamed_addr, clang 15 lists it as address-significant, which leaves an undefined symbol.
        heading = b"define available_externally void %s(%s) unnamed_addr" % (name, b", ".join(parameters))
        self._module.keep(name, heading + b" convergent noinline optnone {\n" + body + b"  ret void\n}\n")
        return name


class AllocatorState:
    """Gives a group the register allocator that it would meet in the whole file.

    LLVM's RegisterClassInfo remembers, from one function to the next, that a class of vector registers
    once had accumulator registers to spill into. After a kernel whose launch bounds allow those, later
    kernels are allocated differently. So a group gets a small function with the bounds of each kernel
    that precedes it in the file.
    """

    def __init__(self, module: Module) -> None:
        self._module = module
        self._bounds: dict[bytes, bytes] = {}
        self._first: dict[bytes, float] = {}  # Where each kind of bounds first occurs.
        for name in module.kernels:
            self._bounds[name] = b" ".join(BOUNDS.findall(module.attributes(name)))
            self._first.setdefault(self._bounds[name], module.entities[name].position)

    def stand_ins(self, roots: list[bytes]) -> list[bytes]:
        """Adds to the module what this group needs, and returns the names."""
        kernels = [(self._bounds[n], self._module.entities[n].position) for n in roots if n in self._bounds]
        return [
            self._add(bounds, first)
            for bounds, first in self._first.items()
            if any(other != bounds and first < position for other, position in kernels)
        ]

    def _add(self, bounds: bytes, position: float) -> bytes:
        name = b"@stand_in." + digests.of_bytes(bounds).encode()
        heading = b'define internal void %s(ptr addrspace(1) %%p) nounwind %s section "%s" {\n'
        text = heading % (name, bounds, SECTION)
        for number, kind in enumerate(TYPES):
            loop = b"  br label %start#\nstart#:\n" + LOOP.replace(b"TYPE", kind)
            text += loop.replace(b"#", b"%d" % number)
        self._module.keep(name, text + b"  ret void\n}\n", position - 0.5)
        return name


def _parameter_types(heading: bytes, name: bytes) -> list[bytes]:
    """The types of a function's parameters, with the attributes that say how each is passed."""
    listed = PARAMETERS.match(heading, heading.index(name) + len(name))
    assert listed
    types = (each.strip().rpartition(b" ")[0] for each in ARGUMENT.findall(listed[1]))
    return [re.sub(rb" (?:noundef|returned)\b", b"", kind) for kind in types if kind]


def _passed_on(text: bytes, heading: bytes) -> dict[bytes, Argument]:
    """The values that are a parameter, or a literal, read back from a variable that is set once."""
    known: dict[bytes, Argument] = {name: n for n, name in enumerate(PARAMETER.findall(heading))}
    stores = STORE.findall(text)
    counts = Counter(place for _, place in stores)
    held = {place: value for value, place in stores if counts[place] == 1}
    for name, place in LOAD.findall(text):
        value = held.get(place, b"")
        known[name] = value if LITERAL.fullmatch(value) else known.get(value)
    return known


def _span(argument: Argument, own: list[Span]) -> Span:
    if isinstance(argument, int):
        return own[argument] if argument < len(own) else None
    return None if argument is None else (argument, argument)


def _join(first: Span, second: Span) -> Span:
    if first == second:
        return first
    if first and second and all(map(INTEGER.fullmatch, first + second)):
        return min(first + second, key=int), max(first + second, key=int)
    return None
