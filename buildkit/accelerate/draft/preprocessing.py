"""Preprocesses a CUDA source in two parts: its opening includes, which are kept, and the rest on their macros."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from buildkit.accelerate.draft import cpp_text, headers, instances
from buildkit.accelerate.nvcc import Step
from buildkit.base import digests, files
from buildkit.shim import depfile
from buildkit.shim.task import Task
from buildkit.shim.toolchain import without

_NO_CODE = re.compile(rb"\s+|%s|%s" % (cpp_text.COMMENT, cpp_text.DIRECTIVE))
_INCLUDE = rb"(?:^|\*/)[ \t]*#[ \t]*(?:include|import|embed)"
_READS_A_FILE = re.compile(_INCLUDE + rb"|has_include", re.MULTILINE | re.IGNORECASE)
# Any name but one in angle brackets may be looked for beside the source.
_LOOKS_BESIDE = re.compile(rb"(?:%s\w*\b|has_include\w*\s*\()\s*[^<\s]" % _INCLUDE, re.IGNORECASE)
_QUOTED = re.compile(rb'\s*"([^"\n]+)"')
_COUNT = re.compile(rb"^buildkit_count\s+(\d+)$", re.MULTILINE)
# The header's compiled form is the preprocessed opening. Beside it lie the macros that hold at its end.
_MACROS = ".macros"
_DEFINING = dict.fromkeys(["-D", "-U", "-include", "-imacros"], 1)


class Text(NamedTuple):
    """A preprocessed source, as one front end is to read it. With no `header`, all of it is in `rest`."""

    header: headers.Header | None
    rest: bytes
    listed: list[str]
    # The rest with every __LINE__ as 0, which is the same wherever its lines move to. Only the host needs it.
    unnumbered: bytes = b""
    # What says which instances are wanted. Only the device needs it.
    declarations: bytes = b""

    def opening(self, source: str) -> bytes:
        """All that comes before the rest."""
        kept = files.read(self.header.path + headers.SUFFIX) if self.header else b""
        return b'# 1 "%s"\n%s%s\n' % (os.fsencode(source), self.declarations, kept)

    def opening_digest(self) -> str:
        kept = self.header.digests[self.header.path + headers.SUFFIX] if self.header else ""
        return digests.of_values(self.declarations.hex(), kept)


def run(task: Task, step: Step, *, is_for_host: bool) -> Text:
    """Preprocesses the source. The host gets no kernel's body, and the device gets them guarded."""
    source, (*command, _, _, output) = task.command.source, step.argv
    edited = instances.without_bodies if is_for_host else instances.guarded_for_nvcc
    content = files.read(source).removeprefix(cpp_text.BOM)
    if not (found := opening_of(content, source)):
        listing = task.new_temporary(".d")
        step.run(task, "-MD", "-MF", listing)
        return Text(None, edited(files.read(output)), depfile.read(listing))

    opening, end = found
    header = _header(task, step._replace(argv=command), opening, edited)
    path = task.new_temporary(".cu")
    files.write(path, _at_line(content.count(b"\n", 0, end) + 1, source) + content[end:])
    # The opening's macros stand for those of the command.
    words = [word for word in without(command, _DEFINING) if not word.startswith(("-D", "-U"))]
    bare = step._replace(argv=[*words, "-undef", "-w", "-imacros", header.path + _MACROS])

    def rest(*options: str) -> bytes:
        made = task.new_temporary(".ii")
        bare.run(task, *options, path, "-o", made)
        text = files.read(made)
        # What comes before is about temporary files.
        return text[text.index(b"\n# ", text.rindex(os.fsencode(path))) :]

    variants = [rest, lambda: rest("-D__LINE__=0")] if is_for_host else [rest]
    numbered, *unnumbered = task.processes.together(variants)
    return Text(header, edited(numbered), header.listed, *unnumbered)


def _header(
    task: Task, preprocessor: Step, opening: bytes, edited: Callable[[bytes], bytes]
) -> headers.Header:
    """Preprocesses the opening, unless that is kept."""
    source = task.command.source
    # The opening names the headers beside the source by their absolute paths, and a build does not.
    as_given = os.path.join(os.path.dirname(source), "")
    absolute = os.path.abspath(as_given) + "/"

    def finish(path: str) -> bool:
        preprocessor.run(task, "-dM", "-w", path, "-o", path + _MACROS)
        text = files.read(path + headers.SUFFIX).replace(os.fsencode(path), os.fsencode(source))
        text = text.replace(b'"%s' % os.fsencode(absolute), b'"%s' % os.fsencode(as_given))
        counted = b"#if __COUNTER__\n#endif\n" * int(_COUNT.findall(text)[-1])
        files.write(path + _MACROS, b"#pragma GCC system_header\n" + files.read(path + _MACROS) + counted)
        files.write(path + headers.SUFFIX, edited(_COUNT.sub(b"", text)))
        return True

    command = preprocessor.command(f"-ffile-prefix-map={absolute}={as_given}")
    recipe = headers.Recipe(command, finish=finish, suffixes=(_MACROS,))
    return headers.get(task, _at_line(1, source) + opening + b"\nbuildkit_count __COUNTER__\n", recipe)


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
