"""The code that makes objects and records their inputs is an input too."""

import functools
import os

from buildkit.compile import files


def sources(folder: str) -> list[str]:
    walk = os.walk(folder)
    return sorted(
        f"{at}/{name}" for at, _, names in walk for name in names if name.endswith((".py", ".cmake"))
    )


@functools.cache
def digest() -> str:
    """Part of every cache key, so that no upgrade can forget to raise a number."""
    return files.key([files.digest_file(path) for path in sources(os.path.dirname(__file__))])[:12]
