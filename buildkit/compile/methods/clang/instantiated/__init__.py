"""A precompiled opening in which the libraries' templates are instantiated already, and the sources that may use it.

With torch, those templates are two thirds of a front end's work. A plain compile instantiates them
after the whole source, so each pass first parses the source, and checks that nothing in it could change them.
"""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from buildkit.base import digests, files
from buildkit.compile.methods.api import Declined, Task
from buildkit.compile.methods.clang.instantiated import extern_templates, libraries, macros, outline
from buildkit.compile.methods.clang.instantiated.influence import Influence, WithinReach
from buildkit.compile.methods.clang.instantiated.later_classes import Conversion
from buildkit.compile.methods.precompiled import headers
from buildkit.compile.paths import is_inside
from buildkit.compile.processes import Reader

LONGEST_DUMP = 200 << 20  # Bytes.

LISTING = ["-ast-dump", "-Wfatal-errors", "-fno-caret-diagnostics", *extern_templates.OPTIONS]
# The stop spares it the source's own instantiations. What comes before shows that each sign can be seen.
ENDING = b"""

#if __INCLUDE_LEVEL__ == 0
#line 1 "%s"
#pragma clang diagnostic ignored "-Weverything"
template <class> void buildkit_template();
extern template void buildkit_template<int>();
inline float buildkit_end(float buildkit_value) { return buildkit_value * buildkit_value; }
struct buildkit_any { template <class buildkit_type> buildkit_any(buildkit_type&&); };
template <class buildkit_type> buildkit_type&& buildkit_make();
%s
static_assert(true, "");
#error buildkit stops here
#endif
"""
# It is ambiguous if the type converts to the class, on the host or the device.
NO_CONVERSION = b"""char buildkit_take_NUMBER(buildkit_any) __attribute__((BUILDKIT_BOTH));
char buildkit_take_NUMBER(CLASS) __attribute__((BUILDKIT_BOTH));
__attribute__((BUILDKIT_BOTH)) inline int buildkit_try_NUMBER() {
  return sizeof(buildkit_take_NUMBER(static_cast<TYPE>(buildkit_make<TYPE>())));
}
"""
# Old releases of clang apply these to what they instantiate meanwhile.
STRICT_ARITHMETIC = (b" AllowFEnvAccess=", b"RoundingMode=", b"ExceptionMode=")

# Parses the source with a text added to its end and these options, and returns the messages.
Parse = Callable[[bytes, list[str], Reader], bytes]


class Verdict(NamedTuple):
    obstacle: str = ""
    # What the compiler was asked to rule out. The next check starts with these, and so parses only once.
    conversions: Sequence[Conversion] = ()
    # The source has an error, which is also a plain compile's first.
    is_faulty: bool = False


def outline_of(task: Task, header: headers.Header, paths: list[str]) -> str:
    """A verdict stands for as long as this digest of the files after the opening does."""
    own = [path for path in paths if is_inside(path, task.command.work_dir)]
    others = [files.read(path) for path in paths if path not in own]
    opening = macros.Macros(*libraries.load(header.path + libraries.MACROS_SUFFIX))
    outlined = outline.digest(list(map(files.read, own)), others, opening)
    return digests.of_values(header.path, outlined, *map(digests.of_bytes, others))


def judge(
    header: headers.Header,
    parse: Parse,
    preprocess: Callable[[], bytes],
    conversions: list[Conversion],
    *,
    is_hip: bool,
) -> Verdict:
    """`preprocess` gives the whole source, with its opening."""
    names = libraries.Names(*libraries.load(header.path + libraries.SUFFIX))
    for _ in range(2):
        blocks: list[bytes] = []
        try:
            tests = _tests_of(conversions).replace(b"BUILDKIT_BOTH", b"host, device" * is_hip)
            ending = ENDING % (extern_templates.OURS, tests)
            stderr = parse(ending, LISTING, functools.partial(_collect, blocks))
            dump = b"".join(blocks)
            influence = Influence(dump, names)
            needed = influence.conversions_to_rule_out()
        except WithinReach as name:
            return Verdict(f"they could use {name}, which comes later")
        except Declined as reason:
            return Verdict(str(reason))
        is_whole = b" buildkit_end '" in dump
        if b"after instantiation" in stderr:
            return Verdict("one of them is specialised later")
        if is_whole != extern_templates.are_shown(stderr) or not extern_templates.are_all_of(
            influence.new_templates(), stderr, preprocess, names.extern_templates
        ):
            return Verdict("an `extern template` may name one of them")
        if any(sign in dump for sign in STRICT_ARITHMETIC):
            return Verdict("a pragma sets the floating-point environment")
        if not is_whole:
            return Verdict(is_faulty=True)
        if not needed or (needed == conversions and b"buildkit stops here" in stderr):
            return Verdict(conversions=needed)
        if needed == conversions:
            break
        conversions = needed
    return Verdict("they could use a later function, by converting an argument to a later class")


def _collect(blocks: list[bytes], stream: Iterator[bytes]) -> None:
    size = 0
    for block in stream:
        blocks.append(block)
        if (size := size + len(block)) > LONGEST_DUMP:
            raise Declined("the source is too long to check")


def _tests_of(conversions: list[Conversion]) -> bytes:
    return b"".join(
        NO_CONVERSION.replace(b"NUMBER", b"%d" % number)
        .replace(b"CLASS", os.fsencode(target))
        .replace(b"TYPE", os.fsencode(source))
        for number, (source, target) in enumerate(conversions)
    )
