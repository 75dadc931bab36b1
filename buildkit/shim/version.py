"""The code that makes objects and records their inputs is an input too.

Its digests are part of the caches' keys, so that no upgrade can forget to raise a number. Each covers only
the code that can change what it keys, so that most upgrades keep the caches.
"""

import functools
import os

from buildkit.base import digests

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_DRAFT = f"{_PACKAGE}/accelerate/draft"
# All of base/ that the shim and the accelerator import, directly or not. A test holds it against the imports.
_BASE = "__init__ cachefile digests elf errors files lock mounts offload_bundle priority reaper stats"


def sources(*rooms: str) -> list[str]:
    """The files of base/, the shim, the accelerator and these other rooms. Those for drafts reach no build."""
    return _build_files("base", "shim", "accelerate", *rooms)


def shim_files() -> list[str]:
    """The code that a plain compile runs."""
    base = [f"{_PACKAGE}/base/{name}.py" for name in _BASE.split()]
    launcher = [f"{_PACKAGE}/accelerate/{name}.py" for name in ("__init__", "launcher")]
    return [*base, *launcher, *_build_files("shim")]


@functools.cache
def shim_digest() -> str:
    """Part of the key of an object that only the compiler's own driver can have made."""
    return _digest(shim_files())


@functools.cache
def accelerator_digest() -> str:
    """Part of the key of all that the accelerator may have made. It covers the shim too."""
    return digests.of_values(shim_digest(), _digest(_build_files("accelerate")))[:12]


@functools.cache
def draft_digest() -> str:
    """Part of the key of all that only drafts use."""
    return _digest(sorted(_files_in(_DRAFT)))


def _digest(paths: list[str]) -> str:
    return digests.of_values(*map(digests.of_file, paths))[:12]


def _build_files(*rooms: str) -> list[str]:
    found = (path for room in rooms for path in _files_in(f"{_PACKAGE}/{room}"))
    return sorted(path for path in found if not path.startswith(f"{_DRAFT}/"))


def _files_in(folder: str) -> list[str]:
    found = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    return [path for path in found if path.endswith((".py", ".cmake", ".c"))]
