"""The flags of the last rebuild that installed, for the commands that go on to judge or undo that install."""

from collections.abc import Mapping
from pathlib import Path

from buildkit.base import cachefile
from buildkit.base.digest_index import Digests
from buildkit.project.config import ASSIGNING

_FILE = "flags"
_KEPT = ("preset", "arch", "python", "accelerate")


def save(home: Path, flags: Mapping[str, object]) -> None:
    """Keeps the flags beside the checkout's work dirs, which unlike `.buildkit/` no other machine shares."""
    kept = {name: flags[name] for name in (*_KEPT, *ASSIGNING) if flags.get(name)}
    for name in kept.keys() & _KEPT:
        value = str(kept[name])
        is_path = "/" in value or value.endswith(".toml")
        # Another command may be run in another folder.
        kept[name] = str(Path(value).expanduser().absolute()) if is_path else value
    if kept != (cachefile.load(home / _FILE) or {}):
        cachefile.save(home / _FILE, kept)


def load(home: Path, known: Digests) -> dict[str, object]:
    known.seen.note(home / _FILE)
    return dict(cachefile.load(home / _FILE) or {})
