"""The flags of the last rebuild that installed, for the commands that go on to judge or undo that install."""

from collections.abc import Mapping
from pathlib import Path

from buildkit.base import cachefile
from buildkit.base.digest_index import Digests
from buildkit.project.config import ASSIGNING

_FILE = "flags"
_KEPT = ("preset", "arch", "python", "accelerate")


def save(home: Path, flags: Mapping[str, object]) -> None:
    """`home` holds the checkout's work dirs. It is not shared, as `.buildkit/` may be by other machines."""
    # Another command may be run in another folder.
    given = {name: str(flags[name]) for name in _KEPT if flags.get(name)}
    given |= {
        name: str(Path(value).expanduser().absolute())
        for name, value in given.items()
        if "/" in value or value.endswith(".toml")
    }
    kept = {**given, **{name: flags[name] for name in ASSIGNING if flags.get(name)}}
    if kept != (cachefile.load(home / _FILE) or {}):
        cachefile.save(home / _FILE, kept)


def load(home: Path, known: Digests) -> dict[str, object]:
    known.seen.note(home / _FILE)
    return dict(cachefile.load(home / _FILE) or {})
