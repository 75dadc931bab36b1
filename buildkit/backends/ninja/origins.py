"""Leads from a path in the work dir back to the user's file, and from a generated line to theirs."""

import difflib
import os
import re

from buildkit.backends.ninja.tree import Tree
from buildkit.base import files
from buildkit.model.inputs import FileContent, FolderNames

# `file:12:3:`, `from file:12,` and nvcc's `file(12):`
_PLACE = re.compile(
    r"^(?P<lead>(?:In file included|\s+) from )?(?P<path>\S[^:(]*?)"
    r"(?::(?P<line>\d+)(?=[:,])|\((?P<nvcc>\d+)\)(?=:)|(?=: (?:In|At) ))"
)
_GUTTER = re.compile(r"^( *\d+)(?= \|)")


class Origins:
    def __init__(self, tree: Tree) -> None:
        self._tree, self._work = tree, f"{tree.project.work.path}/"
        self._lines: dict[str, list[int]] = {}
        self._quoted: str | None = None

    def in_overlay(self, path: str) -> str:
        """For hipify's copies and translations, what they came from; otherwise the path itself."""
        for known in self._tree.state.translations.values():
            name = files.relative_to(path, known.output_folder)
            if name in known.generated:
                return f"{known.source_folder}/{known.generated[name]}"
        for known in self._tree.state.translations.values():
            if (name := files.relative_to(path, known.output_folder)) is not None:
                return f"{known.source_folder}/{name}"
        return path

    def input_at(self, path: str) -> FileContent | FolderNames | None:
        inside = path.startswith(self._work)
        return self._tree.fingerprints.input_at(self.in_overlay(path) if inside else path)

    def name(self, path: str) -> str:
        """As evidence names a file: relative to the checkout where it can be."""
        found = self.input_at(path)
        return found.path if found else os.path.relpath(path, self._tree.folder)

    def rewrite(self, text: str) -> str:
        """One line of a compiler's output, in terms of the user's files. Lines must come in order."""
        if place := _PLACE.match(text):
            folders = [str(self._tree.folder), *self._tree.state.folders]
            paths = (os.path.normpath(os.path.join(folder, place["path"])) for folder in folders)
            if path := next(filter(os.path.isfile, paths), None):
                self._quoted = path
                number = place["line"] or place["nvcc"]
                line = f":{self._line(path, int(number))}" if number else ""
                return f"{place['lead'] or ''}{self._shown(path)}{line}{text[place.end() :]}"
        elif (gutter := _GUTTER.match(text)) and self._quoted:
            return str(self._line(self._quoted, int(gutter[1]))).rjust(len(gutter[1])) + text[gutter.end() :]
        return text.replace(f"{self._tree.project.work.overlay}/", f"{self._tree.project.checkout}/")

    def _shown(self, path: str) -> str:
        if (found := self.input_at(path)) and found.path in self._tree.fingerprints.snapshot.files:
            path = f"{self._tree.project.checkout}/{found.path}"
        return files.relative_to(path, os.getcwd()) or path

    def _line(self, path: str, number: int) -> int:
        if path not in self._lines:
            origin = self.in_overlay(path)
            translated = origin != path and os.path.isfile(origin)
            self._lines[path] = line_map(files.read_text(origin), files.read_text(path)) if translated else []
        lines = self._lines[path]
        return lines[number - 1] if 0 < number <= len(lines) else number


def line_map(original: str, generated: str) -> list[int]:
    """For each generated line, the number of the line that it came from."""
    before, after = _comparable(original), _comparable(generated)
    numbers: list[int] = []
    for _, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        # hipify adds its lines in front, so a stretch that differs is lined up by its end.
        numbers += (max(end - (new_end - 1 - line), start + 1) for line in range(new_start, new_end))
    return numbers


def _comparable(text: str) -> list[str]:
    return text.replace("hip", "cuda").split("\n")
