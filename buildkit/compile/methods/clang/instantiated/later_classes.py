"""The classes that are defined after an opening, and what a library's template could make one from."""

import os
import re
from collections import Counter

from buildkit.compile.methods.clang.instantiated import declarations
from buildkit.compile.methods.clang.instantiated.declarations import Declaration
from buildkit.compile.methods.clang.instantiated.libraries import Names
from buildkit.compile.methods.clang.instantiated.macros import WORD

CLASS_PARAMETER = re.compile(rb"(?:const )?(?:\w+::)*(\w+)(?: ?&&?)?")
KEYWORDS_OF_TYPES = {b"const", b"volatile", b"void", b"bool", b"char", b"short", b"int", b"long", b"signed"}
KEYWORDS_OF_TYPES |= {b"unsigned", b"float", b"double", b"_Float16", b"__fp16", b"__bf16", b"__int128"}

# A type, and a later class to which it must not convert.
Conversion = tuple[str, str]


class LaterClasses:
    def __init__(self, dump: bytes, later: dict[bytes | None, Declaration], names: Names) -> None:
        """`later` is all that no library has declared, by its address."""
        self._dump, self._later, self._names = dump, later, names
        self._classes: dict[bytes, tuple[bytes, Declaration]] = {}
        kinds = (b"CXXRecord", b"Enum", b"Typedef", b"TypeAlias", b"TemplateTypeParm")
        types = (
            each for each in self._later.values() if each.kind in kinds and b"implicit" not in each.words
        )
        self._type_names = Counter(word for each in types for word in each.words)

    def add(self, name: bytes, namespace: bytes, record: Declaration) -> None:
        self._classes[name] = namespace + name, record

    def made_from(self, parameter: bytes) -> list[Conversion] | None:
        """What its constructors take, if it is a later class and they are all known."""
        spelled = CLASS_PARAMETER.fullmatch(parameter)
        name = spelled[1] if spelled else b""
        if name not in self._classes or self._names.mention(name) or self._type_names[name] != 1:
            return None
        path, record = self._classes[name]
        templated = (each for template in record.of_kind(b"FunctionTemplate") for each in template.children)
        if record.of_kind(b"Using") or any(each.kind == b"CXXConstructor" for each in templated):
            return None
        if b"-EnableIfAttr " in declarations.lines_under(self._dump, record):  # It depends on a value.
            return None
        found = []
        # A definition outside the class may add default arguments.
        members = [
            *record.children,
            *(each for each in self._later.values() if each.parent == record.address),
        ]
        for constructor in (each for each in members if each.kind == b"CXXConstructor"):
            parameters = constructor.of_kind(b"ParmVar")
            if b"..." in constructor.type:
                return None
            if parameters and all(b" cinit" in each.line for each in parameters[1:]):
                source = CLASS_PARAMETER.fullmatch(parameters[0].type)
                if source and source[1] == name:
                    continue
                if not self._means_the_same_outside(parameters[0].type, name):
                    return None
                found.append((os.fsdecode(parameters[0].type), os.fsdecode(path)))
        return found

    def _means_the_same_outside(self, spelling: bytes, name: bytes) -> bool:
        """Clang spells a type as it is written in the class of that name. We ask about it at global scope."""
        path, record = self._classes[name]
        words = set(WORD.findall(spelling)) - KEYWORDS_OF_TYPES - {name}
        return not words or (
            path == b"::" + name
            and not declarations.has_base(self._dump, record)
            and all(words.isdisjoint(each.words) for each in record.descendants())
        )
