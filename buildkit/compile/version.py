"""The code that makes objects and records their inputs is an input too."""

import functools
import os

from buildkit.base import digests

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def sources(*rooms: str) -> list[str]:
    """The shim's files, and those of these other rooms."""
    return sorted(
        f"{folder}/{name}"
        for room in ("base", "compile", *rooms)
        for folder, _, names in os.walk(f"{_PACKAGE}/{room}")
        for name in names
        if name.endswith((".py", ".cmake"))
    )


@functools.cache
def digest() -> str:
    """Part of every cache key, so that no upgrade can forget to raise a number."""
    return digests.of_values(*map(digests.of_file, sources()))[:12]
