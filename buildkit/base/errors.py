"""The errors that reach the user: each names its cause and its fix."""

import errno
from collections.abc import Iterable


class BuildkitError(Exception):
    """An error for the user. `kind` is a stable word for programs; `details` join the JSON report."""

    exit_code = 1
    # Stands for the message on the screen, where the rest of that has been shown already.
    brief = ""

    def __init__(self, kind: str, message: str, hint: str = "", **details: object) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message
        self.hint = hint
        self.details = details

    def __reduce__(self) -> tuple[object, ...]:
        return BuildkitError.__new__, (type(self), self.message), vars(self)


class Failure(BuildkitError):
    """The build or a check failed."""


class UsageError(BuildkitError):
    """The command line, the config or the environment is wrong."""

    exit_code = 2


def suggest(word: str, choices: Iterable[str]) -> str:
    """A hint for a mistyped word: the nearest choice, or else all of them."""
    import difflib

    known = sorted(choices)
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known) or '(none)'}."


def some(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, and how many were left out."""
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def from_os_error(error: OSError) -> BuildkitError:
    message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return UsageError("disk-full", message, "Free some space there (see `buildkit gc`) and run again.")
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return UsageError("permission", message, "Run as a user who may do that, on a writable mount.")
    return UsageError("io", message, "Check that path and its disk, and run again.")
