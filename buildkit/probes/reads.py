"""Notes what a build script asks of its surroundings, and where the files that it copies come from."""

from __future__ import annotations

import collections
import contextlib
import glob
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from typing import Any

_STANDARD_LIBRARY = (f"{sysconfig.get_path('stdlib')}/", f"{sysconfig.get_path('platstdlib')}/")
_PART_OF_TORCH = re.compile(r"torch\.(?!utils\.(cpp_extension|hipify)|version$)")
# Those of shutil and distutils. Both name their files `src` and `dst`.
_COPY_FUNCTIONS = ("copyfile", "_copy_file_contents")
# The modules that only carry out what their caller has asked for.
_GO_BETWEEN = re.compile(
    r"<frozen (os|_collections_abc|genericpath)>$|.*/(os|_collections_abc|shutil|pathlib(/\w+)?|reads)\.py$"
    r"|.*/_?distutils/(file_util|dir_util|cmd)\.py$"
)


class Reads:
    """What a script has read. A file goes by its *origin*: the one that it is a copy of, or else itself."""

    def __init__(self, overlay: str, checkout: str) -> None:
        self._overlay, self._checkout = overlay, checkout
        # By thread: while one is hidden, another may start a compile.
        self._hidden: collections.Counter[int] = collections.Counter()
        self.is_packing = False
        # The origins of what was read for its content, and not only copied or packed.
        self.files: set[str] = set()
        self.origins: dict[str, str] = {}
        # The origins of all copies, and of those that the project's own code made.
        self.copied: set[str] = set()
        self.copied_by_project: set[str] = set()
        self.written: set[str] = set()
        # What was read while the wheel was being written: each file with its origin.
        self.packed: dict[str, str] = {}
        # Each a folder and a glob pattern.
        self.searches: set[tuple[str, str]] = set()
        # With each name, whether the project's own code asked for it.
        self.variables: dict[str, bool] = {}

    def start(self) -> None:
        sys.addaudithook(self._audit)
        sys.meta_path.append(self)
        for name in ("stat", "lstat", "access"):
            original = getattr(os, name)
            testing = self._testing(original)
            setattr(os, name, testing)
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in able:
                    able.add(testing)
        self._watch_variables()

    def as_json(self) -> dict[str, Any]:
        modules = (module for name, module in list(sys.modules.items()) if not _PART_OF_TORCH.match(name))
        paths = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
        for path in paths:
            if isinstance(path, str) and not _is_standard(path):
                self.files.add(self._origin(os.path.abspath(path)))
        sets = ("files", "copied", "written", "searches")
        tables = {"origins": self.origins, "packed": self.packed, "variables": self.variables}
        return {name: sorted(getattr(self, name)) for name in sets} | tables

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Notes nothing in this block, which is a step whose inputs are learned in another way."""
        self._hidden[threading.get_ident()] += 1
        try:
            yield
        finally:
            self._hidden[threading.get_ident()] -= 1

    def counts(self) -> bool:
        # While torch is imported it looks at a great deal, and its version stands for that.
        spec = getattr(sys.modules.get("torch"), "__spec__", None)
        return not (self._hidden[threading.get_ident()] or getattr(spec, "_initializing", False))

    def find_spec(self, name: str, path: object = None, _target: object = None) -> None:
        """As the last finder, this hears of each module that is missing. Installing it may change the build."""
        if path is None and self.counts():
            folders = (folder for folder in sys.path if not _is_standard(f"{folder}/"))
            self.searches.update((os.path.abspath(folder), f"{name}*") for folder in folders)

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and self._is_of_note(details[0]):
            self._opened(_absolute(details[0]), is_write=bool(details[2] & (os.O_WRONLY | os.O_RDWR)))
        elif event in ("os.rename", "os.link") and self._is_of_note(details[0]):
            origin = self._origin(_absolute(details[0]))
            self.origins[_absolute(details[1])] = origin
            self.copied.add(origin)
        elif event == "ctypes.dlopen" and self._is_of_note(details[0]):
            self.files.add(self._origin(_absolute(details[0])))
        elif event in ("os.listdir", "os.scandir") and self._is_of_note(details[0] or "."):
            self._listed(_absolute(details[0] or "."))
        elif event in ("glob.glob", "pathlib.Path.glob", "pathlib.Path.rglob") and self.counts():
            start, pattern = (".", details[0]) if event == "glob.glob" else details[:2]
            between = "**" if event.endswith("rglob") else ""
            self._globbed(os.path.join(start, between, os.fsdecode(pattern)))
        elif event == "glob.glob/2" and details[2] and self.counts():
            self._globbed(os.path.join(os.fsdecode(details[2]), os.fsdecode(details[0])))

    def _is_of_note(self, path: Any) -> bool:
        return isinstance(path, (str, bytes, os.PathLike)) and self.counts()

    def _opened(self, path: str, *, is_write: bool) -> None:
        opener = sys._getframe(2)
        is_copy = opener.f_code.co_name in _COPY_FUNCTIONS and _GO_BETWEEN.match(opener.f_code.co_filename)
        if is_copy and is_write:
            origin = self.origins[path] = self._origin(_absolute(opener.f_locals["src"]))
            self.copied.add(origin)
            if self._is_project_asking():
                self.copied_by_project.add(origin)
        elif is_write:
            if path in self.origins:  # It may keep a part of what it held.
                self.files.add(self.origins.pop(path))
            self.written.add(path)
            self.is_packing |= path.endswith(".whl")
        elif is_copy or _is_standard(path):
            return
        elif self.is_packing and not self._is_project_asking():
            self.packed[path] = self._origin(path)
        elif path.startswith(self._overlay) or not path.endswith((".py", ".pyc")):
            self.files.add(self._origin(path))

    def _listed(self, folder: str) -> None:
        asker = _asker()
        if "importlib" in asker or "pkg_resources" in asker:
            # A module of the project's could come to hide another.
            patterns = ["*.py", "*/__init__.py"] * f"{folder}/".startswith(f"{self._overlay}/")
        elif asker.endswith("/setuptools/discovery.py"):
            patterns = ["*/"]
        elif _is_standard(asker) and asker.endswith("/glob.py"):
            patterns = []  # Its pattern is the finer input.
        else:
            patterns = ["*"]
        self.searches.update((folder, pattern) for pattern in patterns)

    def _globbed(self, pattern: str) -> None:
        parts = os.path.abspath(pattern).split("/")
        fixed = next((index for index, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
        self.searches.add(("/".join(parts[:fixed]) or "/", "/".join(parts[fixed:])))

    def _origin(self, path: str) -> str:
        return self.origins.get(path, path)

    def _is_project_asking(self) -> bool:
        asker = _asker()
        # setuptools runs a setup.py under the name <string>.
        return asker == "<string>" or asker.startswith(f"{self._overlay}/")

    def _testing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def testing(path: Any, *arguments: Any, **options: Any) -> Any:
            if not isinstance(path, int) and options.get("dir_fd") is None:
                whole = _absolute(path)
                if f"{whole}/".startswith(f"{self._overlay}/") and "/.git/" in f"{whole}/":
                    # A script tests for it before it asks git, and git answers for the checkout.
                    path = self._checkout + whole[len(self._overlay) :]
                elif self.counts() and not _is_standard(whole):
                    self.searches.add((os.path.dirname(whole), glob.escape(os.path.basename(whole))))
            return function(path, *arguments, **options)

        return testing

    def _watch_variables(self) -> None:
        kind: Any = type(os.environ)
        get, iterate = kind.__getitem__, kind.__iter__
        # A copy of the environment lists the names and then gets each in turn, which asks for none of them.
        listed: list[str] = []

        def listing(environment: Any) -> Iterator[str]:
            listed[:] = names = list(iterate(environment))
            return iter(names)

        def getting(environment: Any, name: str) -> Any:
            if listed[:1] == [name]:
                del listed[0]
            elif self.counts() and not self.variables.get(os.fsdecode(name)):
                self.variables[os.fsdecode(name)] = self._is_project_asking()
            return get(environment, name)

        kind.__getitem__, kind.__iter__ = getting, listing


def _asker() -> str:
    """The file of the code that has asked for what is being done."""
    frame: Any = sys._getframe(1)
    while frame.f_back and _GO_BETWEEN.match(frame.f_code.co_filename):
        frame = frame.f_back
    return str(frame.f_code.co_filename)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _is_standard(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) and "-packages/" not in path
