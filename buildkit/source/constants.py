"""`--set`: gives one constant of the C++ or Python sources another value, in the overlay only."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from buildkit.accelerate.draft import cpp_text
from buildkit.base import digests, files, mounts, stats
from buildkit.base.errors import UsageError, some
from buildkit.model.project import Project
from buildkit.model.snapshot import SOURCE_SUFFIXES, Snapshot

_CODE_SUFFIXES = tuple(suffix for suffix in SOURCE_SUFFIXES if "cmake" not in suffix.lower())
_CHOICE = re.compile(r"(?:(?P<file>.+?):(?:(?P<line>\d+):)?)?(?P<name>[A-Za-z_]\w*)")
_COMMENT_OR_LITERAL = re.compile(rb"%s|(%s)" % (cpp_text.COMMENT, cpp_text.LITERAL))
_MACRO = rb"^(?:\xef\xbb\xbf)?[ \t]*#[ \t]*define[ \t]+%s(?:[ \t]|\\\r?\n)+(?!\\\r?\n)(\S(?:(?:\\\r?\n|[^\r\n])*\S)?)"
_NEXT_DECLARATOR = re.compile(rb",\s*\w+\s*(=[^=]|\{)")


class Definition(NamedTuple):
    path: str
    line: int
    # Of its value, in the file.
    start: int
    end: int
    is_macro: bool
    is_default: bool = False
    # If its value starts on a later line.
    line_of_name: int = 0


class Value(NamedTuple):
    """A value that `--set` has given."""

    name: str
    path: str
    line: int
    # What the preprocessor prints for it, with macros kept.
    pattern: bytes

    def is_in(self, preprocessed: bytes | None) -> bool:
        """Whether the value is in the preprocessor's output; also if that could not be asked."""
        return preprocessed is None or bool(re.search(self.pattern, preprocessed))


def conditional(project: Project, snapshot: Snapshot) -> Iterator[Value]:
    """The values whose definitions stand in an `#if`, and so may not be compiled."""
    for word, value in project.constants.items():
        found, name = _only(word, snapshot.replaced), word.rpartition(":")[2]
        above = snapshot.replaced[found.path][: found.start]
        if found.path.endswith(".py"):
            continue
        if len(re.findall(rb"#\s*if", above)) > len(re.findall(rb"(?m)^[ \t]*#\s*endif", above)):
            spelled = r"\s*".join(map(re.escape, "".join(value.split())))
            # In a constexpr, a name in the value may be a macro, which is replaced.
            is_literal = found.is_macro or not re.search(r"\b[A-Z_]", value)
            start = rf"#define {name}\s+" if found.is_macro else rf"\b{name}\s*[={{]\s*"
            pattern = start + (rf"{spelled}(?![\w.])" if is_literal else "")
            yield Value(name, found.path, found.line, os.fsencode(pattern))


def applied(project: Project, snapshot: Snapshot) -> Snapshot:
    if not project.constants:
        return snapshot
    texts = _sources(project, snapshot)
    replaced: dict[str, bytes] = {}
    for word, value in project.constants.items():
        found = _only(word, texts)
        texts[found.path] = replaced[found.path] = _with_value(texts[found.path], found, value)
    entries = dict(snapshot.files)
    for path, text in replaced.items():
        entries[path] = entries[path]._replace(digest=digests.of_bytes(text))
    return msgspec.structs.replace(snapshot, files=entries, replaced=replaced)


def edits(project: Project, snapshot: Snapshot, values: Mapping[str, str]) -> list[tuple[str, str]]:
    """For each of these values: where its definition stands, and that line as it would then read."""
    texts, lines = _sources(project, snapshot), []
    for word, value in values.items():
        found = _only(word, texts)
        texts[found.path] = text = _with_value(texts[found.path], found, value)
        start, end = text.rfind(b"\n", 0, found.start) + 1, found.start + len(os.fsencode(value))
        rest = text[end:].partition(b"\n")[0]
        lines.append((f"{found.path}:{found.line}", os.fsdecode(text[start:end] + rest).strip()))
    return lines


def _sources(project: Project, snapshot: Snapshot) -> dict[str, bytes]:
    """The text of each source that git does not ignore: hipify leaves its copies among those that it does."""
    checkout, entries = project.checkout, snapshot.files
    paths = [path for path in entries if path.endswith(_CODE_SUFFIXES) and not entries[path].ignored]
    paths += (path for path in entries if path.endswith(".py") and project.path_from_checkout(path))
    texts = stats.each(lambda path: files.read(checkout / path), paths, remote=mounts.is_remote(checkout))
    return dict(zip(paths, texts, strict=True))


def _only(word: str, texts: Mapping[str, bytes]) -> Definition:
    """The one definition that NAME, FILE:NAME or FILE:LINE:NAME means."""
    if not (choice := _CHOICE.fullmatch(word)):
        hint = "Write NAME, FILE:NAME or FILE:LINE:NAME."
        raise UsageError("usage", f"--set: '{word}' is no name of a constant", hint)
    name, file = choice["name"], os.path.normpath(choice["file"] or ".")
    naming = [path for path, text in texts.items() if name.encode() in text]
    named = (path for path in naming if file == "." or f"/{path}".endswith(f"/{file}"))
    in_file = [each for path in named for each in _find(path, texts[path], name)]
    everywhere = in_file or [each for path in naming for each in _find(path, texts[path], name)]
    if not everywhere:
        message = f"no #define, constexpr, template's default or Python constant in the checkout gives {name} a value"
        raise UsageError("unknown-constant", message, "Check its spelling. For a CMake variable, use -D.")
    found = [each for each in in_file if int(choice["line"] or each.line) in (each.line, each.line_of_name)]
    found = [each for each in found if not each.path.endswith(".py")] or found
    # Templates often have a parameter that is named after a constant. Its line chooses it.
    found = [each for each in found if not each.is_default] or found
    if len(found) == 1:
        return found[0]
    places = some((f"{each.path}:{each.line}" for each in found or everywhere), 20)
    first, *others = found or everywhere
    line = f"{first.line}:" if any(each.path == first.path for each in others) else ""
    where = f"{len(found)} times" if found else f"not in {word.rpartition(':')[0]}, but"
    hint = f"Choose one, as in --set {first.path}:{line}{name}=VALUE."
    kind = "ambiguous-constant" if found else "unknown-constant"
    raise UsageError(kind, f"{name} is defined {where} at {places}", hint)


def _find(path: str, text: bytes, name: str) -> Iterator[Definition]:
    if path.endswith(".py"):
        yield from _find_in_python(path, text, name)
        return

    def blanked(found: re.Match[bytes]) -> bytes:
        return (b'"' if found[1] else b" ") * len(found[0])

    code, word = _COMMENT_OR_LITERAL.sub(blanked, text), name.encode()
    for found in re.finditer(_MACRO % word, code, re.MULTILINE):
        yield Definition(path, text.count(b"\n", 0, found.start()) + 1, *found.span(1), is_macro=True)
    for found in re.finditer(rb"\b%s\s*(=(?!=)\s*|\{\s*)" % word, code):
        statement = max(code.rfind(mark, 0, found.start()) for mark in (b";", b"{", b"}")) + 1
        before = code[statement : found.start()]
        line = text.count(b"\n", 0, found.start()) + 1
        if _is_in_template_heading(before) and found[1].startswith(b"="):
            yield Definition(
                path, line, found.end(), _end_of_default(code, found.end()), False, is_default=True
            )
        # Not a default argument of a constexpr function, nor anything in an `if constexpr`.
        elif re.search(rb"\bconstexpr\b(?!\s*\()", before) and before.count(b"(") == before.count(b")"):
            yield Definition(path, line, found.end(), _end_of_value(code, found.end()), is_macro=False)


def _find_in_python(path: str, text: bytes, name: str) -> Iterator[Definition]:
    """Assignments; and as defaults, numbers for a keyword, a parameter or a key of that name."""
    import ast

    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):
        return
    bom = len(text) - len(text.removeprefix(b"\xef\xbb\xbf"))
    starts = list(itertools.accumulate(map(len, text[bom:].splitlines(keepends=True)), initial=bom))

    def defined_by(value: "ast.expr", *, is_default: bool) -> Definition:
        if (
            isinstance(value, ast.Call)
            and ast.unparse(value.func).endswith("constexpr")
            and len(value.args) == 1
        ):
            value = value.args[0]
        end = starts[(value.end_lineno or value.lineno) - 1] + (value.end_col_offset or 0)
        return Definition(
            path, value.lineno, starts[value.lineno - 1] + value.col_offset, end, False, is_default
        )

    for node in nodes:
        named: list[tuple[object, ast.expr | None]] = []
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(isinstance(each, ast.Name) and each.id == name for each in targets):
                yield defined_by(node.value, is_default=False)._replace(line_of_name=node.lineno)
        elif isinstance(node, ast.keyword):
            named = [(node.arg, node.value)]
        elif isinstance(node, ast.Dict):
            named = [
                (getattr(key, "value", None), value)
                for key, value in zip(node.keys, node.values, strict=True)
            ]
        elif isinstance(node, ast.arguments):
            named += zip(
                (each.arg for each in reversed(node.posonlyargs + node.args)),
                reversed(node.defaults),
                strict=False,
            )
            named += zip((each.arg for each in node.kwonlyargs), node.kw_defaults, strict=True)
        literals = (value for key, value in named if key == name and isinstance(value, ast.Constant))
        yield from (defined_by(value, is_default=True) for value in literals)


def _is_in_template_heading(before: bytes) -> bool:
    """Whether a statement that starts so is amid the parameters of a `template <`."""
    heading = re.search(rb"\btemplate\s*<", before)
    return heading is not None and all(mark[0] == b"," for mark in _ends_of_arguments(before, heading.end()))


def _end_of_default(code: bytes, start: int) -> int:
    end = next((mark.start() for mark in _ends_of_arguments(code, start)), start)
    return start + len(code[start:end].rstrip())


def _ends_of_arguments(code: bytes, start: int) -> Iterator[re.Match[bytes]]:
    """The commas of a template's list, and its closing `>`. Only a `<` right after a name opens another."""
    brackets = angles = 0
    for mark in re.compile(rb"[][(){},>]|(?<=\w)<(?![<=])").finditer(code, start):
        brackets += (mark[0] in b"([{") - (mark[0] in b")]}")
        if not (brackets or angles) and mark[0] in b",>":
            yield mark
        elif not brackets:
            angles += (mark[0] == b"<") - (mark[0] == b">")


def _end_of_value(code: bytes, start: int) -> int:
    depth = 0
    for mark in re.compile(rb"[][(){};,]").finditer(code, start):
        depth += (mark[0] in b"([{") - (mark[0] in b")]}")
        if depth < 0 or (not depth and (mark[0] == b";" or _NEXT_DECLARATOR.match(code, mark.start()))):
            return start + len(code[start : mark.start()].rstrip())
    return start


def _with_value(text: bytes, found: Definition, value: str) -> bytes:
    """The text with another value in that definition. Every line keeps its number."""
    old = text[found.start : found.end]
    newline = b" \\\n" if found.is_macro or b"\\\n" in old else b"\n"
    return text[: found.start] + os.fsencode(value) + newline * old.count(b"\n") + text[found.end :]
