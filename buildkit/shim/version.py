"""The code that makes objects and records their inputs is an input too."""

import functools
import os

from buildkit.base import digests

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_DRAFT = f"{_PACKAGE}/accelerate/draft"


def sources(*rooms: str) -> list[str]:
    """The shim's files, and those of these other rooms. Those that make drafts reach no build."""
    found = (
        path for room in ("base", "shim", "accelerate", *rooms) for path in _files_in(f"{_PACKAGE}/{room}")
    )
    return sorted(path for path in found if not path.startswith(f"{_DRAFT}/"))


@functools.cache
def digest() -> str:
    """Part of every cache key, so that no upgrade can forget to raise a number."""
    return digests.of_values(*map(digests.of_file, sources()))[:12]


@functools.cache
def draft_digest() -> str:
    """Part of the key of all that only drafts use."""
    return digests.of_values(*map(digests.of_file, sorted(_files_in(_DRAFT))))[:12]


def _files_in(folder: str) -> list[str]:
    return [
        f"{parent}/{name}"
        for parent, _, names in os.walk(folder)
        for name in names
        if name.endswith((".py", ".cmake"))
    ]
