"""Leaves out of a draft the kernel instances that it does not need.

Each kernel's body is put under an `if constexpr` on the instance's `__PRETTY_FUNCTION__`, so the compiler
instantiates only the wanted bodies. Any other instance stays as an empty kernel of its name and parameters.
The host's code is therefore whole, and a launch of an empty one shows in the profiler.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from buildkit.accelerate.draft import cpp_text
from buildkit.base import digests
from buildkit.shim.receipt import Part
from buildkit.shim.task import Declined, Task

_NO_CODE = b"|".join([cpp_text.COMMENT, cpp_text.LITERAL, rb"^[ \t]*" + cpp_text.DIRECTIVE])
_KEYWORD = re.compile(_NO_CODE + rb"|(?P<keyword>\b__global__\b)", re.MULTILINE)
_PUNCTUATION = re.compile(_NO_CODE + rb"|[(){};]", re.MULTILINE)
_PREPROCESSED_KEYWORD = re.compile(rb"(?P<keyword>__attribute__\(\(global\)\))")
_DEVICE_KEYWORD = re.compile(rb"(?P<keyword>__attribute__\(\(device\)\))")
_ENDS_AS_FUNCTION = re.compile(rb"\)\s*(const\s*)?(noexcept\s*)?\Z")
# The host may call it, evaluate it or ask for its type. A lambda is part of the function around it.
_SEEN_BY_HOST = re.compile(rb"\b(host|constexpr|consteval|auto)\b|\]\s*(\(|__attribute__)")
# What is left of an instance that is not wanted. It brings its name into the PTX, as an array of bytes.
_LEFT_OUT_BY_NVCC = b'asm volatile("// buildkit left out %0" :: "l"(__PRETTY_FUNCTION__));'
_TRAP = b'__asm__(".error");'
_DEPTH = {b"(": 1, b"{": 1, b")": -1, b"}": -1}

_OPEN = b" if constexpr (::buildkit_wants(__PRETTY_FUNCTION__, sizeof(__PRETTY_FUNCTION__))) {"
# Names are compared from the end, where the template's arguments are.
_WANTS = b"""__attribute__((host, device)) constexpr bool buildkit_same(const char* a, const char* b, int size) {
  while (size && a[size - 1] == b[size - 1]) --size;
  return !size;
}
__attribute__((host, device)) constexpr bool buildkit_wants(const char* name, int size) {
%s  return false && name && size;
}
"""


class Outcome(NamedTuple):
    """The symbols of a pass's kernels. Each that was left out comes with its `__PRETTY_FUNCTION__`."""

    compiled: list[str]
    left_out: dict[str, str]


def compile_wanted(
    task: Task, identity: object, wanted: set[str], front_end: Callable[[bytes], Outcome]
) -> Outcome:
    """Runs a front end until it has compiled the wanted instances. It is given the declarations to put first.

    Compilers spell `__PRETTY_FUNCTION__` in their own ways, so it is learnt from the empty kernels of a run.
    """
    key = digests.of_values("instances", task.toolchain.digest(), task.command.source, identity)
    spellings = task.cache.fact(key) or {}
    for _ in range(2):
        outcome = front_end(declarations(spellings[symbol] for symbol in sorted(wanted & spellings.keys())))
        learnt = {symbol: spellings[symbol] for symbol in outcome.compiled if symbol in spellings}
        learnt |= outcome.left_out
        if learnt != spellings:
            task.cache.set_fact(key, spellings := learnt)
        if wanted.isdisjoint(outcome.left_out):
            return outcome
    raise Declined("the compiler spells an instance's name in two ways")


def declarations(spellings: Iterable[str] = ()) -> bytes:
    """What guarded bodies need in front of them, to compile just the instances of these names."""
    tests = b""
    for spelling in map(str.encode, spellings):
        literal = re.sub(rb'[^ -~]|["\\?]', lambda byte: b"\\%03o" % byte[0][0], spelling)
        tests += b'  if (size == %d && buildkit_same(name, "%s", size)) return true;\n' % (
            len(spelling) + 1,
            literal,
        )
    return _WANTS % tests


def guarded(text: bytes, otherwise: bytes, keyword: re.Pattern[bytes] = _KEYWORD) -> bytes:
    """The text with each kernel's body guarded, and every line where it was. An empty one does `otherwise`."""
    return _with_bodies(text, lambda body: b"%s%s} else { %s }" % (_OPEN, body, otherwise), keyword)


def guarded_for_nvcc(preprocessed: bytes) -> bytes:
    return guarded(preprocessed, _LEFT_OUT_BY_NVCC, _PREPROCESSED_KEYWORD)


def without_bodies(preprocessed: bytes) -> bytes:
    """The text with blank lines for the kernels' bodies, which the host does not need."""
    return _with_bodies(preprocessed, _only_lines, _PREPROCESSED_KEYWORD)


def without_device_code(preprocessed: bytes) -> bytes:
    """The text with blank lines for the bodies of kernels, and of device functions that the host cannot use."""
    return _with_bodies(without_bodies(preprocessed), _only_lines, _DEVICE_KEYWORD, _is_hidden_from_host)


def with_device_code_trapped(preprocessed: bytes) -> bytes:
    """The text with an assembler's error in each function that `without_device_code` takes for the device's alone.

    cudafe++ drops such a body. If it keeps one, as after a declaration with `__host__`, the draft fails to compile.
    """
    return _with_bodies(preprocessed, lambda body: _TRAP + body, _DEVICE_KEYWORD, _is_hidden_from_host)


def _only_lines(body: bytes) -> bytes:
    return b"\n".join(line if re.match(rb"# \d", line) else b"" for line in body.split(b"\n"))


def _is_hidden_from_host(heading: bytes) -> bool:
    heading = re.sub(rb"(?m)^#.*", b"", heading)
    return bool(_ENDS_AS_FUNCTION.search(heading)) and not _SEEN_BY_HOST.search(heading)


def _with_bodies(
    text: bytes,
    change: Callable[[bytes], bytes],
    pattern: re.Pattern[bytes],
    takes: Callable[[bytes], bool] = lambda heading: True,
) -> bytes:
    """Changes the body after each keyword, if `takes` takes the function's heading."""
    keywords = pattern.finditer(text)
    parts, position = [], 0
    for keyword in (each for each in keywords if each["keyword"]):
        body = _body(text, keyword.end()) if keyword.start() >= position else None
        if not body:
            continue
        start, end = body
        # After the keyword, a brace may be a default argument's or an initialiser's.
        heading_start = max(text.rfind(mark, position, keyword.start()) for mark in (b";", b"{", b"}")) + 1
        if takes(text[heading_start : start - 1]):
            parts += [text[position:start], change(text[start:end])]
            position = end
    return b"".join([*parts, text[position:]])


def unguarded(messages: bytes) -> bytes:
    """A compiler's messages, with the lines that they quote as the user wrote them."""
    return re.sub(rb"\} else \{ [^\n{}]*buildkit.left.out[^\n{}]* \}", b"", messages.replace(_OPEN, b""))


def _body(text: bytes, position: int) -> tuple[int, int] | None:
    """The inside of the next function's braces. None for a declaration, or if an `#if` could move its end."""
    first, last = (
        _body_by(_PUNCTUATION.finditer(text, position), takes_first) for takes_first in (True, False)
    )
    return first if first == last else None


def _body_by(tokens: Iterator[re.Match[bytes]], takes_first: bool) -> tuple[int, int] | None:
    """The inside of the next function's braces, if every `#if` takes its first branch, or else its `#else`."""
    start, depth = 0, 0
    is_taken: list[bool] = []
    for token in tokens:
        word = token["word"] or b""
        if word.startswith(b"if"):
            is_taken.append(takes_first)
        elif word.startswith((b"el", b"endif")):
            if not is_taken:
                return None
            is_taken[-1:] = [] if word == b"endif" else [word == b"else" and not takes_first]
        elif all(is_taken):
            if token[0] == b"{" and not depth:
                start = token.end()
            depth += _DEPTH.get(token[0], 0)
            if depth <= 0 and token[0] in (b";", b"}"):
                return (start, token.start()) if start else None
    return None


def part_of(outcomes: Collection[Outcome], *, has_host: bool) -> Part:
    """What an object with these passes holds. An instance counts as left out if it is for any arch."""
    left_out = {symbol for each in outcomes for symbol in each.left_out}
    compiled = {symbol for each in outcomes for symbol in each.compiled}
    return Part(sorted(compiled - left_out), sorted(left_out), has_host)
