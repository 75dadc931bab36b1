"""Reads the kernels of a code object from an offload bundle: AMD's format, which Hygon and MetaX follow."""

import re
from collections import Counter
from collections.abc import Iterator

import msgspec
import xxhash

from buildkit.base.elf import ALLOC, EXECUTE, FUNCTION, OBJECT, SYMTAB, WRITE, Elf, Malformed, fields
from buildkit.binary import occupancy
from buildkit.binary.pieces import Definition, Layout, Piece, closure_digest, stable_name
from buildkit.model.kernel import Kernel

_AMDGPU = 224
_METADATA_NOTES = {(b"AMDGPU", 32), (b"MetaX", 48)}
# An address is `s_getpc_b64`, then `s_add_u32` and `s_addc_u32` with its distance as literals; gfx12 puts a
# sign extension and waits in between. This matches the top byte of each word, a quarter of the code.
_ADDRESS = re.compile(rb"\xbe[\xbe\xbf]{0,4}(\x80).\xbf?(\x82)", re.DOTALL)
_GETPC_OPCODES = (0x1C, 0x1F, 0x47)
_LITERAL = 0xFF
_ENTRY_OFFSET = slice(16, 24)
# The file's id, and constants that the compiler made up: no program can tell one copy of them from two.
# What they hold is in the hash of each kernel that uses them.
_NOT_THE_PROGRAMS = re.compile(
    r"__hip_cuid_|\.(str|L)|__const\.|switch\.table\.|llvm\.|__unnamed_|constinit\b"
    r"|__(PRETTY_FUNCTION|FUNCTION|func)__\."
)


class _Metadata(msgspec.Struct, rename=lambda name: f".{name}"):
    name: str
    vgpr_count: int | None = None
    sgpr_count: int | None = None
    vgpr_spill_count: int | None = None
    sgpr_spill_count: int | None = None
    private_segment_fixed_size: int | None = None
    group_segment_fixed_size: int | None = None
    max_flat_workgroup_size: int = 1024
    wavefront_size: int = 64
    # MetaX's names.
    mtreg_count: int | None = None
    streg_count: int | None = None
    private_memory_size: int | None = None
    share_memory_size: int | None = None


def read(arch: str, elf: Elf) -> tuple[list[Kernel], list[Definition]]:
    """The kernels, and each copy of a variable, a constant or a function that was not inlined."""
    code = _Code(elf)
    by_name = {symbol.name: symbol.address for symbol in elf.symbols() if symbol.section}
    entries = list(_metadata(elf))
    described = {facts.name: (facts, raw) for facts, raw in entries}
    kernels = []
    for name in sorted({*described, *(name[:-3] for name in by_name if name.endswith(".kd"))}):
        if name not in by_name:
            raise Malformed(f"garbled: the {arch} code object lists kernel {name} but holds no code for it")
        facts, raw = described.get(name, (_Metadata(name), b""))
        descriptor = bytearray(code.layout.rest(by_name.get(f"{name}.kd", -1))[:64])
        del descriptor[_ENTRY_OFFSET]
        digest = xxhash.xxh3_64_hexdigest(code.digest(by_name[name]).encode() + descriptor + raw)
        kernels.append(_kernel(arch, digest, facts))
    others = list(_definitions(elf, code, {kernel.name for kernel in kernels}))
    for name, count in Counter(facts.name for facts, _ in entries).items():
        others += [Definition("kernel entry", stable_name(name), "")] * (count if count > 1 else 0)
    if not elf.of_type(SYMTAB):
        others.append(Definition("unread", "stripped code", _digest_of(elf, ".text", ".rodata", ".data")))
    elif not kernels and elf.machine != _AMDGPU:
        # It may hold kernels that are marked in a way that we do not know.
        text = (section.name for section in elf.sections if section.flags & EXECUTE)
        others.append(Definition("image", "functions", _digest_of(elf, *text)))
    return kernels, others


def _definitions(elf: Elf, code: "_Code", kernels: set[str]) -> Iterator[Definition]:
    exported = {(symbol.name, symbol.address) for symbol in elf.symbols(exported=True)}
    for name, kind, _, index, address, size in elf.symbols():
        if kind not in (OBJECT, FUNCTION) or not size or not 0 < index < len(elf.sections):
            continue
        flags = elf.at(index).flags
        if flags & ALLOC and name.removesuffix(".kd") not in kernels and not _NOT_THE_PROGRAMS.match(name):
            # The host can reach only what is exported.
            digest = f"{code.digest(address)} {(name, address) in exported}"
            if kind == FUNCTION:
                yield Definition("function", stable_name(name), digest)
            else:
                yield Definition("variable" if flags & WRITE else "constant", stable_name(name), digest)


def _digest_of(elf: Elf, *names: str) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(elf.content(s) for s in elf.sections if s.name in names))


def _kernel(arch: str, code: str, facts: _Metadata) -> Kernel:
    def either(amd: int | None, metax: int | None) -> int | None:
        return metax if amd is None else amd

    usage = facts.vgpr_count or 0, facts.sgpr_count or 0, facts.group_segment_fixed_size or 0
    return Kernel(
        arch,
        facts.name,
        code,
        registers=either(facts.vgpr_count, facts.mtreg_count),
        scalar_registers=either(facts.sgpr_count, facts.streg_count),
        spills=facts.vgpr_spill_count,
        scalar_spills=facts.sgpr_spill_count,
        scratch=either(facts.private_segment_fixed_size, facts.private_memory_size),
        lds=either(facts.group_segment_fixed_size, facts.share_memory_size),
        occupancy=occupancy.of_amd(arch, *usage, facts.max_flat_workgroup_size, facts.wavefront_size),
    )


def _metadata(elf: Elf) -> Iterator[tuple[_Metadata, bytes]]:
    """Each kernel's metadata, also as bytes. An object that was linked from several has a note for each."""
    decode = msgspec.msgpack.decode
    try:
        for owner, kind, note in elf.notes():
            if (owner, kind) not in _METADATA_NOTES:
                continue
            for key, value in decode(note, type=dict[str, msgspec.Raw]).items():
                for raw in decode(value, type=list[msgspec.Raw]) if key.endswith(".kernels") else ():
                    yield decode(raw, type=_Metadata), bytes(raw)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Malformed(f"garbled kernel metadata: {error}") from None


class _Code:
    def __init__(self, elf: Elf) -> None:
        addresses: list[tuple[int, int, int]] = []
        self._shared = b""
        for section in elf.sections:
            if section.flags & EXECUTE and elf.machine == _AMDGPU:
                addresses += _addresses(elf.content(section), section.address)
            elif section.name in (".rodata", ".data") and elf.machine != _AMDGPU:
                # In an unknown instruction set, any kernel may use any constant.
                self._shared += xxhash.xxh3_64_digest(elf.content(section))
        # Whether a string literal keeps a symbol depends on how the linker splits its work.
        named = (symbol for symbol in elf.symbols() if not symbol.name.startswith(".str"))
        self.layout = Layout(elf, named, (target for _, _, target in addresses))
        self._uses: dict[int, list[tuple[int, int, int]]] = {}
        for use in addresses:
            if self.layout.section_at(use[0]):
                self._uses.setdefault(self.layout.start_of(use[0]), []).append(use)
        self._pieces: dict[int, Piece] = {}

    def digest(self, address: int) -> str:
        if not self.layout.section_at(address):
            raise Malformed("garbled: a symbol lies outside every section")
        return closure_digest(address, self._piece) + self._shared.hex()

    def _piece(self, start: int) -> Piece:
        # Not functools.cache, whose cycle would keep the whole library mapped.
        if start not in self._pieces:
            self._pieces[start] = self._read_piece(start)
        return self._pieces[start]

    def _read_piece(self, start: int) -> Piece:
        layout = self.layout
        section = layout.section_at(start)
        assert section
        if not section.flags & EXECUTE:
            piece = layout.data(start)
            # A variable is known by its name; a constant, like a function, by what it holds.
            return piece if section.flags & WRITE else piece._replace(name="")
        content, links = layout.rest(start)[: layout.size(start)], []
        if start in self._uses:
            content = memoryview(bytearray(content))
            for low, high, target in self._uses[start]:
                for literal in (low, high):
                    if literal and literal - start + 4 <= len(content):
                        content[literal - start : literal - start + 4] = bytes(4)
                links.append(layout.link(low - start, target))
        return Piece("", xxhash.xxh3_128_digest(content), links)


def _addresses(text: memoryview, base: int) -> Iterator[tuple[int, int, int]]:
    """Where the low and the high half (0 if it is no literal) of each address stand, and its target."""
    code = bytes(text)
    for match in _ADDRESS.finditer(code[3::4]):
        add, carry = 4 * match.start(1), 4 * match.start(2)
        for getpc in range(add - 4, 4 * match.start() - 1, -4):
            register = code[getpc + 2] & 0x7F
            is_getpc = code[getpc + 3] == 0xBE and code[getpc + 1] in _GETPC_OPCODES and not code[getpc]
            if is_getpc and (code[add], code[add + 1]) == (register, _LITERAL):
                (distance,) = fields("<i", text, add + 4)
                high = base + carry + 4 if code[carry + 1] == _LITERAL else 0
                yield base + add + 4, high, base + getpc + 4 + distance
                break
