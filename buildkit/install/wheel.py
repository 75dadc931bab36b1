"""What the installed wheel's RECORD says that its files hold."""

import base64
import csv
import functools
import os
from pathlib import Path

from buildkit.base import digests, files, stats
from buildkit.base.digest_index import Digests
from buildkit.base.digests import ABSENT
from buildkit.model.project import Project


class Wheel:
    def __init__(self, project: Project, stamp: str) -> None:
        """`stamp` tells one install of a wheel from the next."""
        self._record, self._installed, self.stamp = project.python.wheel_record, project.installed, stamp

    @classmethod
    def read(cls, project: Project, known: Digests) -> "Wheel":
        if not ((record := project.python.wheel_record) and (signature := known.seen.note(record))):
            return cls(project, ABSENT)
        # Container layers keep times to the second.
        return cls(project, f"{known.file(record)} {stats.unpack(signature).mtime_ns // 10**9}")

    def lists(self, path: str) -> bool:
        return path in self._hashes

    def importable(self) -> list[str]:
        """Its files, without bytecode and metadata."""
        return [path for path in self._hashes if not (path.endswith(".pyc") or ".dist-info/" in path)]

    def wrote(self, path: str, copy: Path | None = None) -> bool:
        """Whether a file of the package, or a copy of it, is as the wheel shipped it."""
        file = copy or self._installed / path
        if not (self.lists(path) and file.is_file()):
            return False
        encoded = base64.urlsafe_b64encode(bytes.fromhex(digests.sha256(file))).decode().rstrip("=")
        return self._hashes[path] == f"sha256={encoded}"

    @functools.cached_property
    def _hashes(self) -> dict[str, str]:
        if not self._record or self.stamp == ABSENT:
            return {}
        package = os.path.relpath(self._installed, Path(self._record).parent.parent.resolve())
        return {
            os.path.relpath(f"/{row[0]}", f"/{package}"): row[1]
            for row in csv.reader(files.read_text(self._record).splitlines())
            if len(row) > 1 and not (row[0].startswith("..") or package.startswith(".."))
        }
