"""The caches of code that is compiled at run time. Their keys miss some edits, so an entry can outlive one.

Triton's leaves out a constant that a kernel reads from another module. torch.compile and vLLM keep Triton's
entries: vLLM's key has only the files that torch.compile traced. aiter keys a library by its name.
"""

import getpass
import os
import re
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
    # Where it may be without the variable, as patterns of other variables; and the part of it that holds code.
    defaults: tuple[str, ...]
    inside: str = "."
    # The files that are its code; and whether they name their source, and so tell whose they are.
    code: str = "**/*.*"
    names_source: bool = False
    # The only package whose edits can outdate it, if so; and what to delete in it, if not all.
    package: str = ""
    parts: tuple[str, ...] = ()


_TRITON = JitCache(
    "Triton", "TRITON_CACHE_DIR", ("{TRITON_HOME}/.triton/cache",), ".", "*/*.ttir", names_source=True
)
_VLLM = JitCache("vLLM", "VLLM_CACHE_ROOT", ("{XDG_CACHE_HOME}/vllm",))
CACHES = [
    _TRITON,
    JitCache("torch.compile", "TORCHINDUCTOR_CACHE_DIR", ("{TMPDIR}/torchinductor_{USER}",)),
    # Once it runs, vLLM may point Triton's and torch.compile's variables at folders below its own.
    _VLLM._replace(code="**/*.ttir", names_source=True),
    _VLLM._replace(inside="torch_compile_cache"),
    # It builds in the package's own folder if it may write there.
    JitCache(
        "aiter",
        "AITER_JIT_DIR",
        ("{PACKAGE}/jit", "{HOME}/.aiter/jit"),
        ".",
        "build/**/*.so",
        package="aiter",
        parts=("build", "*.so"),
    ),
]


def of_project(project: Project) -> Iterator[JitCache]:
    return (each for each in CACHES if each.package in ("", project.package))


def folders_of(cache: JitCache, env: Mapping[str, str], project: Project) -> list[Path]:
    """Where a process with these variables may keep that code."""
    home = env.get("HOME") or os.path.expanduser("~")
    temporary = env.get("TEMP") or env.get("TMP") or "/tmp"
    usual = {"HOME": home, "TRITON_HOME": home, "XDG_CACHE_HOME": f"{home}/.cache", "TMPDIR": temporary}
    given = {name: env.get(name) or default for name, default in usual.items()}
    # As torch spells it in a file's name.
    given["USER"] = re.sub(r'[\\/:*?"<>|]', "_", env.get("LOGNAME") or env.get("USER") or _user())
    defaults = [each.format(**given, PACKAGE=project.package_place) for each in cache.defaults]
    return [
        Path(each, cache.inside) for each in ([env[cache.variable]] if env.get(cache.variable) else defaults)
    ]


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
    for module in Path(other[_TRITON.variable]).glob("*/*.so"):
        if os.listdir(module.parent) == [module.name]:
            shutil.copytree(module.parent, Path(variables[_TRITON.variable], module.parent.name))
    return variables


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid_{os.getuid()}"
