"""How a user may name an op. Both buildkit and the recorder go by this."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable


def matches(op: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern names the op: with or without namespace and overload, or as Python spells it."""
    local = op.partition("::")[2]
    forms = (op, op.partition(".")[0], local, local.partition(".")[0], op.replace("::", "."))
    wanted = [pattern.removeprefix("torch.ops.") for pattern in patterns]
    return any(fnmatch.fnmatchcase(form, pattern) for form in forms for pattern in wanted)
