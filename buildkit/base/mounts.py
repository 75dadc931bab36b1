"""What kind of disk a path is on."""

import functools
import os

_REMOTE = (
    *("nfs", "fuse", "cifs", "smb", "ceph", "lustre", "gpfs", "beegfs", "gluster", "9p", "virtiofs"),
    *("afs", "wekafs", "panfs", "parastor", "vboxsf"),
)
# Rootless containers keep their own, local files on this one.
_LOCAL_FUSE = ("fuse.fuse-overlayfs", "fuseblk")
# Other folders in /dev, such as shm, hold ordinary files, and may hold the work dir.
_OF_THE_KERNEL = ("/proc/", "/sys/", "/dev/fd/", "/dev/pts/")


@functools.cache
def _mounts() -> list[tuple[str, str]]:
    """Mount points with a trailing slash and their types, innermost and latest first."""
    with open("/proc/self/mounts", "rb") as table:
        rows = [os.fsdecode(line).split(" ") for line in table]
    mounts = [(row[1].replace("\\040", " ").rstrip("/") + "/", row[2]) for row in reversed(rows)]
    return sorted(mounts, key=lambda mount: -len(mount[0]))


def _is_remote_kind(kind: str) -> bool:
    return kind.startswith(_REMOTE) and kind not in _LOCAL_FUSE


def filesystem(path: os.PathLike[str] | str) -> str:
    real = f"{os.path.realpath(path)}/"
    return next((kind for point, kind in _mounts() if real.startswith(point)), "unknown")


def is_virtual(path: str) -> bool:
    """Whether a path is a device or the kernel's state, and so no input or output. A folder's ends in "/"."""
    return path.startswith(_OF_THE_KERNEL) or os.path.dirname(path) == "/dev"


def is_remote(path: os.PathLike[str] | str) -> bool:
    """Whether another machine may change the files there behind this kernel's back."""
    return _is_remote_kind(filesystem(path))


@functools.cache
def remote_points() -> tuple[str, ...]:
    """The remote mount points, as prefixes for `str.startswith`: the quick test for thousands of paths."""
    return tuple(point for point, kind in _mounts() if _is_remote_kind(kind))
