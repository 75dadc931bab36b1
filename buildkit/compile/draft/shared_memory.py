"""Tells clang that a source's shared memory has no initial value, which is always so.

Under C++20, clang otherwise works out one for each element of each array in each instance of a kernel,
and then drops it. For arrays of a half type that is most of a front end's time.
"""

import re

# Indented, as it is in a function. There it is static anyway, but the attribute needs that spelled out.
DECLARATION = re.compile(rb"^([ \t]+)__shared__\b", re.MULTILINE)
# As long as the word that it stands for, so that every column stays.
MARKED = b"__SHARED__"
# Clang refuses it for some types, and names it when it does.
ATTRIBUTE = b"loader_uninitialized"
OPTIONS = ["-D", f"{MARKED.decode()}=static __shared__ __attribute__(({ATTRIBUTE.decode()}))"]


def marked(source: bytes) -> bytes:
    has_raw_string = b'R"' in source  # It could hold such a line as text.
    return source if has_raw_string else DECLARATION.sub(rb"\1" + MARKED, source)


def unmarked(messages: bytes) -> bytes:
    return messages.replace(MARKED, b"__shared__")
