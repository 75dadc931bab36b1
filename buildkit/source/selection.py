"""Which files of a checkout belong in the overlay."""

import re
from collections.abc import Callable, Collection

from buildkit.model.snapshot import SOURCE_SUFFIXES

MOST_FILES = 200_000
LARGEST_FILE = 1 << 30
# Weights and ignored files above this size are left out until a build looks for them.
LARGEST_DATA = 16 << 20

_SKIPPED_FOLDERS = re.compile(
    r"(^|/)(\.hg|CMakeFiles|node_modules|\.tox|\.nox|\.eggs|\.cache|\.hypothesis|\.ipynb_checkpoints|\.\w+_cache"
    r"|[^/]*\.egg-info|build/(lib|temp|bdist|__editable__)\.[^/]*)$|^(\.deps|build/(lib|temp|bdist)(\.[^/]*)?)$"
)
_JUNK_FOLDERS = re.compile(r"(^|/)(\.git|\.buildkit(-transaction[^/]*)?|[^/]*\.buildkit-tmp|__pycache__)$")
# Editors' droppings and buildkit's own files.
_JUNK = re.compile(
    r"(^|/)(\.git|CMakeCache\.txt|4913|\.#[^/]*|#[^/]*#|\.nfs[0-9a-f]+|\.fuse_hidden\w+|\.goutputstream-\w+"
    r"|\.DS_Store|compile_commands\.json|core(\.\d+)?)$"
    r"|(~|\.sw[a-px]|\.py[co]|___jb_(tmp|old)___|\.buildkit(-tmp)?)$"
)
_WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".npz", ".npy", ".h5", ".whl")
# vLLM's .gitignore hides *.hip and *_hip*, which catches real sources of every kind.
_SOURCE_LIKE = (
    *SOURCE_SUFFIXES,
    ".py",
    ".pyi",
    ".pyx",
    ".pxd",
    ".pxi",
    ".in",
    ".jinja",
    ".json",
    ".yaml",
    ".yml",
    ".lds",
    ".map",
)


def is_junk_folder(path: str) -> bool:
    return bool(_JUNK_FOLDERS.search(path))


def is_skipped_folder(path: str) -> bool:
    return is_junk_folder(path) or bool(_SKIPPED_FOLDERS.search(path))


def is_generated_folder(names: Collection[str]) -> bool:
    """A build tree or a Python environment. One stray file does not make a folder either."""
    is_build_tree = "CMakeCache.txt" in names and "CMakeFiles" in names
    is_environment = "conda-meta" in names or ("pyvenv.cfg" in names and "bin" in names)
    return (is_build_tree or is_environment) and "CMakeLists.txt" not in names


def is_junk(path: str) -> bool:
    return bool(_JUNK.search(path))


def looks_like_source(path: str) -> bool:
    return path.endswith(_SOURCE_LIKE)


def is_bulk_data(path: str, size: int, *, ignored: bool) -> bool:
    return size > LARGEST_DATA and (
        path.endswith(_WEIGHTS) or (ignored and not path.endswith(SOURCE_SUFFIXES))
    )


def excluder(patterns: list[str]) -> Callable[[str], bool]:
    """A test for the config's `exclude`. Folders are asked about with a trailing slash."""
    if not patterns:
        return lambda path: False
    import pathspec

    return pathspec.GitIgnoreSpec.from_lines(re.sub(r"^\./", "/", line) for line in patterns).match_file
