"""The caches of code that is compiled at run time. Their keys miss some edits, so an entry can outlive one.

Triton's leaves out a constant that a kernel reads from another module. torch.compile and vLLM keep Triton's
entries, and aiter keys a library by its name.
"""

import getpass
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from buildkit.base import files
from buildkit.model.project import Project

# Beyond so many versions, one goes once no command has started with it for this long.
_MOST_KEPT, _IN_USE_S = 4, 6 * 3600


class JitCache(NamedTuple):
    owner: str
    variable: str
    # Where it is without the variable, as a pattern of other variables; and the part of it that holds code.
    default: str
    inside: str = "."
    # The files of an entry that name its source, if there are any.
    sources: str = ""
    # The only package whose edits can outdate it, if so.
    package: str = ""


_TRITON = JitCache("Triton", "TRITON_CACHE_DIR", "{TRITON_HOME}/.triton/cache", sources="*/*.ttir")
CACHES = [
    _TRITON,
    JitCache("torch.compile", "TORCHINDUCTOR_CACHE_DIR", "{TMPDIR}/torchinductor_{USER}"),
    JitCache("vLLM", "VLLM_CACHE_ROOT", "{XDG_CACHE_HOME}/vllm", inside="torch_compile_cache"),
    JitCache("aiter", "AITER_JIT_DIR", "{HOME}/.aiter", package="aiter"),
]


def of_project(project: Project) -> Iterator[JitCache]:
    return (each for each in CACHES if each.package in ("", project.package))


def folder_of(cache: JitCache, env: Mapping[str, str]) -> Path:
    """Where a process with these variables keeps that code."""
    home = env.get("HOME") or os.path.expanduser("~")
    usual = {"HOME": home, "TRITON_HOME": home, "XDG_CACHE_HOME": f"{home}/.cache", "TMPDIR": "/tmp"}
    given = {name: env.get(name) or default for name, default in usual.items()}
    user = env.get("LOGNAME") or env.get("USER") or _user()
    return Path(env.get(cache.variable) or cache.default.format(**given, USER=user), cache.inside)


def private_home(project: Project) -> Path:
    return project.work.path.parent / "jit"


def private(project: Project, version: str) -> dict[str, str]:
    """The variables for caches that only this `version` of the package's files has ever used."""
    home = private_home(project)
    (home / version).mkdir(parents=True, exist_ok=True)
    os.utime(home / version)
    for old in sorted(home.iterdir(), key=os.path.getmtime)[:-_MOST_KEPT]:
        if os.path.getmtime(old) < time.time() - _IN_USE_S:
            files.remove_tree(old)
    return {each.variable: str(home / version / each.owner) for each in of_project(project)}


def new(project: Project, folder: Path, other: Mapping[str, str]) -> dict[str, str]:
    """The variables for caches in `folder` that hold no kernel. They get the host's modules from `other` ones.

    Triton compiles one for each signature, which takes as long as a kernel, and keys it by all of its C source.
    """
    variables = {each.variable: str(folder / each.owner) for each in of_project(project)}
    for module in folder_of(_TRITON, other).glob("*/*.so"):
        if os.listdir(module.parent) == [module.name]:
            shutil.copytree(module.parent, folder_of(_TRITON, variables) / module.parent.name)
    return variables


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid_{os.getuid()}"
