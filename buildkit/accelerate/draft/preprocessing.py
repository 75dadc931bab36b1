"""Preprocesses a CUDA source in two parts: its opening includes, which are kept, and the rest on their macros."""

import os
import re
from typing import NamedTuple

from buildkit.accelerate.draft import cpp_text, headers, instances
from buildkit.accelerate.nvcc import Step
from buildkit.base import files
from buildkit.shim import depfile
from buildkit.shim.task import Task

_DIRECTIVE = rb"#[ \t]*(?P<word>\w*)(?P<text>(?:\\\r?\n|/\*(?s:.*?)\*/|.)*)"
_NO_CODE = re.compile(rb"\s+|%s|%s" % (cpp_text.COMMENT, _DIRECTIVE))
_INCLUDE = rb"(?:^|\*/)[ \t]*#[ \t]*(?:include|import|embed)"
_READS_A_FILE = re.compile(_INCLUDE + rb"|has_include", re.MULTILINE | re.IGNORECASE)
# Any name but one in angle brackets may be looked for beside the source.
_LOOKS_BESIDE = re.compile(rb"(?:%s\w*\b|has_include\w*\s*\()\s*[^<\s]" % _INCLUDE, re.IGNORECASE)
_QUOTED = re.compile(rb'\s*"([^"\n]+)"')
_COUNT = re.compile(rb"^buildkit_count\s+(\d+)$", re.MULTILINE)
# Beside an opening: its macros, and its text as the device's front end and the host's are to read it.
_MACROS, _FOR_DEVICE, _FOR_HOST = ".macros", ".device", ".host"


class Text(NamedTuple):
    """A preprocessed source. With no `opening`, all of it is in `rest`."""

    opening: headers.Header | None
    rest: bytes
    listed: list[str]
    # The rest with every __LINE__ as 0, which is the same wherever its lines move to. Only the host needs it.
    unnumbered: bytes = b""

    def opening_for(self, *, device: bool) -> bytes:
        return files.read(self._path(device)) if self.opening else b""

    def identity(self, *, device: bool) -> str:
        return self.opening.digests[self._path(device)] if self.opening else ""

    def _path(self, device: bool) -> str:
        assert self.opening
        return self.opening.path + (_FOR_DEVICE if device else _FOR_HOST)


def run(task: Task, step: Step, *, is_for_host: bool) -> Text:
    source, (*command, _, _, output) = task.command.source, step.argv
    content = files.read(source).removeprefix(b"\xef\xbb\xbf")
    if not (found := opening_of(content, source)):
        listing = task.new_temporary(".d")
        step.run(task, "-MD", "-MF", listing)
        return Text(None, files.read(output), depfile.read(listing))

    opening, end = found
    # The opening names the headers beside the source by their absolute paths, and a build does not.
    as_given = os.path.join(os.path.dirname(source), "")
    absolute = os.path.abspath(as_given) + "/"

    def finish(path: str) -> bool:
        step._replace(argv=command).run(task, "-dM", "-w", path, "-o", path + _MACROS)
        text = files.read(path + headers.SUFFIX).replace(os.fsencode(path), os.fsencode(source))
        text = text.replace(b'"%s' % os.fsencode(absolute), b'"%s' % os.fsencode(as_given))
        counted = b"#if __COUNTER__\n#endif\n" * int(_COUNT.findall(text)[-1])
        files.write(path + _MACROS, b"#pragma GCC system_header\n" + files.read(path + _MACROS) + counted)
        files.write(path + headers.SUFFIX, b"")
        text = _COUNT.sub(b"", text)
        files.write(path + _FOR_HOST, instances.without_bodies(text) if is_for_host else b"")
        files.write(path + _FOR_DEVICE, b"" if is_for_host else instances.guarded_for_nvcc(text))
        return True

    precompile = ["env", *step.variables, *command, f"-ffile-prefix-map={absolute}={as_given}"]
    recipe = headers.Recipe(
        precompile, lambda path: ["-MD", "-MF", path], finish, (_MACROS, _FOR_DEVICE, _FOR_HOST)
    )
    header = headers.get(task, _at_line(1, source) + opening + b"\nbuildkit_count __COUNTER__\n", recipe)
    path = task.new_temporary(".cu")
    files.write(path, _at_line(content.count(b"\n", 0, end) + 1, source) + content[end:])
    bare = step._replace(argv=[*_without_macros(command), "-undef", "-w", "-imacros", header.path + _MACROS])

    def rest(*options: str) -> bytes:
        made = task.new_temporary(".ii")
        bare.run(task, *options, path, "-o", made)
        text = files.read(made)
        # What comes before is about temporary files.
        return text[text.index(b"\n# ", text.rindex(os.fsencode(path))) :]

    variants = [rest, lambda: rest("-D__LINE__=0")] if is_for_host else [rest]
    numbered, *unnumbered = task.processes.together(variants)
    return Text(header, numbered, header.listed, *unnumbered)


def opening_of(content: bytes, source: str) -> tuple[bytes, int] | None:
    """A source's directives up to its last include, to be read from any folder; and their end.

    None if the rest includes a file too: the opening's macros do not say which are to be read only once.
    """
    pieces, whole, end, position, depth, has_include = list[bytes](), 0, 0, 0, 0, False
    while piece := _NO_CODE.match(content, position):
        word, text, position = piece["word"] or b"", piece["text"] or b"", piece.end()
        quoted = _QUOTED.match(text) if word == b"include" else None
        if _LOOKS_BESIDE.search(piece[0]) and not quoted:
            break
        folder = os.path.abspath(os.path.dirname(source))
        absolute = os.path.join(folder, os.fsdecode(quoted[1])) if quoted else ""
        is_beside = os.path.isfile(absolute)
        pieces.append(b'#include "%s"' % os.fsencode(absolute) if is_beside else piece[0])
        depth += word.startswith(b"if") - (word == b"endif")
        has_include |= word == b"include"
        if has_include and not depth:
            whole, end, has_include = len(pieces), position, False
    return None if _READS_A_FILE.search(content, end) else (b"".join(pieces[:whole]), end)


def _at_line(number: int, source: str) -> bytes:
    return b'#line %d "%s"\n' % (number, re.sub(rb'["\\]', rb"\\\g<0>", os.fsencode(source)))


def _without_macros(command: list[str]) -> list[str]:
    """The preprocessor's command without what the opening's macros stand for."""
    kept, words = [], iter(command)
    for word in words:
        if word in ("-D", "-U", "-include", "-imacros"):
            next(words)
        elif not word.startswith(("-D", "-U")):
            kept.append(word)
    return kept
