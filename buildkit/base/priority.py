"""Lets work in the background take only the time that nothing else wants."""

import contextlib
import os

LOWEST = 19


def extend_to_session() -> None:
    """Lowers the session's priority too: outside a container, the kernel shares cores out among sessions."""
    if os.nice(0) == LOWEST and os.getsid(0) == os.getpid():
        with contextlib.suppress(OSError), open("/proc/self/autogroup", "w") as session:
            session.write(str(LOWEST))
