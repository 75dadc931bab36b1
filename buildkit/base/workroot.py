"""Where work dirs go: a local disk, in a folder that only this user can write to."""

import os
import stat

from buildkit.base import mounts
from buildkit.base.errors import UsageError

# A vLLM work dir with its precompiled headers takes a few gigabytes, and tmpfs takes them from memory.
_SMALLEST_TMPFS = 32 << 30
_UNMAPPED_USER = 65534


def default() -> str:
    """The usual work root. It goes by a disk's kind and size, not its free space, so every run agrees."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return choose(["/var/tmp", "/tmp", os.environ.get("TMPDIR", "/tmp"), home, "/dev/shm"])


def choose(candidates: list[str]) -> str:
    """The first usable place. A noexec disk comes last: it still serves for installing a stored build."""
    usable = (parent for parent in candidates if _is_usable(parent) and runs_programs(parent))
    if parent := next(usable, None) or next(filter(_is_usable, candidates), None):
        return os.path.join(parent, f"buildkit-{os.getuid()}")
    message = f"none of {', '.join(dict.fromkeys(candidates))} is a writable local disk with room for a build"
    hint = "Set work_dir in buildkit.toml, or BUILDKIT_WORK_DIR, to a folder on one."
    raise UsageError("work-dir", message, hint)


def runs_programs(folder: os.PathLike[str] | str) -> bool:
    return not os.statvfs(folder).f_flag & os.ST_NOEXEC


def claim(root: str) -> str:
    """Makes the folder, and refuses it if someone else could put code there. Returns its real path."""
    os.makedirs(root, mode=0o700, exist_ok=True)
    real = folder = os.path.realpath(root)
    while folder != "/":
        status = os.stat(folder)
        # In a sticky parent such as /var/tmp, others can add folders but cannot replace ours.
        guarded = folder != real and status.st_mode & stat.S_ISVTX
        trusted = status.st_uid in (0, os.getuid()) or (folder != real and _is_the_hosts(status.st_uid))
        if not trusted or (_others_can_write(status) and not guarded):
            message = f"other users can write to {folder}, and so could change what is built in {root}"
            hint = "Set work_dir to a folder of your own, or take their access away: chown and chmod go-w."
            raise UsageError("work-dir", message, hint)
        folder = os.path.dirname(folder)
    return real


def _is_usable(parent: str) -> bool:
    if not os.access(parent, os.W_OK | os.X_OK) or mounts.is_remote(parent):
        return False
    disk, in_memory = os.statvfs(parent), mounts.filesystem(parent) in ("tmpfs", "ramfs")
    return not in_memory or disk.f_blocks * disk.f_frsize >= _SMALLEST_TMPFS


def _is_the_hosts(owner: int) -> bool:
    """Whether this owner stands for one of the host's users, such as root, in a rootless container."""
    if owner != _UNMAPPED_USER:
        return False
    with open("/proc/self/uid_map") as mapped:
        return mapped.read().split() != ["0", "0", str(2**32 - 1)]


def _others_can_write(status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    # Many systems give each user a group of their own, with the user's number.
    return bool(status.st_mode & stat.S_IWGRP) and status.st_gid not in (0, os.getuid())
