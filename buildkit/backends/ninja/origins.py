"""Leads from a path in the work dir back to the user's file, and from a generated line to theirs."""

import difflib
import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from buildkit.backends.ninja.tree import Tree
from buildkit.base import digests, files, secrets
from buildkit.model.inputs import FileContent, FolderNames
from buildkit.shim.cache import Cache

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


# MERGED A compile_commands.json for editors, which names the checkout's files instead of the work dir's.
# MERGED
# MERGED A compiler for HIP does not know the CUDA names in a .cu file. So what hipify did to the sources is
# MERGED also written down as macros and forwarding headers, which the editor's commands include.
# MERGED


COMPILE_COMMANDS = "compile_commands.json"
_CUDA_WORD = re.compile(r"(?i)\w*(?:cu(?:da|blas|b\b)|nv)[\w./]*")
_INCLUDE = re.compile(r"\s*#\s*include\s*<([\w/.-]+)>")


def write_compile_commands(tree: Tree, origins: Origins) -> None:
    theirs, ours = tree.folder / COMPILE_COMMANDS, tree.project.state_dir / COMPILE_COMMANDS
    if not theirs.exists():
        return
    pairs = [
        (Path(known.source_folder, source), Path(known.output_folder, generated))
        for known in tree.state.translations.values()
        for generated, source in known.generated.items()
        if Path(known.source_folder, source).exists() and Path(known.output_folder, generated).exists()
    ]
    # An ordinary edit brings no new CUDA name, and should not pay for this.
    cache = Cache(str(tree.project.work.cache))
    words = {word for source, _ in pairs for word in _cuda_words(source, cache)}
    version = digests.of_names(
        [str(theirs.stat().st_mtime_ns), *words, *(str(source) for source, _ in pairs)]
    )
    stamp = tree.folder / "buildkit.editor"
    if ours.exists() and stamp.exists() and files.read_text(stamp) == version:
        return
    flags = _write_cuda_names(pairs, tree.project.state_dir / "editor") if pairs else []
    entries = [_entry(tree, origins, entry, flags) for entry in json.loads(theirs.read_bytes())]
    files.write_if_changed(ours, secrets.redact(json.dumps(entries, indent=1)))
    stamp.write_text(version)


def _cuda_words(source: Path, cache: Cache) -> list[str]:
    text = files.read_text(source)
    key = digests.of_values("words", _CUDA_WORD.pattern, digests.of_bytes(text))
    return cache.remember(key, lambda: list(filter(_CUDA_WORD.match, set(re.findall(r"[\w./]+", text)))))


def _entry(tree: Tree, origins: Origins, entry: dict[str, str], cuda_flags: list[str]) -> dict[str, object]:
    project = tree.project

    def in_checkout(word: str) -> str:
        return word.replace(str(project.work.overlay), str(project.checkout))

    source = entry["file"]
    origin = origins.in_overlay(source)
    # A target that was never built has no translation yet.
    if origin != source and origins.name(source) not in tree.fingerprints.snapshot.files:
        origin = re.sub(r"\.hip$", ".cu", origin)
    copies = {
        f"-I{known.output_folder}": f"-I{known.source_folder}" for known in tree.state.translations.values()
    }
    compiler, *words = (
        in_checkout(origin if word == source else copies.get(word, word))
        for word in shlex.split(entry["command"])
    )
    # The editor's clang is not the SDK's, and would not find it.
    words += [f"--rocm-path={project.toolchain.sdk}", "-nogpulib"] if "hip" in words else []
    arguments = [compiler, *(cuda_flags if origin != source else ()), *words]
    return {"directory": in_checkout(entry["directory"]), "file": in_checkout(origin), "arguments": arguments}


def _write_cuda_names(pairs: list[tuple[Path, Path]], folder: Path) -> list[str]:
    macros: dict[str, str] = {}
    for before, after in (
        lines for source, generated in pairs for lines in _rewritten_lines(source, generated)
    ):
        if (old := _INCLUDE.match(before)) and (new := _INCLUDE.match(after)):
            if ".." not in old[1] and not old[1].startswith("/"):
                files.write_if_changed(folder / old[1], f"#include <{new[1]}>\n")
        elif not before.lstrip().startswith("#include"):
            names = re.findall(r"\w+", before), re.findall(r"\w+", after)
            if len(names[0]) == len(names[1]):
                macros.update(
                    (cuda, hip)
                    for cuda, hip in zip(*names, strict=True)
                    if cuda != hip and _CUDA_WORD.match(cuda)
                )
    lines = [
        "#include <hip/hip_runtime.h>",
        *(f"#define {cuda} {hip}" for cuda, hip in sorted(macros.items())),
    ]
    files.write_if_changed(folder / "cuda_names.h", "\n".join(lines) + "\n")
    return [f"-I{folder}", "-include", str(folder / "cuda_names.h")]


def _rewritten_lines(source: Path, generated: Path) -> Iterator[tuple[str, str]]:
    before, after = (files.read_text(path).split("\n") for path in (source, generated))
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if kind == "replace":
            # hipify adds its own lines in front, so a stretch is lined up by its end.
            yield from zip(reversed(before[start:end]), reversed(after[new_start:new_end]), strict=False)
