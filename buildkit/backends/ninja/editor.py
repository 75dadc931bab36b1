"""A compile_commands.json for editors, which names the checkout's files instead of the work dir's.

A compiler for HIP does not know the CUDA names in a .cu file. So what hipify did to the sources is
also written down as macros and forwarding headers, which the editor's commands include.
"""

import difflib
import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from buildkit.backends.ninja.origins import Origins
from buildkit.backends.ninja.tree import Tree
from buildkit.base import digests, files, secrets
from buildkit.compile.cache import Cache

FILE = "compile_commands.json"
_CUDA_WORD = re.compile(r"(?i)\w*(?:cu(?:da|blas|b\b)|nv)[\w./]*")
_INCLUDE = re.compile(r"\s*#\s*include\s*<([\w/.-]+)>")


def write_compile_commands(tree: Tree, origins: Origins) -> None:
    theirs, ours = tree.folder / FILE, tree.project.state_dir / FILE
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
