"""Whether the pragmas in a preprocessed opening leave any state behind, which a precompiled header may lose."""

import re
from collections import Counter

PRAGMA = re.compile(rb"^[ \t]*#[ \t]*pragma[ \t]+(.*)", re.MULTILINE)
# They bear on one statement, or on messages alone.
PASSING = re.compile(
    rb"(no)?unroll|clang loop|GCC (unroll|ivdep|novector|system_header|warning)|(GCC|clang) diagnostic|once|message"
    rb"|omp (parallel|for|simd|atomic|critical|barrier|single|master|task|section|flush|ordered|scan)"
    rb"|nv_|diag_|hd_warning|warning|(end)?region|(push|pop)_macro|clang (deprecated|final|system_header)"
)
# At the start of a function's block, these end with it.
FLOATING_POINT = re.compile(rb"clang fp|STDC F(P_CONTRACT|ENV_)|float_control")
BLOCK_START = re.compile(rb"(?:\)[\w\s]*|[;{}]\s*)\{(?:\s*#.*)*\s*\Z")
# What opens each stack, what closes it, and what may change the state in between.
STACKS = [
    (rb"pack ?\( ?push", rb"pack ?\( ?pop ?\)", rb"pack ?\( ?\d* ?\)"),
    (rb"GCC visibility push", rb"GCC visibility pop", None),
    (rb"GCC push_options", rb"GCC pop_options", rb"GCC (target|optimize)"),
    (rb"clang attribute (\w+\.)?push", rb"clang attribute (\w+\.)?pop", rb"clang attribute"),
    (rb"clang force_cuda_host_device begin", rb"clang force_cuda_host_device end", None),
]
MACRO_STACK = re.compile(rb'(push|pop)_macro\s*\(\s*\\?"(\w+)')


def unpopped(texts: list[bytes]) -> set[str]:
    """The macros that one of these files pushes, and may leave for another to pop."""
    return {name.decode() for text in texts for name in +_balance(text)}


def unpushed(text: bytes) -> set[str]:
    return {name.decode() for name in -_balance(text)}


def _balance(text: bytes) -> Counter[bytes]:
    counts: Counter[bytes] = Counter()
    for action, name in MACRO_STACK.findall(text) if b"_macro" in text else ():
        counts[name] += 1 if action == b"push" else -1
    return counts


def lasting(preprocessed: bytes) -> str | None:
    """The first pragma that is unknown or never undone."""
    depths: Counter[bytes] = Counter()
    opened: dict[bytes, bytes] = {}
    for match in PRAGMA.finditer(preprocessed):
        pragma = b" ".join(match[1].split())
        before = preprocessed[max(match.start() - 400, 0) : match.start()]
        if PASSING.match(pragma) or (FLOATING_POINT.match(pragma) and BLOCK_START.search(before)):
            continue
        for push, pop, inside in STACKS:
            if re.match(push, pragma):
                depths[push] += 1
                opened[push] = pragma
                break
            if depths[push] and re.match(pop, pragma):
                depths[push] -= 1
                break
            if depths[push] and inside and re.match(inside, pragma):
                break
        else:
            return pragma.decode(errors="replace")
    return next((opened[push].decode(errors="replace") for push in +depths), None)
