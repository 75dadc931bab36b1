"""Finds the files that a build looked for, and that the scan had left out of the overlay."""

import os
import re

from buildkit.model.project import Project
from buildkit.model.snapshot import Snapshot

_PATH = re.compile(r"[^\s\"'`‘’<>():,;]+")
_COMPLAINT = re.compile(
    r"(?i)no such file|not found|cannot find|could not find|missing|does not exist|cannot open|can't open"
)
# CMake names the file a few lines below its complaint.
_LINES_AROUND = 3


def named_in(output: list[str], project: Project, snapshot: Snapshot) -> set[str]:
    """Those that a failed build complains of. A name alone will do: the tool may not say where it looked."""
    places = (number for number, line in enumerate(output) if _COMPLAINT.search(line))
    text = "\n".join(
        line for at in places for line in output[max(at - _LINES_AROUND, 0) : at + _LINES_AROUND]
    )
    words = {word.rstrip(".") for word in _PATH.findall(text.replace(f"{project.work.overlay}/", ""))}
    names = {os.path.basename(word) for word in words} - {""}
    found = {path for path in snapshot.left_out if os.path.basename(path) in names}
    found |= {word for word in words if snapshot.is_unwalked(word) and (project.checkout / word).is_file()}
    return {path for path in found if ".." not in path.split("/")} - snapshot.files.keys()
