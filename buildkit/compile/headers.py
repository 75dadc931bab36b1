"""Precompiled headers, valid for as long as the content of all that went into them is the same.

Compilers check one by size and mtime at best, which both misses edits and refuses a mere touch.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable
from typing import Any, NamedTuple

from buildkit.compile import cache, depfile, files, inputs
from buildkit.compile.preamble import Layer
from buildkit.compile.processes import KILLED
from buildkit.compile.task import Declined, Failed, Task
from buildkit.compile.toolchain import Job

SUFFIX = ".gch"  # GCC finds it by this name, and clang takes any.
FREE_BYTES_NEEDED = 3 << 30
# A precompiled header would freeze these, or lose their effect.
NOT_PRESERVED = re.compile(
    rb"__(?:TIME|DATE|TIMESTAMP|BASE_FILE|INCLUDE_LEVEL)__|visibility\s+push|push_macro"
)


class Header(NamedTuple):
    """A layer and those before it. `path` holds the text; `path + SUFFIX` is its compiled form."""

    path: str
    end: int
    stderr: bytes
    listed: list[str]


# From a layer, the header before it, the path of its text and a depfile: the command, but for `-o`.
Recipe = Callable[[Layer, Header | None, str, str], Job]


def precompile(
    task: Task, layer: Layer, before: Header | None, identity: Job, recipe: Recipe | None
) -> Header | None:
    """The layer on top of `before`. None if it does not compile: the source's own compile will say why.

    Without a recipe, only a header that exists already is used.
    """
    command, below = task.command, before.path if before else None
    key = files.key(task.toolchain.digest(), command.cwd, identity, layer.text.hex(), layer.in_project, below)
    record = task.cache.fact(key)
    if not (record and _holds(task, record)):
        for suffix in ("", SUFFIX) if record else ():
            files.remove(task.cache.path("headers", record["name"] + suffix))
        record = _build(task, layer, before, recipe) if recipe else None
        if not record:
            return None
        task.cache.set_fact(key, record)
    if not record["usable"]:
        return None
    stderr, listed = (before.stderr, before.listed) if before else (b"", [])
    return Header(
        task.cache.path("headers", record["name"]),
        layer.end,
        stderr + os.fsencode(record["stderr"]),
        listed + record["listed"],
    )


def is_ours(task: Task, path: str) -> bool:
    return files.is_inside(path, task.cache.folder_of("headers"))


def _holds(task: Task, record: Any) -> bool:
    try:
        for suffix, digest in record["files"].items():
            task.cache.touch("headers", record["name"] + suffix)
            if files.digest_file(task.cache.path("headers", record["name"] + suffix)) != digest:
                return False
    except OSError:
        return False
    return inputs.have_digests(record["reads"]) and not any(
        os.access(path, os.F_OK) for path in record["absent"]
    )


def _build(task: Task, layer: Layer, before: Header | None, recipe: Recipe) -> Any:
    """The record of a new header. It has a name of its own, so no reader ever sees it replaced."""
    name = os.urandom(12).hex() + ".h"
    path, listing = task.cache.path("headers", name), task.temporary(name + ".d")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    cache.trim(task.cache.folder, min(cache.LIMIT_BYTES, shutil.disk_usage(task.cache.folder).free))
    if shutil.disk_usage(task.cache.folder).free < FREE_BYTES_NEEDED and not task.eager:
        raise Declined(f"{task.cache.folder} has less than {FREE_BYTES_NEEDED >> 30} GB free")
    with contextlib.ExitStack() as undo:
        undo.callback(files.remove, path)
        undo.callback(files.remove, path + SUFFIX)
        files.write(path, layer.text)
        done = task.processes.run([*recipe(layer, before, path, listing), "-o", path + SUFFIX])
        if done.code == KILLED:
            raise Failed(*done)
        if done.code:
            return None
        command = task.command
        listed = {command.absolute(each) for each in depfile.read(listing)}
        listed -= {each for each in listed if is_ours(task, each)} | {command.absolute(command.source)}
        listed -= set(before.listed if before else ())
        # Headers of the layer before count too: one without a guard may have been entered again.
        found = inputs.scan(
            command, [path, *listed, *(before.listed if before else ())], task.toolchain.folders
        )
        del found.reads[path]
        own = (each for each in listed if files.is_inside(each, command.work_dir))
        usable = not any(NOT_PRESERVED.search(files.read(each)) for each in own)
        if not task.eager:  # The proof writes its own sources.
            inputs.check_unchanged(found, task.toolchain.reads, task.started_ns)
        record = {
            "name": name,
            "usable": usable,
            "files": {suffix: files.digest_file(path + suffix) for suffix in ("", SUFFIX) if usable},
            "stderr": os.fsdecode(done.stderr),
            "listed": sorted(listed),
            "reads": found.reads,
            "absent": sorted(found.absent),
        }
        if usable:
            undo.pop_all()
        return record
