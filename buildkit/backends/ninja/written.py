"""The files that the configure and custom commands wrote in the work dir, and which of them wrote each.

That tells when one is damaged, and what must go with a command so that it runs as in a clean build.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from buildkit.base import cachefile, files
from buildkit.base.digest_index import Digests
from buildkit.model.project import WorkDir

_FOLDER = "folder"
# A file's time is only as fine as the kernel's tick.
_SLACK_S = 0.05

# Per path: its inode, size and ctime. Of a folder only that it is there.
Listing = dict[str, tuple[int, int, int]]


def listing(work: WorkDir, tree: Path, in_overlay: Iterable[str]) -> Listing:
    """All that the build has put anywhere, but for buildkit's own files and Ninja's. `tree` is Ninja's folder."""
    ours = tuple(f"{folder}/{start}" for folder in (work.build, tree) for start in ("buildkit", ".ninja_"))
    found = {}
    for path in (*files.below(work.build), *files.below(work.deps), *in_overlay):
        if not (path.startswith(ours) and os.path.dirname(path) in (str(work.build), str(tree))):
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(path)
                is_folder = stat.S_ISDIR(status.st_mode)
                found[path] = (0, 0, 0) if is_folder else (status.st_ino, status.st_size, status.st_ctime_ns)
    return found


class Written:
    def __init__(
        self, path: Path, known: Digests, saved: dict[str, tuple[str, list[str] | None]] | None
    ) -> None:
        """`saved` has, by path, a digest and the first outputs of the commands that may have written it.

        None stands for the configure.
        """
        self._path, self._known = path, known
        self._files, self.is_lost = saved or {}, saved is None

    @classmethod
    def load(cls, work: WorkDir, known: Digests) -> "Written":
        return cls(path := work.build / "buildkit.written", known, cachefile.load(path))

    def configured(self) -> dict[str, str]:
        return {path: digest for path, (digest, makers) in self._files.items() if makers is None}

    def generated(self) -> dict[str, list[str]]:
        return {path: makers for path, (_, makers) in self._files.items() if makers is not None}

    def damaged(self, paths: Iterable[str]) -> Iterator[str]:
        return (path for path in paths if self._digest(path) != self._files[path][0])

    def note_configure(self, paths: Iterable[str], kept: Iterable[str]) -> None:
        """Of the generated files, only those that are `kept` stay known."""
        files_ = {path: self._files[path] for path in kept}
        self._files = files_ | {path: (self._digest(path), None) for path in paths}
        self._save()

    def note_commands(
        self, before: Listing, after: Listing, spans: Mapping[str, tuple[float, float]]
    ) -> None:
        """`spans` say when each command ran. A file belongs to all that were running as it was written."""
        for path in before.keys() - after.keys():
            self._files.pop(path, None)
        for path, status in after.items():
            if before.get(path) != status:
                when = status[2] / 1e9 or os.lstat(path).st_ctime
                makers = [
                    name
                    for name, (start, end) in spans.items()
                    if -_SLACK_S < when - start < end - start + _SLACK_S
                ]
                # What the configure wrote must never go with a command that only changed it.
                is_configured = path in self._files and self._files[path][1] is None
                self._files[path] = (self._digest(path), None if is_configured else makers or list(spans))
        if before != after:
            self._save()

    def remove(self, commands: set[str]) -> set[str]:
        """Deletes what these commands wrote, and returns all that may have written any of it."""
        doomed = {path: makers for path, makers in self.generated().items() if commands.intersection(makers)}
        for path in sorted(doomed, reverse=True):
            if self._files.pop(path)[0] == _FOLDER:
                with contextlib.suppress(OSError):
                    os.rmdir(path)
                doomed[path] = []
            else:
                files.remove_tree(path)
        if doomed:
            self._save()
        return commands.union(*doomed.values())

    def _digest(self, path: str) -> str:
        if os.path.islink(path):
            return f"link {os.readlink(path)}"
        return _FOLDER if os.path.isdir(path) else self._known.file(path)

    def _save(self) -> None:
        cachefile.save(self._path, self._files)
        self.is_lost = False
