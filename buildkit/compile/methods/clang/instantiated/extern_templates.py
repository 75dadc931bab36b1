"""An `extern template` keeps a plain compile from instantiating. No declaration shows it, but a warning does."""

import re
from collections.abc import Callable

from buildkit.base import digests

_GROUP = "-Wc++98-compat-pedantic"
OPTIONS = ["-Wsystem-headers", "-Wno-everything"]
# Each `extern` switches the warning on, so that no pragma of the source can hide it.
OPTIONS += [f'-Dextern=_Pragma("clang diagnostic warning \\"{_GROUP}\\"") extern']
WARNING = re.compile(rb"^.*: warning: extern templates ", re.MULTILINE)
OURS = b"buildkit ends the source"
STATEMENT = re.compile(rb"extern\s+template\b([^;]*)")
# Of a statement in which `!` stands for a pair of round brackets, and `?` for a pair of angle brackets.
NAMED = re.compile(rb"[\w\s:*&?]*?\b(\w+)\s*(?:\?|\??\s*![\w\s]*)\s*")


def are_shown(stderr: bytes) -> bool:
    return any(warning.startswith(OURS) for warning in WARNING.findall(stderr))


def digests_in(preprocessed: bytes) -> set[bytes]:
    return set(map(_digest, STATEMENT.findall(preprocessed)))


def are_all_of(
    templates: set[bytes], stderr: bytes, preprocess: Callable[[], bytes], of_libraries: set[bytes]
) -> bool:
    """Whether each one that is warned of names one of these templates. `of_libraries` come from `digests_in`."""
    count = sum(not warning.startswith(OURS) for warning in WARNING.findall(stderr))
    found = STATEMENT.findall(preprocess()) if count else []
    later = [each for each in found if _digest(each) not in of_libraries]
    return len(later) >= count and all(_template_in(each) in templates for each in later)


def _digest(statement: bytes) -> bytes:
    return digests.of_bytes(b"".join(statement.split())).encode()


def _template_in(statement: bytes) -> bytes | None:
    for innermost, mark in ((rb"\([^()]*\)", b"!"), (rb"<[^<>]*>", b"?")):
        count = 1
        while count:
            statement, count = re.subn(innermost, mark, statement)
    found = NAMED.fullmatch(re.sub(rb"__attribute__\s*!", b" ", statement))
    return found and found[1]
