"""Says which file `import` would load for each file of a package, without running the package's code.

The finders themselves are asked, as an editable install may send each module somewhere else.
"""

from __future__ import annotations

import importlib.machinery
import json
import os
import sys

_SUFFIXES = (*importlib.machinery.EXTENSION_SUFFIXES, ".py")
# They come with setuptools and virtualenv, and only ever answer for distutils.
_HARMLESS = ("_distutils_hack", "_virtualenv", "_frozen_importlib", "_frozen_importlib_external")


def has_hooks() -> bool:
    return any(getattr(finder, "__module__", "") not in _HARMLESS for finder in sys.meta_path)


def silence_rebuilding_hooks(package: str) -> bool:
    """Whether an editable install builds the package again on import. In this process, it then does not."""
    top, found = package.partition(".")[0], False
    for finder in sys.meta_path:
        modules = getattr(finder, "known_wheel_files", ())  # scikit-build-core
        if getattr(finder, "rebuild_flag", False) and any(name.partition(".")[0] == top for name in modules):
            finder.rebuild_flag, found = False, True  # type: ignore[attr-defined]
        found |= top in getattr(finder, "_top_level_modules", ())  # meson-python
    return found


def module_of(package: str, path: str) -> str | None:
    """The module in a file, if any. `path` may lead out of the package, which is "" for top-level modules."""
    stem, dot, suffix = os.path.basename(path).partition(".")
    in_wheel = os.path.normpath(os.path.join(package.replace(".", "/"), path))
    parts = [*in_wheel.split("/")[:-1], stem]
    if dot + suffix not in _SUFFIXES or not all(part.isidentifier() for part in parts):
        return None
    return ".".join(parts).removesuffix(".__init__")


class Finder:
    def __init__(self) -> None:
        self._found: dict[str, tuple[str | None, list[str]]] = {}

    def find(self, module: str) -> tuple[str | None, list[str]]:
        """A module's file, and the folders of its submodules."""
        if module not in self._found:
            parent = module.rpartition(".")[0]
            folders = self.find(parent)[1] if parent else None
            # A namespace package looks its parent up among the imported modules.
            stand_in = type(sys)(parent)
            stand_in.__path__ = folders or []
            sys.modules.setdefault(parent, stand_in)
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(module, folders) for finder in finders)), None)
            origin = spec.origin if spec and spec.origin and os.path.isfile(spec.origin) else None
            self._found[module] = origin, list((spec and spec.submodule_search_locations) or ())
            if sys.modules[parent] is stand_in:
                del sys.modules[parent]
        return self._found[module]

    def origin(self, package: str, path: str) -> str | None:
        """The file that is imported for a path; if that is no module, the first in the package's folders."""
        if module := module_of(package, path):
            return self.find(module)[0]
        folders = self.find(package)[1] if package else sys.path
        return next(filter(os.path.exists, (os.path.join(at, path) for at in folders)), None)


def main() -> None:
    question, finder = json.load(sys.stdin), Finder()
    if question["directory"]:
        sys.path.insert(0, question["directory"])
    modules = [path for path in question["paths"] if module_of(question["package"], path)]
    answer = {path: finder.origin(question["package"], path) for path in modules}
    print("\nbuildkit-answer", json.dumps(answer))


if __name__ == "__main__":
    main()
