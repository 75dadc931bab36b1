"""Puts ccache in front of a compile, and believes none of its hits without checking.

ccache cannot see a header that has come to shadow another, nor a file saved while it hashes. So
each result carries a marker line in its stored stderr: a digest of what was read and made, and
the paths that were looked for in vain. A hit counts only if the marker is true here and now.
"""

import functools
import json
import os
import re
import socket
import subprocess
from collections.abc import Callable

from buildkit.base import digests, files
from buildkit.shim import depfile, inputs, settings, version
from buildkit.shim.recording import Recorded
from buildkit.shim.task import Task

MARKER = b"\nbuildkit-inputs: "
ATTEMPTS = 4
OBJECT_LOG, ENTRIES_LOG = "ccache.stats", "team.stats"
REMOTE_ERROR = re.compile(rb"^(remote|secondary)_storage_(error|timeout)$", re.MULTILINE)
TEMPORARY_NAME = re.compile(r"tmpxft_[0-9a-f_]+-\d+")
VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "SOURCE_DATE_EPOCH")  # GCC lists none in a job.
# Variables win over every config file. The rest of the user's settings are left as they are.
FORCED = {
    "CCACHE_BASEDIR": "",
    "CCACHE_COMPILER": "",
    "CCACHE_CPP2": "1",
    "CCACHE_DEPEND": "1",
    "CCACHE_DIRECT": "1",
    "CCACHE_IGNOREHEADERS": "",
    "CCACHE_IGNOREOPTIONS": "",
    "CCACHE_NOHARDLINK": "1",
    "CCACHE_NOHASHDIR": "1",
    "CCACHE_PREFIX": settings.PREFIX,
    "CCACHE_PREFIX_CPP": "",
    "CCACHE_SLOPPINESS": "include_file_ctime,include_file_mtime",
}
OPPOSITES = {f"CCACHE_{name}" for name in ("CC", "NOCPP2", "NODEPEND", "NODIRECT", "HARDLINK", "HASHDIR")}

# What ccache takes for the compile of a shared entry.
COPY = ["-MD", "-MF", "entry.d", "-c", "entry.c", "-o", "entry.o"]


def compile(task: Task, folder: str, make: Callable[[], Recorded]) -> Recorded:
    """Takes the object from ccache, or else from `make`. `folder` holds the prefix script."""
    key, recache = _key(task), task.settings.recache
    for attempt in range(ATTEMPTS):
        recorded, code, stderr = _call(task, folder, key, recache, make)
        if recorded:
            return recorded
        diagnostics, marked, marker = stderr.rpartition(MARKER)
        if code or not marked:
            break
        stored = json.loads(marker.partition(b"\n")[0])
        found = inputs.Reads(_reads(task), set(map(task.command.absolute, stored["absent"])))
        appeared = [path for path in stored["absent"] if os.path.exists(path)]
        if not appeared and stored["digest"] == _digest(task, found):
            return Recorded(stored["method"], diagnostics, found, stored["notes"], cached=True)
        if appeared and attempt < ATTEMPTS - 2:
            # Another key, so that trees with and without the new header do not evict each other.
            key = digests.of_values(key, appeared)
        else:
            recache = True
    recorded = make()
    reason = re.sub(r"://\S*@", "://", stderr.decode(errors="replace").strip().partition("\n")[0])
    recorded.notes.append(f"ccache was not used: {reason or f'it exited with {code}'}")
    return recorded


def remote_failed(task: Task, log: str = OBJECT_LOG) -> bool:
    """Whether ccache has logged an error of its remote storage in this compile."""
    path = task.temporary(log)
    return os.path.exists(path) and bool(REMOTE_ERROR.search(files.read(path)))


def fetch_shared(task: Task, key: str) -> bytes | None:
    """One of the accelerator's entries from ccache's remote storage, of whatever kind that is."""
    return None if task.settings.recache else _copy_through_ccache(task, key, None)


def share(task: Task, key: str, entry: bytes) -> None:
    _copy_through_ccache(task, key, entry)


def _reads(task: Task) -> dict[str, str]:
    """What the restored depfile lists, as it is now."""
    try:
        paths = map(task.command.absolute, depfile.read(task.command.depfile))
        return {path: digests.of_file(path) for path in paths}
    except OSError:
        return {}


def _digest(task: Task, found: inputs.Reads) -> str:
    reads = sorted((task.command.portable(path), digest) for path, digest in found.reads.items())
    return digests.of_values(reads, digests.of_file(task.command.output))


def _key(task: Task) -> str:
    """All but the sources that shapes the object. The jobs show what wrappers and variables added."""
    command, toolchain = task.command, task.toolchain
    jobs = json.dumps([job[1:] for job in toolchain.jobs], ensure_ascii=False)
    temporary = json.dumps(task.processes.temporary, ensure_ascii=False)[1:-1]
    jobs = TEMPORARY_NAME.sub("", re.sub(re.escape(temporary) + '[^"]*', "", jobs))
    for work_dir in (os.path.realpath(command.work_dir), command.work_dir):
        jobs = jobs.replace(json.dumps(work_dir, ensure_ascii=False)[1:-1], "")
    neutral = any("-ffile-prefix-map=" in flag for flag in toolchain.extra)
    return digests.of_values(
        version.accelerator_digest() if task.may_be_accelerated else version.shim_digest(),
        task.settings.accelerate,
        toolchain.digest(),
        command.via,
        command.flags,
        jobs,
        command.cwd.removeprefix(command.work_dir) if neutral else command.cwd,
        sorted(map(command.portable, toolchain.folders)),
        [os.environ.get(name) for name in VARIABLES],
        sorted(map(command.portable, task.declared)),
    )


def _call(
    task: Task, folder: str, key: str, recache: bool, make: Callable[[], Recorded]
) -> tuple[Recorded | None, int, bytes]:
    """Runs ccache once. Returns the compile that it asked for, if any; its exit code; and its stderr."""
    command = task.command
    variables = _environment(key, task.temporary(OBJECT_LOG), recache=recache)
    variables["CCACHE_PATH"] = os.path.relpath(folder)  # CCACHE_PREFIX cannot hold a space.
    variables["BUILDKIT_LAUNCHER_STDERR"] = task.temporary("compiler.stderr")
    argv = [str(task.settings.ccache), *command.argv([], command.depfile)]
    recorded = None
    ours, theirs = socket.socketpair()
    with ours, theirs, open(task.temporary("ccache.stderr"), "wb") as stderr:
        try:
            child = subprocess.Popen(argv, env=variables, stdin=theirs.fileno(), stderr=stderr)
        except OSError as error:
            return None, 127, str(error).encode()
        theirs.close()
        try:
            while ours.recv(1):
                recorded = make()
                if recorded.method == "draft":  # ccache takes this for a failure, and stores nothing.
                    break
                marker = {
                    # An incomplete list of inputs vouches for no later hit.
                    "digest": "" if recorded.incomplete else _digest(task, recorded.inputs),
                    "absent": sorted(map(command.portable, recorded.inputs.absent)),
                    "method": recorded.method,
                    "notes": recorded.notes,
                }
                stored = recorded.stderr + MARKER + json.dumps(marker).encode() + b"\n"
                files.write(variables["BUILDKIT_LAUNCHER_STDERR"], stored)
                ours.sendall(b"0\n")
        finally:
            ours.close()  # After a failure, this makes the prefix script fail too.
            child.wait()
    return recorded, child.returncode, files.read(stderr.name)


def _environment(key: str, log: str, *, recache: bool) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name not in OPPOSITES} | FORCED
    variables |= {"CCACHE_COMPILERCHECK": f"string:{key}", "CCACHE_STATSLOG": log}
    if recache:
        variables.pop("CCACHE_NORECACHE", None)
        variables["CCACHE_RECACHE"] = "1"
    return variables


def _copy_through_ccache(task: Task, key: str, entry: bytes | None) -> bytes | None:
    """Stores the entry, or fetches it. After one error of the storage, the rest of this compile does without.

    ccache stores only what a compiler made. So a script that copies the entry "compiles" an empty source,
    under a compiler check that is the entry's key.
    """
    if task.is_sample or not _has_remote(task.settings.ccache) or remote_failed(task, ENTRIES_LOG):
        return None
    folder = task.new_temporary()
    # With no header, ccache would give the result and its manifest one name.
    for name in ("entry.c", "entry.h"):
        files.write(f"{folder}/{name}", b"\n")
    log = task.temporary(ENTRIES_LOG)
    variables = _environment(f"{version.accelerator_digest()}-{key}", log, recache=entry is not None)
    variables |= {"CCACHE_PREFIX": "", "CCACHE_REMOTE_ONLY": "1", "CCACHE_NOSTATS": "1"}
    if entry is not None:
        files.write(f"{folder}/given", entry)
    argv = [str(task.settings.ccache), os.path.join(task.processes.folder, settings.COPIER), *COPY]
    done = subprocess.run(argv, cwd=folder, env=variables, capture_output=True)
    return None if done.returncode else files.read(f"{folder}/entry.o")


@functools.cache
def _has_remote(program: str | None) -> bool:
    if not program:
        return False
    config = subprocess.run([program, "--show-config"], capture_output=True).stdout
    return any(b"_storage = " in line and line.partition(b" = ")[2] for line in config.splitlines())
