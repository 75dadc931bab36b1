"""A device kernel, as read from a binary."""

from msgspec import Struct


class Kernel(Struct, frozen=True, omit_defaults=True):
    """A kernel and its resources. A figure is None where the binary does not state it.

    `code` hashes the kernel's instructions, descriptor, callees and constants, wherever they lie.
    """

    arch: str
    name: str
    code: str
    registers: int | None = None
    scalar_registers: int | None = None
    spills: int | None = None
    scalar_spills: int | None = None
    scratch: int | None = None
    lds: int | None = None
    # The waves that a SIMD can hold of it, by its registers and, where its largest block is known, its LDS.
    occupancy: int | None = None


class Figures(Struct, frozen=True):
    code: str
    registers: int | None
    scalar_registers: int | None
    spills: int | None
    scalar_spills: int | None
    scratch: int | None
    lds: int | None
    occupancy: int | None


class ChangedKernel(Struct, frozen=True):
    target: str
    arch: str
    name: str
    symbol: str
    before: Figures | None
    after: Figures | None


class Listing(Struct, frozen=True):
    name: str
    arch: str
    # The instructions; or against an earlier build, their unified diff.
    text: str
