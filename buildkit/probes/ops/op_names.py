"""How a user may name an op. Both buildkit and the recorder go by this."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable


def is_function(op: str) -> bool:
    """Whether a name is a function's, as in `package.module:name`, and not a torch op's."""
    return op.count(":") == 1


def short(op: str) -> str:
    """A name without its namespace or its module."""
    return op.rpartition(":")[2]


def matches(op: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern names the op: with or without namespace and overload, or as Python spells it."""
    local = short(op)
    forms = [op, local, op.replace("::", ".").replace(":", ".")]
    forms += [] if is_function(op) else [op.partition(".")[0], local.partition(".")[0]]
    wanted = [pattern.removeprefix("torch.ops.") for pattern in patterns]
    return any(fnmatch.fnmatchcase(form, pattern) for form in forms for pattern in wanted)
