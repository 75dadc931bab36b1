"""Gives a pass its last output again, if the edit since then lies in code that this pass makes nothing of.

That is a branch of an `#if` that the pass does not take, or a kernel template that it never names.
The compiler is asked in both cases. Our own reading of the source only decides whether to ask.
"""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from buildkit.base import digests, files
from buildkit.compile import inputs
from buildkit.compile.methods import made_once
from buildkit.compile.methods.clang.frontend import EMBED, Pass
from buildkit.compile.methods.clang.unaffected import edits, moved_lines, unused_kernel
from buildkit.compile.methods.clang.unaffected.edits import Edit
from buildkit.compile.methods.precompiled.headers import FROZEN
from buildkit.compile.paths import is_inside

# With these, the time or a file's very bytes reach the code.
NOT_ONLY_TOKENS = re.compile(FROZEN.pattern + b"|" + EMBED.pattern)
# Bytes of output. On instantiated libraries, compiling less than this is as quick as parsing twice.
WORTH_PROVING = 600_000


class _Last(NamedTuple):
    reads: dict[str, str]
    texts: dict[str, bytes]  # Of those that are the project's.
    outputs: list[bytes]
    is_split: bool


def or_else(step: Pass, method: str, compile: Callable[[], list[str]]) -> list[str]:
    """`compile` returns the files that it made."""
    task = step.task
    # Debug info holds a checksum of each file.
    if task.is_sample or any(word.startswith("-debug-info-kind=") for word in step.options):
        return compile()
    command = task.command
    key = digests.of_values(
        "pass", method, task.toolchain.digest(), command.cwd, command.source, command.flags, step.options
    )
    last = _load(task.cache.get("passes", key))
    if last and _is_unaffected(step, last):
        paths = [task.new_temporary(".o") for _ in last.outputs] if last.is_split else [step.output]
        for path, content in zip(paths, last.outputs, strict=True):
            files.write(path, content)
        step.listed = list(last.reads)
    else:
        paths = compile()
    if not step.stderr:  # Messages would have to follow the edit.
        task.cache.put("passes", key, _entry(step, paths))
    return paths


def _is_unaffected(step: Pass, last: _Last) -> bool:
    changed = [path for path, digest in last.reads.items() if not inputs.have_digests({path: digest})]
    found = [edits.between(path, last.texts.get(path)) for path in changed]
    known = [edit for edit in found if edit]
    if len(known) < len(found) or any(NOT_ONLY_TOKENS.search(text) for text in last.texts.values()):
        return False
    moving = [edit for edit in known if edit.first_moved is not None]
    if moving and not (
        len(known) == 1 and moved_lines.are_worth_checking(moving[0]) and _is_slow(step, last)
    ):
        return False
    in_code = [edit for edit in known if edit.changes]
    kernel = unused_kernel.guess(in_code[0]) if len(in_code) == 1 else None
    may_be_unused = bool(kernel and not any(kernel in output for output in last.outputs))
    # A source's only device pass nearly always takes the branch that its author is editing.
    may_be_skipped = (
        "-fcuda-is-device" not in step.job or len(step.task.toolchain.passes) > 2 or may_be_unused
    )
    is_conditional = all(edit.is_conditional for edit in in_code)
    if (not in_code or (may_be_skipped and is_conditional)) and _are_skipped(step, in_code, last):
        return not moving or moved_lines.change_nothing(step, moving[0], set(last.reads))
    return may_be_unused and _is_slow(step, last) and unused_kernel.holds(step, in_code[0], set(last.reads))


def _is_slow(step: Pass, last: _Last) -> bool:
    is_prepared = step.choice and step.choice.is_instantiated()
    return not is_prepared or sum(map(len, last.outputs)) >= WORTH_PROVING


def _are_skipped(step: Pass, found: list[Edit], last: _Last) -> bool:
    """The list of files also shows that no header has come to shadow another."""
    texts = {edit.path: edit.marked(b"#error") for edit in found}
    return step.preprocess(texts, "-Eonly") == set(last.reads)


def _entry(step: Pass, paths: list[str]) -> bytes:
    task = step.task
    reads = {path: inputs.digest(path) for path in map(task.command.absolute, step.listed)}
    texts = {path: files.read(path) for path in reads if is_inside(path, task.command.work_dir)}
    inputs.check_unchanged(inputs.Reads(reads), {}, task.started_ns)
    index = json.dumps([reads, list(texts), paths != [step.output]]).encode()
    return made_once.pack([index, *texts.values(), *map(files.read, paths)])


def _load(entry: bytes | None) -> _Last | None:
    if not entry:
        return None
    index, *parts = made_once.unpack(entry)
    reads, paths, is_split = json.loads(index)
    return _Last(reads, dict(zip(paths, parts, strict=False)), parts[len(paths) :], is_split)
