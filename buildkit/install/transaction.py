"""Changes several installed files at once, or none.

The new files and links to the old ones are first put in a scratch folder on the same disk. Then the
journal is written, the files are renamed into place, and the caller commits by writing the pin.
Whoever finds a journal that was not committed puts the old files back.
"""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from buildkit.base import digests, documents, files
from buildkit.base.digests import ABSENT
from buildkit.base.errors import Failure
from buildkit.model.record import File

SCRATCH = ".buildkit-transaction"


class Content(NamedTuple):
    """Where a new file's bytes come from. Without `expected`, its mode and times come from there too."""

    source: Path
    expected: File | None = None


_Changes = Mapping[str, Content | None]


class Journal(Struct, frozen=True):
    id: str
    package: str
    # In the order of the renames: each path, the digest that it is given, and whether it existed.
    files: list[tuple[str, str, bool]]


def apply(scratch: Path, changes: _Changes, journal_path: Path, id: str, commit: Callable[[], None]) -> None:
    """Changes the files beside `scratch`, where None deletes one. If this raises, `settle` must follow."""
    package = scratch.parent
    scratch.mkdir()
    # Deletions first: a folder may take a file's name.
    ordered = sorted(changes.items(), key=lambda change: change[1] is not None)
    journal = Journal(id, str(package), [])
    for number, (path, content) in enumerate(ordered):
        new, old = _slots(scratch, number)
        existed = os.path.lexists(package / path) and not (package / path).is_dir()
        journal.files.append((path, _prepare(content, new) if content else ABSENT, existed))
        if existed:
            _keep(package / path, old)
    files.sync_folder(scratch)
    documents.save(journal_path, journal)
    for number, (path, content) in enumerate(ordered):
        _put(_slots(scratch, number)[0] if content else None, package, path)
    _sync_parents(package, journal)
    commit()


def settle(scratch: Path, journal_path: Path, journal: Journal | None, *, committed: bool) -> None:
    """Undoes a transaction unless it was committed, and clears up after it."""
    package = scratch.parent
    if journal and not committed:
        for number, (path, digest, existed) in reversed(list(enumerate(journal.files))):
            present = digests.of_file(package / path) if (package / path).is_file() else ABSENT
            old = _slots(scratch, number)[1]
            # Otherwise the rename was not reached, is undone already, or pip has replaced the file since.
            if present == digest and existed == os.path.lexists(old):
                _put(old if existed else None, package, path)
        _sync_parents(package, journal)
    journal_path.unlink(missing_ok=True)
    files.remove_tree(scratch)


def _slots(scratch: Path, number: int) -> tuple[Path, Path]:
    return scratch / f"{number}.new", scratch / f"{number}.old"


def _prepare(content: Content, new: Path) -> str:
    if content.expected is None:
        files.clone(content.source, new)
        return digests.of_file(content.source)
    with content.source.open("rb") as source, new.open("xb") as target:
        digests.copy(source, target)
        target.flush()
        os.fchmod(target.fileno(), 0o755 if content.expected.executable else 0o644)
        os.fsync(target.fileno())
    if digests.sha256(new) != content.expected.sha256:
        raise Failure("damaged", f"the stored file {content.source} is damaged", "Run `buildkit rebuild`.")
    return content.expected.digest


def _keep(current: Path, old: Path) -> None:
    try:
        os.link(current, old, follow_symlinks=False)
    except OSError:
        # Not every disk has hard links, and not every user may make them.
        files.clone(current, old)


def _put(source: Path | None, package: Path, path: str) -> None:
    """Puts a file in place, or deletes it. By rename: a copy would crash a process that maps the old one."""
    if source:
        (package / path).parent.mkdir(parents=True, exist_ok=True)
        os.replace(source, package / path)
    else:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            (package / path).unlink()
        # An empty folder would still import, as a namespace package.
        file = Path(os.path.normpath(package / path))
        files.remove_empty_parents(file, below=Path(os.path.commonpath([package, file])))


def _sync_parents(package: Path, journal: Journal) -> None:
    for folder in {(package / path).parent for path, *_ in journal.files}:
        if folder.is_dir():
            files.sync_folder(folder)
