"""Notes what a build script asks of its surroundings, from inside its process.

Access times tell which of the project's files were read. They do not show a test for a file, a
pattern, a variable, or anything outside the project.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from typing import Any

_stat = os.stat
_STANDARD_LIBRARY = (f"{sysconfig.get_path('stdlib')}/", f"{sysconfig.get_path('platstdlib')}/")
_PART_OF_TORCH = re.compile(r"torch\.(?!utils\.(cpp_extension|hipify)|version$)")


class Reads:
    def __init__(self, overlay: str, checkout: str, watched: list[str]) -> None:
        """`watched` are the overlay's paths, whose access times the caller has zeroed."""
        self._overlay, self._checkout, self._watched = overlay, checkout, watched
        self._hidden = 0
        self.files: set[str] = set()
        # Each a folder and a glob pattern.
        self.searches: set[tuple[str, str]] = set()
        self.variables: set[str] = set()

    def start(self) -> None:
        sys.addaudithook(self._audit)
        sys.meta_path.append(self)
        for name in ("stat", "lstat", "access"):
            original = getattr(os, name)
            setattr(os, name, testing := self._testing(original))
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in able:
                    able.add(testing)
        self._watch_variables()

    def as_json(self) -> dict[str, Any]:
        modules = (module for name, module in list(sys.modules.items()) if not _PART_OF_TORCH.match(name))
        paths = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
        imported = {path for path in paths if isinstance(path, str) and not _is_standard(path)}
        return {
            "files": sorted(self.files | imported),
            "searches": sorted(self.searches),
            "variables": sorted(self.variables),
        }

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """For a step that has no bearing on the commands, or that is run again by itself."""
        self._hidden += 1
        unread = [path for path in self._watched if not _was_read(path)] if self._hidden == 1 else []
        try:
            yield
        finally:
            self._hidden -= 1
            for path in filter(_was_read, unread):
                os.utime(path, ns=(0, _stat(path).st_mtime_ns))

    def hiding(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def hidden(*arguments: Any, **options: Any) -> Any:
            with self.hidden():
                return function(*arguments, **options)

        return hidden

    def find_spec(self, name: str, path: object = None, _target: object = None) -> None:
        """As the last finder, this hears of each module that is missing. Installing it may change the build."""
        if path is None and self._counts():
            self.searches.update(
                (folder, f"{name}*") for folder in sys.path if not _is_standard(f"{folder}/")
            )

    def _counts(self) -> bool:
        # While torch is imported it looks at a great deal, and its version stands for that.
        spec = getattr(sys.modules.get("torch"), "__spec__", None)
        return not (self._hidden or getattr(spec, "_initializing", False))

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = details
            if not (isinstance(path, int) or flags & (os.O_WRONLY | os.O_RDWR)) and self._counts():
                path = os.path.abspath(os.fsdecode(path))
                if not (path.endswith((".py", ".pyc")) or _is_standard(path)) or path.startswith(
                    self._overlay
                ):
                    self.files.add(path)
        elif event in ("glob.glob", "pathlib.Path.glob", "pathlib.Path.rglob") and self._counts():
            start, pattern = (".", details[0]) if event == "glob.glob" else details[:2]
            between = "**" if event.endswith("rglob") else ""
            parts = os.path.abspath(os.path.join(start, between, os.fsdecode(pattern))).split("/")
            fixed = next((index for index, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
            self.searches.add(("/".join(parts[:fixed]) or "/", "/".join(parts[fixed:])))

    def _testing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def testing(path: Any, *arguments: Any, **options: Any) -> Any:
            if not isinstance(path, int) and options.get("dir_fd") is None:
                whole = os.path.abspath(os.fsdecode(path))
                if f"{whole}/".startswith(f"{self._overlay}/") and "/.git/" in f"{whole}/":
                    # A script tests for it before it asks git, and git answers for the checkout.
                    path = self._checkout + whole[len(self._overlay) :]
                elif self._counts() and not _is_standard(whole):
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
            elif self._counts():
                self.variables.add(os.fsdecode(name))
            return get(environment, name)

        kind.__getitem__, kind.__iter__ = getting, listing


def _is_standard(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) and "-packages/" not in path


def _was_read(path: str) -> bool:
    try:
        return bool(_stat(path).st_atime_ns)
    except OSError:
        return False
