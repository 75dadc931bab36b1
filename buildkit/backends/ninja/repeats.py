"""Keeps a compile error from being shown again: by a second source that shares the header, or after an early look."""

import re

from buildkit.compile.diagnostics import COLOUR

_ERROR = re.compile(r"\S.*?:\d+(:\d+)?: (fatal )?error: ")
_QUOTE = re.compile(r" *[\d+]* \|( |$)")


class ShownErrors:
    def __init__(self) -> None:
        # Each error's own line, with the lines of source that were quoted for it.
        self._shown: dict[str, set[str]] = {}
        self._quoted: set[str] | None = None

    def is_new(self, line: str) -> bool:
        """Whether to show this line of a compiler's output. Lines must come in order."""
        plain = COLOUR.sub(b"", line.encode(errors="replace")).decode()
        if _ERROR.match(plain):
            is_new = plain not in self._shown
            self._quoted = self._shown.setdefault(plain, set())
            return is_new
        if self._quoted is None or not _QUOTE.match(plain):
            self._quoted = None
            return True
        is_new = plain not in self._quoted
        self._quoted.add(plain)
        return is_new
