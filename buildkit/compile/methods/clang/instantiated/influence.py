"""Whether what a source declares after its opening could change a template that the opening has used.

A plain compile instantiates those templates last. They can then find a later overload, specialisation
or definition. Whatever is not known here to be out of their reach counts as within it.
"""

import os
import re

from buildkit.compile.methods.clang.instantiated import declarations
from buildkit.compile.methods.clang.instantiated.declarations import Declaration
from buildkit.compile.methods.clang.instantiated.later_classes import Conversion, LaterClasses
from buildkit.compile.methods.clang.instantiated.libraries import Names

# A template has looked these up where it was written, or not at all.
ALIASES = {b"Typedef", b"TypeAlias", b"TypeAliasTemplate", b"Concept", b"NamespaceAlias", b"UsingDirective"}
INERT = {b"Using", b"UsingEnum", b"StaticAssert", b"Empty", b"FileScopeAsm", b"Decomposition", b"Binding"}
INERT |= {b"ExplicitInstantiation"}  # Only its spelling, which clang lists from 23 on.
NOT_OVERLOADED = {b"CXXRecord", b"Enum", b"Var", b"ClassTemplate", b"VarTemplate"}
NAMESPACE_TRAITS = {b"referenced", b"inline", b"nested"}
FUNCTIONS = (b"Function", b"CXXDeductionGuide")
# <assert.h> is meant to be included again, and declares these each time.
OF_ASSERT = {b"__assert", b"__assert_fail", b"__assert_perror_fail"}
EVALUATED = {b"constexpr", b"consteval"}
OPERATOR = re.compile(rb"operator\b")
# Neither operand of these can be a list in braces, which could become any class.
OF_EXPRESSIONS = re.compile(rb"operator(?:[-+*/%^&|<>,]|[<>=!]=|<<|>>|\+\+|--|&&|\|\||<=>)")
CLASS_NAME = re.compile(rb" (?:struct|class|union) (\w+)")
USED_FUNCTION = re.compile(rb"Function\w* 0x\w+ '([^']*)'")


class WithinReach(Exception):
    """The name of a declaration."""


class Influence:
    def __init__(self, dump: bytes, names: Names) -> None:
        self._dump, self._names = dump, names
        self._unit = declarations.read(dump)
        # What no library has declared before, by its address.
        self._later: dict[bytes | None, Declaration] = {}
        for each in self._unit.descendants():
            if not each.previous or each.previous in self._later:
                self._later[each.address] = each
        # The namespaces that only later code has, so that no type of a library leads to them.
        self._new: set[bytes] = set()
        self._classes = LaterClasses(dump, self._later, names)
        self._conversions: set[Conversion] = set()

    def conversions_to_rule_out(self) -> list[Conversion]:
        """Only the compiler can tell these. Raises WithinReach if ruling them out would not be enough."""
        self._scope(self._unit, b"::", is_new=False)
        listed = {each.address for each in self._unit.descendants()}
        for each in self._unit.descendants():
            if each.previous and each.previous not in listed and self._may_define_a_library_s(each):
                raise WithinReach(os.fsdecode(_name(each)))
            if each.kind in (b"CXXRecord", b"ClassTemplatePartialSpecialization"):
                self._friends(each)
        # A range converts to any class that says it is a pair.
        if self._conversions and any(_name(each) == b"tuple_size" for each in self._later.values()):
            raise WithinReach("tuple_size")
        return sorted(self._conversions)

    def new_templates(self) -> set[bytes]:
        """The names of later templates, if the libraries have no such word."""
        kinds = (b"ClassTemplate", b"FunctionTemplate", b"VarTemplate")
        return {_name(each) for each in self._later.values() if each.kind in kinds} - self._names.words

    def _may_define_a_library_s(self, each: Declaration) -> bool:
        """For what was declared before. A friend, or one with C linkage, can do that from any namespace."""
        if each.kind == b"Function":
            return _name(each) not in OF_ASSERT and not declarations.is_specialisation(self._dump, each)
        return each.kind == b"Var" and not each.parent

    def _friends(self, record: Declaration) -> None:
        """In a template, a friend defines a library's function only once some body uses the class."""
        itself = re.compile(rb"(?:const )?(?:\w+::)*%s(?:<[^<>]*>)?[ &]*" % _name(record))
        for friend in record.of_kind(b"Friend"):
            for each in (each for each in friend.descendants() if each.kind == b"Function"):
                is_needed_early = b"auto" in each.type or not EVALUATED.isdisjoint(each.words)
                is_its_own = any(itself.fullmatch(taken.type) for taken in each.of_kind(b"ParmVar"))
                if is_needed_early and not is_its_own and self._names.mention(_name(each)):
                    raise WithinReach(os.fsdecode(_name(each)))

    def _scope(self, scope: Declaration, path: bytes, *, is_new: bool) -> None:
        templates: set[bytes] = set()
        for each in scope.children:
            if each.kind == b"Namespace":
                is_first = not each.previous and b"inline" not in each.words
                if is_new or is_first or each.previous in self._new:
                    self._new.add(each.address)
                inner = path + b"".join(word + b"::" for word in each.words if word not in NAMESPACE_TRAITS)
                self._scope(each, inner, is_new=each.address in self._new)
            elif each.kind == b"LinkageSpec":
                self._scope(each, path, is_new=is_new)
            else:
                name = _name(each)
                # A structured binding looks for this one, and does without it in silence.
                is_sought = (each.kind, name) == (b"ClassTemplate", b"tuple_size") and path.startswith(
                    b"::std::"
                )
                if is_sought and not each.previous:
                    raise WithinReach("tuple_size")
                if not (is_new or self._is_out_of_reach(each, name, templates)):
                    raise WithinReach(os.fsdecode(name or each.kind))
                if each.kind == b"CXXRecord" and b"definition" in each.words:
                    self._classes.add(name, path, each)
                elif each.kind in (b"ClassTemplate", b"VarTemplate"):
                    templates.add(name)

    def _is_out_of_reach(self, each: Declaration, name: bytes, templates: set[bytes]) -> bool:
        """`templates` are those that later code has declared in this scope."""
        if each.kind == b"UsingShadow":
            used = USED_FUNCTION.search(each.line)
            return not (used and self._names.call(used[1]))
        if each.kind in ALIASES | INERT or (each.words[:1] == [b"implicit"] and name != b"implicit"):
            return True
        owner = self._later.get(each.parent)
        if owner and (owner.kind != b"Namespace" or owner.address in self._new):
            return True
        if b"Specialization" in each.kind:
            return (
                not self._names.mention(name)
                or (name in templates and not each.parent)
                or self._is_for_later_type(each)
            )
        is_first = each.previous in self._later or not (each.previous or each.parent)
        if each.kind in NOT_OVERLOADED:
            return is_first
        function = next(iter(each.of_kind(*FUNCTIONS)), each) if each.kind == b"FunctionTemplate" else each
        if function.kind == b"CXXDeductionGuide":
            return not self._names.mention(name)
        if function.kind != b"Function":
            return False
        if name in OF_ASSERT or not self._names.call(name):
            return True
        return self._needs_later_class(function, name) if is_first else self._is_for_later_type(each)

    def _is_for_later_type(self, specialisation: Declaration) -> bool:
        return not self._later.keys().isdisjoint(declarations.type_arguments(self._dump, specialisation))

    def _needs_later_class(self, function: Declaration, name: bytes) -> bool:
        """Whether it can be called only with an object that no library can make."""
        parameters = [each.type for each in function.of_kind(b"ParmVar")]
        found = [sources for each in parameters if (sources := self._classes.made_from(each)) is not None]
        is_enough = OF_EXPRESSIONS.fullmatch(name) or len(found) == len(parameters)
        if b"..." in function.type or not parameters:  # With no argument, no lookup by arguments.
            return b"..." not in function.type
        if not (found and is_enough) or self._names.convert_to_any_type:
            return False
        self._conversions.update(*found)
        return True


def _name(each: Declaration) -> bytes:
    if each.kind in (b"ClassTemplate", b"VarTemplate", b"FunctionTemplate"):
        inner = each.of_kind(b"CXXRecord", b"Var", *FUNCTIONS)
        return _name(inner[0]) if inner else b""
    if each.kind == b"CXXRecord" or each.kind.startswith(b"ClassTemplate"):
        found = CLASS_NAME.search(each.line)
        return found[1] if found else b""
    operator = next((n for n, word in enumerate(each.words) if OPERATOR.match(word)), -1)
    name = b" ".join(each.words[operator:])
    return name.removesuffix(b">") if each.kind == b"CXXDeductionGuide" else name
