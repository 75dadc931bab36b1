"""Caches the parts of compiles, so that each is made once: for all sources that need it, and for the whole team."""

from collections.abc import Callable

from buildkit.shim import ccache
from buildkit.shim.task import Task

_LENGTH_BYTES = 8


def get(task: Task, key: str, make: Callable[[], list[bytes]]) -> list[bytes]:
    """A job's outputs from this cache, from the team's, or from `make`, which gives none for a job that failed."""
    # Each lock is a file, so keys share a limited number of them.
    with task.processes.alone(f"part-{key[:3]}"):
        if entry := task.cache.get("objects", key):
            return _unpack(entry)
        entry = ccache.fetch_shared(task, key)
        if not entry:
            entry = _pack(make())
            if not entry:
                return []
            ccache.share(task, key, entry)
        task.cache.put("objects", key, entry)
        return _unpack(entry)


def _pack(parts: list[bytes]) -> bytes:
    return b"".join(len(part).to_bytes(_LENGTH_BYTES, "little") + part for part in parts)


def _unpack(entry: bytes) -> list[bytes]:
    parts, end = [], 0
    while end < len(entry):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(entry[end:start], "little")
        parts.append(entry[start:end])
    return parts
