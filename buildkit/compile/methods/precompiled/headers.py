"""Precompiled headers, valid for as long as the content of all that went into them is the same.

Compilers check one by size and mtime at best, which both misses edits and refuses a mere touch.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable
from typing import NamedTuple

from buildkit.base import digests, files
from buildkit.compile import cache, depfile, inputs
from buildkit.compile.methods.api import Declined, Failed, Task
from buildkit.compile.methods.precompiled import pragmas
from buildkit.compile.processes import KILLED
from buildkit.compile.toolchain import Job

SUFFIX = ".gch"  # GCC finds it by this name, and clang takes any.
FREE_BYTES_NEEDED = 3 << 30
PREFETCH_BYTES = 1 << 20  # The kernel reads little more than this for one request.
# A precompiled header would freeze these at values that are not the source's.
FROZEN = re.compile(rb"__(?:TIME|DATE|TIMESTAMP|BASE_FILE|INCLUDE_LEVEL)__")


class Header(NamedTuple):
    """`path` holds the text, and `path + SUFFIX` its compiled form, unless there is an `obstacle`."""

    path: str
    obstacle: str
    stderr: str
    listed: list[str]
    pushed_macros: list[str]
    reads: dict[str, str]
    absent: list[str]
    digests: dict[str, str]  # Of those two files, and of any that the recipe left beside them.


class Recipe(NamedTuple):
    """How one compiler does it. Each command takes its input after these words."""

    preprocess: Callable[[str], Job]  # Given where to list the files that it reads.
    precompile: Job
    # Given the header's path, its preprocessed text and its files: what its compiled form has lost, if anything.
    loss: Callable[[str, bytes, list[bytes]], str] = lambda path, preprocessed, texts: ""
    suffixes: tuple[str, ...] = ()  # Of what `loss` leaves beside the header.


def get(task: Task, text: bytes, recipe: Recipe, *, make: bool = True) -> Header | None:
    """None if `text` does not compile, which the source's own compile will explain; or if it is not made."""
    key = _key(task, text, recipe)
    # Sources that open alike start together, and one of them does the work.
    with task.processes.alone(key):
        if known := task.cache.fact(key):
            header = Header(*known)
            if _holds(task, header):
                for path in header.digests:
                    _prefetch(path)
                return header
            for path in header.digests:
                files.remove(path)
        made = _make(task, text, recipe) if make else None
        if made:
            task.cache.set_fact(key, made)
        return made


def last_made(task: Task, text: bytes, recipe: Recipe) -> Header | None:
    """Not known to be valid still. A compile may start on it, but counts only if `get` gives the same."""
    known = task.cache.fact(_key(task, text, recipe))
    return Header(*known) if known else None


def _key(task: Task, text: bytes, recipe: Recipe) -> str:
    return digests.of_values(
        "header", task.toolchain.digest(), task.command.cwd, recipe.precompile, text.hex()
    )


def _holds(task: Task, header: Header) -> bool:
    try:
        cache.touch(header.path)
        if any(task.cache.digest(path) != digest for path, digest in header.digests.items()):
            return False
    except OSError:
        return False
    return inputs.have_digests(header.reads) and not any(os.access(path, os.F_OK) for path in header.absent)


def _prefetch(path: str) -> None:
    """Compilers map a header and touch it at random, which is slow once it has left the page cache."""
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        for offset in range(0, os.path.getsize(path), PREFETCH_BYTES):
            os.posix_fadvise(stream.fileno(), offset, PREFETCH_BYTES, os.POSIX_FADV_WILLNEED)


def _make(task: Task, text: bytes, recipe: Recipe) -> Header | None:
    """A new header has a name of its own, so no reader ever sees it replaced."""
    command, path = task.command, task.cache.path("headers", os.urandom(12).hex() + ".h")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    cache.trim(task.cache.folder, min(cache.LIMIT_BYTES, shutil.disk_usage(task.cache.folder).free))
    if shutil.disk_usage(task.cache.folder).free < FREE_BYTES_NEEDED and not task.is_sample:
        raise Declined(f"{task.cache.folder} has less than {FREE_BYTES_NEEDED >> 30} GB free")
    with contextlib.ExitStack() as undo:
        suffixes = ("", SUFFIX, *recipe.suffixes)
        for suffix in suffixes:
            undo.callback(files.remove, path + suffix)
        files.write(path, text)
        listing, output = task.new_temporary(".d"), task.new_temporary(".i")
        if _run(task, [*recipe.preprocess(listing), path, "-o", output]) is None:
            return None
        listed = sorted({command.absolute(each) for each in depfile.read(listing)} - {path})
        found = inputs.scan(command, [path, *listed], task.toolchain.folders)
        del found.reads[path]
        preprocessed, stderr = files.read(output), b""
        texts = {each: files.read(each) for each in listed}
        obstacle, pushed = _obstacle(texts, preprocessed), sorted(pragmas.unpopped(list(texts.values())))
        if not obstacle:
            messages = _run(task, [*recipe.precompile, path, "-o", path + SUFFIX])
            if messages is None:
                return None
            obstacle, stderr = recipe.loss(path, preprocessed, list(texts.values())), messages
        if not task.is_sample:  # Its sources were written after the compile began.
            inputs.check_unchanged(found, task.toolchain.reads, task.started_ns)
        digests = {path + each: task.cache.digest(path + each) for each in suffixes if not obstacle}
        if not obstacle:
            undo.pop_all()
        absent = sorted(found.absent)
        return Header(path, obstacle, os.fsdecode(stderr), listed, pushed, found.reads, absent, digests)


def _obstacle(texts: dict[str, bytes], preprocessed: bytes) -> str:
    for path, text in texts.items():
        if frozen := FROZEN.search(text):
            return f"{os.path.basename(path)} uses {frozen[0].decode()}"
    pragma = pragmas.lasting(preprocessed)
    return f"they leave `#pragma {pragma}` in force" if pragma else ""


def _run(task: Task, argv: Job) -> bytes | None:
    """Its messages, or None if it failed."""
    done = task.processes.run(argv)
    if done.code == KILLED:
        raise Failed(*done)
    return None if done.code else done.stderr
