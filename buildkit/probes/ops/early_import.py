"""Imports the package before the next save, up to the first file that the save is likely to change.

The import then waits. If none of what it has read is edited, it goes on just as an import of the edit would.
"""

from __future__ import annotations

import ast
import importlib
import itertools
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any


class EarlyImport:
    def __init__(self, likely: list[str], wait: Callable[[], None]) -> None:
        """`wait` returns once the files are the edit's."""
        self._likely, self._wait = set(likely), wait
        # By file, the import statements at its top that have run ahead of it.
        self._openings: dict[str, list[str]] = {}
        self._is_reading = False

    def run(self, modules: list[str]) -> None:
        execute = SourceFileLoader.exec_module

        def execute_when_saved(loader: Any, module: Any) -> None:
            if loader.path in self._likely:
                self._run_opening(loader.path, vars(module))
                self._wait_once()
            execute(loader, module)

        SourceFileLoader.exec_module = execute_when_saved  # type: ignore[method-assign, assignment]
        try:
            for name in modules:
                importlib.import_module(name)
        finally:
            SourceFileLoader.exec_module = execute  # type: ignore[method-assign]
            self._wait_once()

    def intercepts(self, event: str, arguments: tuple[Any, ...]) -> bool:
        """Is given each audit event, and waits before a likely file is opened. Returns whether it is its own."""
        if event == "open" and not self._is_reading and str(arguments[0]) in self._likely:
            self._wait_once()
        return self._is_reading

    def has_run_the_same(self) -> bool:
        """Whether each file still starts with the statements that have run."""
        return all(
            list(map(ast.dump, self._opening(path)))[: len(ran)] == ran
            for path, ran in self._openings.items()
        )

    def _wait_once(self) -> None:
        wait, self._wait, self._likely = self._wait, lambda: None, set()
        wait()

    def _run_opening(self, path: str, scope: dict[str, Any]) -> None:
        ran = self._openings[path] = []
        for statement in self._opening(path):
            if not self._likely:  # One of them has led to the wait.
                return
            ran.append(ast.dump(statement))
            exec(compile(ast.Module([statement], []), "<opening>", "exec", dont_inherit=True), scope)

    def _opening(self, path: str) -> list[ast.stmt]:
        self._is_reading = True
        try:
            with open(path, "rb") as stream:
                module = ast.parse(stream.read())
        finally:
            self._is_reading = False
        statements = module.body[ast.get_docstring(module) is not None :]
        return list(
            itertools.takewhile(lambda each: isinstance(each, (ast.Import, ast.ImportFrom)), statements)
        )
