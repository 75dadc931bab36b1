"""Precompiled headers, valid for as long as the content of all that went into them is the same.

Compilers check one by size and mtime at best, which both misses edits and refuses a mere touch.
"""

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable
from typing import NamedTuple

from buildkit.base import digests, files, stats
from buildkit.shim import cache, depfile, inputs, version
from buildkit.shim.command import is_inside
from buildkit.shim.processes import KILLED
from buildkit.shim.task import Declined, Failed, Task
from buildkit.shim.toolchain import Job

SUFFIX = ".gch"  # GCC finds it by this name, and clang takes any.
FREE_BYTES_NEEDED = 3 << 30
PREFETCH_BYTES = 1 << 20  # The kernel reads little more than this for one request.


class Header(NamedTuple):
    """A precompiled header: `path` holds its text, and `path + SUFFIX` its compiled form."""

    path: str
    stderr: str
    listed: list[str]
    reads: dict[str, str]
    absent: list[str]
    digests: dict[str, str]  # Of those two files, and of any that the recipe left beside them.
    # While the stats of `reads` are these, in this boot, their content need not be read again.
    signatures: dict[str, str]
    boot: str
    may_embed: bool

    def scanned(self) -> inputs.Reads:
        """The header's inputs, which a compile on it need not scan again. Empty if one may embed another file."""
        return inputs.Reads() if self.may_embed else inputs.Reads(self.reads, set(self.absent))


def _gcc_listing_to(path: str) -> Job:
    return ["-MD", "-MF", path]


class Recipe(NamedTuple):
    """How one compiler makes a header."""

    precompile: Job  # The command, without its input and its output.
    # The options that have it list the files that it reads, at that path.
    listing: Callable[[str], Job] = _gcc_listing_to
    # Given the header's path once it is compiled. Returns whether it can be used.
    finish: Callable[[str], bool] = lambda path: True
    suffixes: tuple[str, ...] = ()  # Of what `finish` leaves beside the header.


def is_worthwhile(task: Task, text: bytes, least_bytes: int) -> bool:
    """Whether the text includes `least_bytes` of files. This only steers, so a yes is kept whatever they become."""
    if task.is_sample:
        return bool(text)
    cwd, folders = task.command.cwd, task.toolchain.folders
    key = digests.of_values("worthwhile", text.hex(), cwd, folders, least_bytes)
    if task.cache.fact(key):
        return True
    totals = itertools.accumulate(size for _, size in inputs.included(text, cwd, folders))
    is_heavy = any(total >= least_bytes for total in totals)
    task.cache.set_fact(key, is_heavy)
    return is_heavy


def find(task: Task, text: bytes, recipe: Recipe) -> Header | None:
    """The header of this text, if one was made and still holds."""
    header = _last_made(task, _key(task, text, recipe))
    if not (header and _holds(task, header)):
        return None
    for path in header.digests:
        _prefetch(path)
    return header


def get(task: Task, text: bytes, recipe: Recipe) -> Header:
    """Finds the header, or makes it."""
    key = _key(task, text, recipe)
    # Sources that open alike start together, and one of them does the work.
    with task.processes.alone(key):
        if header := find(task, text, recipe):
            return header
        if outdated := _last_made(task, key):
            for path in outdated.digests:
                files.remove(path)
        header = _make(task, text, recipe)
        task.cache.set_fact(key, header)
        return header


def _key(task: Task, text: bytes, recipe: Recipe) -> str:
    tools = version.draft_digest(), task.toolchain.digest()
    return digests.of_values("header", *tools, task.command.cwd, recipe.precompile, digests.of_bytes(text))


def _last_made(task: Task, key: str) -> Header | None:
    known = task.cache.fact(key)
    return Header(*known) if known else None


def _holds(task: Task, header: Header) -> bool:
    try:
        cache.touch(header.path)
        if any(task.cache.digest(path) != digest for path, digest in header.digests.items()):
            return False
    except OSError:
        return False
    expected = {path: stats.Signature(bytes.fromhex(text)) for path, text in header.signatures.items()}
    touched = stats.differing(stats.batched(expected)) if header.boot == stats.boot() else header.reads
    is_same = inputs.have_digests({path: header.reads[path] for path in touched})
    return is_same and not any(os.access(path, os.F_OK) for path in header.absent)


def _prefetch(path: str) -> None:
    """Reads a header ahead: compilers touch it at random, which is slow once it has left the page cache."""
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        for offset in range(0, os.path.getsize(path), PREFETCH_BYTES):
            os.posix_fadvise(stream.fileno(), offset, PREFETCH_BYTES, os.POSIX_FADV_WILLNEED)


def _make(task: Task, text: bytes, recipe: Recipe) -> Header:
    """Precompiles the text under a new name, so that no reader ever sees a header replaced."""
    command, path = task.command, task.cache.path("headers", os.urandom(12).hex() + ".h")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    cache.trim(task.cache.folder, min(cache.LIMIT_BYTES, shutil.disk_usage(task.cache.folder).free))
    if shutil.disk_usage(task.cache.folder).free < FREE_BYTES_NEEDED and not task.is_sample:
        raise Declined(f"{task.cache.folder} has less than {FREE_BYTES_NEEDED >> 30} GB free")
    with contextlib.ExitStack() as undo:
        paths = [path + suffix for suffix in ("", SUFFIX, *recipe.suffixes)]
        for each in paths:
            undo.callback(files.remove, each)
        files.write(path, text)
        listing = task.new_temporary(".d")
        done = task.processes.run([*recipe.precompile, *recipe.listing(listing), path, "-o", path + SUFFIX])
        if done.code == KILLED:
            raise Failed(*done)
        if done.code or not recipe.finish(path):  # The source's own compile will explain why.
            raise Declined("the libraries that it includes do not compile by themselves")
        listed = sorted({command.absolute(each) for each in depfile.read(listing)} - {path})
        found = inputs.scan(command, [path, *listed], task.toolchain.folders)
        del found.reads[path]
        signatures = {each: (stats.signature(each) or b"").hex() for each in found.reads}
        if not task.is_sample:  # Its sources were written after the compile began.
            inputs.check_unchanged(found, task.toolchain.reads, task.started_ns)
        own = {each: task.cache.digest(each) for each in paths}
        undo.pop_all()
        # No library will appear beside the header's own text.
        absent = sorted(each for each in found.absent if not is_inside(each, task.cache.folder))
        facts = own, signatures, stats.boot(), inputs.may_embed(found.reads)
        return Header(path, os.fsdecode(done.stderr), listed, found.reads, absent, *facts)
