"""Gives a group of kernels the register allocator that it would meet in the whole file.

LLVM's RegisterClassInfo remembers, from one function to the next, that a class of vector registers
once had accumulator registers to spill into. After a kernel whose launch bounds allow those, later
kernels are allocated differently. So a group gets a small function with the bounds of each kernel
that precedes it in the file. These stand-ins lie in a section that the linker drops.
"""

import re

from buildkit.base import digests
from buildkit.compile.methods.kernel_groups.ir import Module

SECTION = b".text.stand_in"
BOUNDS = re.compile(
    rb'"(?:amdgpu-(?:flat-work-group-size|waves-per-eu|num-vgpr)|target-(?:cpu|features))"="[^"]*"'
)
# The classes that nearly every kernel uses. A loop makes copies in each, for the coalescer to join.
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


class AllocatorState:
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
        text = b'define internal void %s(ptr addrspace(1) %%p) nounwind %s section "%s" {\n' % (
            name,
            bounds,
            SECTION,
        )
        for number, kind in enumerate(TYPES):
            loop = b"  br label %start#\nstart#:\n" + LOOP.replace(b"TYPE", kind)
            text += loop.replace(b"#", b"%d" % number)
        self._module.keep(name, text + b"  ret void\n}\n", position - 0.5)
        return name
