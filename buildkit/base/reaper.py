"""Ends what buildkit started, even when buildkit itself is killed.

Every child leads a session of its own. Ninja gives each compiler a new process group, but no new
session, so the session finds them all. Run as a script, this ends the sessions that it is given.
"""

import contextlib
import os
import signal
import sys
import time


def children(parents: set[int]) -> list[int]:
    return [pid for pid, parent, _ in _live() if parent in parents] if parents else []


def _live() -> list[tuple[int, int, int]]:
    """Each process, with its parent and its session."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb") as stat:
            state, parent, _group, session = stat.read().rpartition(b")")[2].split()[:4]
            if state != b"Z":
                found.append((int(name), int(parent), int(session)))
    return found


def end_session(session: int, grace: float = 0.5) -> None:
    """Asks its processes to end, so that compilers clean up, and kills them after `grace` seconds."""
    deadline = time.monotonic() + grace
    asked: set[int] = set()
    while pids := [pid for pid, _, owner in _live() if owner == session]:
        late = time.monotonic() > deadline
        for pid in pids:
            if late or pid not in asked:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL if late else signal.SIGTERM)
        asked.update(pids)
        time.sleep(0.01)


if __name__ == "__main__":
    for each in sys.argv[1:]:
        end_session(int(each))
