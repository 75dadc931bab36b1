"""What the installed wheel's RECORD says that its files hold."""

import base64
import csv
import functools
import os
from pathlib import Path

from buildkit.base import digests, files
from buildkit.base.digests import ABSENT, Digests
from buildkit.model.project import Project


class Wheel:
    def __init__(self, project: Project, known: Digests) -> None:
        self._record = project.python.wheel_record
        self._installed = project.installed
        self.digest = known.file(self._record) if self._record else ABSENT

    def lists(self, path: str) -> bool:
        return path in self._hashes

    def wrote(self, path: str) -> bool:
        """Whether a file of the package is there, as the wheel shipped it."""
        file = self._installed / path
        return self.lists(path) and file.is_file() and digests.sha256(file) == self._hashes[path]

    @functools.cached_property
    def _hashes(self) -> dict[str, str]:
        if not self._record or self.digest == ABSENT:
            return {}
        package = os.path.relpath(self._installed, Path(self._record).parent.parent.resolve())
        return {
            inside: base64.urlsafe_b64decode(row[1].removeprefix("sha256=") + "==").hex()
            for row in csv.reader(files.read_text(self._record).splitlines())
            if len(row) > 1
            and row[1].startswith("sha256=")
            and (inside := files.relative_to(row[0], package))
        }
