"""The team's cache, which is ccache's remote storage."""

import os
import socket
from urllib.parse import urlsplit

from buildkit.base.events import Events

_TIMEOUT_S = 2.0
_GREETINGS = {"redis": (6379, b"PING\r\n"), "http": (80, b"HEAD / HTTP/1.0\r\n\r\n")}


def environment(remote: str | None, events: Events) -> dict[str, str]:
    """ccache's variables for the remote cache, if that is up. Asking once spares a timeout for each file."""
    if not remote:
        return {}
    if down := problem(remote):
        events.warn(down)
        return {}
    # The umask lets the rest of the team, in the folder's group, use what is put there.
    url = f"file:{remote}|umask=002" if remote.startswith("/") else remote
    # ccache before 4.7 knows only the second name.
    return {"CCACHE_REMOTE_STORAGE": url, "CCACHE_SECONDARY_STORAGE": url}


def problem(remote: str) -> str | None:
    reason = _why_down(remote)
    return reason and f"the remote cache {remote} is down ({reason}): building without it"


def _why_down(remote: str) -> str | None:
    """Why the remote cache does not answer. None if it does, or is of a kind that only ccache can ask."""
    if remote.startswith("/"):
        return None if os.path.isdir(remote) else "no such folder"
    try:
        url = urlsplit(remote.partition("|")[0])
        if url.scheme in _GREETINGS and len(remote.split()) == 1:
            port, greeting = _GREETINGS[url.scheme]
            with socket.create_connection((url.hostname, url.port or port), _TIMEOUT_S) as connection:
                connection.sendall(greeting)
                # Even a demand for the password shows that it is there.
                return None if connection.recv(1) else "it closed the connection"
    except (OSError, ValueError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None
