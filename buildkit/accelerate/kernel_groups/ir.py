"""A module of textual LLVM IR as entities that refer to each other, from which parts can be cut."""

import math
import re
from array import array
from collections.abc import Iterable
from typing import NamedTuple

import xxhash

from buildkit.shim.task import Declined

# Strings are tokens too, so that nothing inside one is taken for a reference.
# Each branch starts with a literal, which makes the search six times faster.
TOKEN = re.compile(
    rb'(!\d+|#\d+|@(?:[-\w.$]+|"[^"]*")|\$(?:[-\w.$]+|"[^"]*")|%(?:[A-Za-z_.$][-\w.$]*|"[^"]*")|"[^"]*")'
)
NAME = re.compile(rb'(?:attributes |(?:define|declare) [^@\n]*)?([!#@$%](?:[-\w.$]+|"[^"]*"))')
# Numbered in the order of the whole file, and without effect on the code.
ANONYMOUS = re.compile(rb"[!#%]|@\d|@\.str(?:\.\d+)?$")
COMMON = re.compile(rb"target |![a-z]|%\d")
# Lists of the whole file's debug entries, and checksums: with them, any edit would change every group.
WHOLE_FILE = re.compile(
    rb', (?:(?:enums|retainedTypes|globals|imports): !\d+|checksumkind: \w+, checksum: "\w+")'
)
DEBUG_VARIABLE = re.compile(rb", !dbg (!\d+)")
SOURCE_LOCATION = re.compile(rb", !srcloc !\d+$", re.MULTILINE)
USED = re.compile(
    rb'(@llvm(?:\.compiler)?\.used = .*? global )\[(\d+) x (.*?)\] \[(.*)\], section "llvm.metadata"'
)
INDIRECT_CALL = re.compile(rb" %[-\w.]+\(")
ESCAPE = re.compile(rb"\\([0-9A-F]{2}|\\)")
WORTH_REMEMBERING = 2000  # Bytes of text.

# The last four fields of an entity, by a digest of its text.
Reading = tuple[bytes, list[bytes], bool, bool]
Readings = dict[bytes, Reading]


class Entity(NamedTuple):
    position: float
    text: bytes
    shape: bytes  # A digest of the text, with each token known only by where it first occurs.
    tokens: list[bytes]
    calls_through_a_pointer: bool
    has_asm: bool

    @property
    def heading(self) -> bytes:
        return self.text[: self.text.find(b"\n")]


class UsedList(NamedTuple):
    start: bytes
    kind: bytes
    members: dict[bytes, bytes]  # Each one's name and its text.


class Module:
    def __init__(self, blocks: Iterable[bytes], known: Readings) -> None:
        """Takes the text in blocks of any size, so that it can be read while the compiler writes it.

        `known` are the `readings` of an earlier compile, most of which an edit leaves as they were.
        """
        self.readings: Readings = {}
        self._known = known
        self.entities: dict[bytes, Entity] = {}
        self.used: set[bytes] = set()  # What must be kept although nothing refers to it.
        self.emptied: set[bytes] = set()
        self._common: list[bytes] = []
        self._used_lists: list[UsedList] = []
        text = b""
        for block in blocks:
            text, start = text + block, 0
            while True:
                ending = b"\n}\n" if text.startswith(b"define ", start) else b"\n"
                end = text.find(ending, start)
                if end < 0:
                    break
                self._add(len(self.entities), text[start : end + len(ending)])
                start = end + len(ending)
            text = text[start:]
        for name, entity in self.entities.items():
            if name.startswith(b"@") and b"$" + name[1:] in self.entities:
                entity.tokens.append(b"$" + name[1:])  # A bare `comdat` names its owner.
        defined = ((name, each) for name, each in self.entities.items() if each.text.startswith(b"define "))
        self.kernels = [name for name, entity in defined if b" amdgpu_kernel " in entity.heading]
        if any(name.startswith(b"@") for name in self.reach(self._common)):
            raise Declined("named metadata refers to a kernel or a variable")

    def _add(self, position: float, text: bytes) -> None:
        if text.startswith((b"\n", b";", b"source_filename ")):
            return
        if used := USED.match(text):
            listed = used[4].split(b", ")
            members = {b"@" + each.partition(b"@")[2].partition(b" ")[0]: each for each in listed}
            if len(members) != int(used[2]):
                raise Declined("the list of used symbols has an unknown form")
            self.used.update(members)
            self._used_lists.append(UsedList(used[1], used[3], members))
            return
        if COMMON.match(text):
            name = b"common %d" % len(self._common)
            self._common.append(name)
        elif (match := NAME.match(text)) and b" = appending " not in text[:200]:
            name = match[1]
        else:
            raise Declined(f"the device code holds `{text[:40].decode(errors='replace').strip()}`")
        if b"!srcloc" in text:  # An offset into the source, which any edit above it shifts.
            text = SOURCE_LOCATION.sub(b"", text)
        if text.startswith(b"!") and (b"!DICompileUnit(" in text or b"!DIFile(" in text):
            text = WHOLE_FILE.sub(b"", text)
        if len(text) < WORTH_REMEMBERING:
            shape, tokens, *traits = _read(text)
        else:
            key = xxhash.xxh3_128_digest(text)
            shape, tokens, *traits = self.readings[key] = self._known.get(key) or _read(text)
        self.entities[name] = Entity(position, text, shape, list(tokens), *traits)

    def attributes(self, name: bytes) -> bytes:
        groups = re.findall(rb" (#\d+)", self.entities[name].heading)
        return b"".join(self.entities[group].text for group in groups)

    def keep(self, name: bytes, text: bytes, position: float = math.inf) -> None:
        """Adds a function that the optimiser must not drop."""
        self._add(position, text)
        if not self._used_lists:
            self._used_lists.append(UsedList(b"@llvm.compiler.used = appending global ", b"ptr", {}))
        self._used_lists[0].members[name] = b"ptr " + name

    def empty(self, kernel: bytes) -> None:
        """Removes a kernel's body."""
        entity = self.entities[kernel]
        self._add(entity.position, entity.heading + b"\n  ret void\n}\n")
        if b"$" + kernel[1:] in self.entities:
            self.entities[kernel].tokens.append(b"$" + kernel[1:])
        self.emptied.add(kernel)

    def reach(self, roots: Iterable[bytes], prefix: bytes = b"") -> list[bytes]:
        """The roots and all that they refer to, in the order met, through names that start with `prefix`."""
        found = list(dict.fromkeys(roots))
        seen = set(found)
        for name in found:
            for token in self.entities[name].tokens:
                if token not in seen and token.startswith(prefix) and token in self.entities:
                    seen.add(token)
                    found.append(token)
        return found

    def identity(self, roots: list[bytes]) -> str:
        """A digest that is equal for two parts only if they differ in nothing but the numbers of anonymous entities."""
        names = self.reach([*self._common, *roots])
        stable = {name: b"\1%d" % number for number, name in enumerate(names) if ANONYMOUS.match(name)}
        hasher = xxhash.xxh3_128()
        for name in names:
            entity = self.entities[name]
            hasher.update(entity.shape + b"\0".join([stable.get(token, token) for token in entity.tokens]))
        # Passes visit definitions in the order of the file.
        defined = [name for name in self._in_order(names) if name.startswith(b"@")]
        defined = [name for name in defined if not self.entities[name].text.startswith(b"declare ")]
        hasher.update(b"\0".join([stable.get(name, name) for name in defined]) + self._used_text(names))
        return hasher.hexdigest()

    def cut(self, roots: list[bytes]) -> bytes:
        """A module of the roots and all that they need."""
        names = self._in_order(self.reach([*self._common, *roots]))
        text = b"".join(self.entities[name].text for name in names) + self._used_text(names)
        variables = (self.entities[name].text for name in names if name.startswith(b"@"))
        described = [node for each in variables if each[:1] == b"@" for node in DEBUG_VARIABLE.findall(each)]
        if described:
            listing = b"globals: !{%s}, " % b", ".join(described)
            text = text.replace(b"!DICompileUnit(", b"!DICompileUnit(" + listing, 1)
        # Before LLVM 18, unnamed globals must be numbered without gaps.
        unnamed = [name for name in names if name.startswith(b"@") and name[1:].isdigit()]
        if numbers := {name: b"@%d" % number for number, name in enumerate(unnamed)}:
            return TOKEN.sub(lambda token: numbers.get(token[0], token[0]), text)
        return text

    def _in_order(self, names: list[bytes]) -> list[bytes]:
        return sorted(names, key=lambda name: (self.entities[name].position, name))

    def _used_text(self, names: list[bytes]) -> bytes:
        text, present = b"", set(names)
        for start, kind, members in self._used_lists:
            if kept := [member for name, member in sorted(members.items()) if name in present]:
                listed = b", ".join(kept)
                text += b'%s[%d x %s] [%s], section "llvm.metadata"\n' % (start, len(kept), kind, listed)
        return text


def symbol_of(name: bytes) -> str:
    return unescaped(name[1:].strip(b'"')).decode()


def unescaped(text: bytes) -> bytes:
    """A string of IR, in which a backslash and two digits stand for a byte."""
    return ESCAPE.sub(
        lambda escape: bytes.fromhex(escape[1].decode()) if len(escape[1]) == 2 else b"\\", text
    )


def _read(text: bytes) -> Reading:
    parts = TOKEN.split(text)
    numbers = {token: number for number, token in enumerate(dict.fromkeys(parts[1::2]))}
    shape = xxhash.xxh3_128(b"\0".join(parts[::2]))
    shape.update(array("I", map(numbers.__getitem__, parts[1::2])).tobytes())
    is_function = text.startswith(b"define")
    is_indirect = is_function and bool(INDIRECT_CALL.search(text))
    return shape.digest(), list(numbers), is_indirect, is_function and b" asm " in text
