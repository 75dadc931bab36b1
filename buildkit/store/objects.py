"""Files kept by their SHA-256, and among them the lists of a target's inputs.

Released builds spell their inputs so, and it never changes:

    ./csrc/a.cu    a file in the checkout       ./csrc/    the names in a folder there
    /usr/x.h       a file outside it            /usr/      the names in a folder there
    $NAME          an environment variable      =NAME      a setting, such as a cache variable
    ./csrc//*.cu   the names that match there   !WORDS     git's answer to a question about the checkout
    >WORDS         a file of the wheel, and the checkout's file that it is a copy of
"""

import hashlib
import json
import os
import stat
from pathlib import Path

from msgspec import Struct

from buildkit.base import digests, documents, files
from buildkit.base.digest_index import Digests
from buildkit.base.digests import ABSENT
from buildkit.base.events import Events
from buildkit.model import inputs
from buildkit.model.inputs import Input, Inputs
from buildkit.model.record import File, Target

_WHOLE_WORDS: dict[str, Input] = {
    "=source file names": inputs.SourceNames(),
    inputs.CPU_FILE: inputs.CpuFeatures(),
}


class InputList(Struct, frozen=True):
    digests: dict[str, str]
    # In hexadecimal.
    readers: dict[str, str] = {}


class Objects:
    def __init__(self, folder: Path, known: Digests, events: Events) -> None:
        self.folder = folder
        self._known = known
        self._events = events
        self._inputs: dict[str, Inputs | None] = {}

    def path(self, sha256: str) -> Path:
        return self.folder / sha256[:2] / sha256

    def holds(self, file: File) -> bool:
        return self._known.file(self.path(file.sha256)) == file.digest

    def holds_all(self, target: Target) -> bool:
        return all(map(self.holds, target.files.values()))

    def has_copy_of(self, path: Path) -> bool:
        """Whether one of our builds has this file."""
        return self.path(digests.sha256(path)).exists()

    def add(self, source: Path, mode: int = files.ANYONE) -> File:
        """Stores a file that nobody else writes to."""
        status = source.stat()
        is_executable = bool(status.st_mode & stat.S_IXUSR)
        file = File(digests.sha256(source), digests.of_file(source), status.st_size, is_executable)
        if self._needs(file.sha256, file.digest, source.name):
            path = self.path(file.sha256)
            with source.open("rb") as stream, files.replacing(path, durable=True, mode=mode) as target:
                digests.copy(stream, target)
        return file

    def add_inputs(self, inputs: Inputs, *, outside: bool) -> str:
        """Stores the list of the inputs outside the checkout, or of the rest. Returns its SHA-256."""
        content = documents.encode(spell_inputs(inputs, outside=outside))
        sha256 = hashlib.sha256(content).hexdigest()
        if self._needs(sha256, digests.of_bytes(content), "a list of inputs"):
            files.write(self.path(sha256), content, durable=True)
        self._inputs.pop(sha256, None)
        return sha256

    def inputs(self, sha256: str) -> Inputs | None:
        """A stored list of inputs; None if it is lost or damaged."""
        if sha256 not in self._inputs:
            self._known.seen.note(self.path(sha256))
            stored = documents.load_if_intact(self.path(sha256), InputList)
            self._inputs[sha256] = parse_inputs(stored) if stored else None
        return self._inputs[sha256]

    def unneeded(self, needed: set[str]) -> list[Path]:
        found = (Path(folder, name) for folder, _, names in os.walk(self.folder) for name in names)
        return [path for path in found if path.name not in needed]

    def _needs(self, sha256: str, digest: str, name: str) -> bool:
        held = self._known.file(self.path(sha256))
        if held not in (ABSENT, digest):
            self._events.say("repaired", f"the stored copy of {name} was damaged: stored it again")
        return held != digest


def spell_inputs(whole: Inputs, *, outside: bool) -> InputList:
    """The stored form of the inputs outside the checkout, which are many and rarely change, or of the rest."""
    keys = sorted((_key(each), each) for each in whole.digests if is_outside(each) == outside)
    readers = {key: f"{whole.readers[each]:x}" for key, each in keys if each in whole.readers}
    return InputList({key: whole.digests[each] for key, each in keys}, readers)


def is_outside(given: Input) -> bool:
    return _key(given).startswith("/")


def parse_inputs(stored: InputList) -> Inputs:
    parsed = {key: _input(key) for key in stored.digests}
    readers = {parsed[key]: int(mask, 16) for key, mask in stored.readers.items()}
    return Inputs({parsed[key]: digest for key, digest in stored.digests.items()}, readers)


def _key(given: Input) -> str:
    top = "./" if inputs.is_in_checkout(given) else ""
    match given:
        case inputs.FileContent(path) | inputs.FolderNames(path):
            return top + path
        case inputs.Search(path, pattern):
            return f"{top}{path}/{pattern}"
        case inputs.GitAnswer(folder, arguments):
            return "!" + json.dumps([folder, *arguments])
        case inputs.Shipped(path, source):
            return ">" + json.dumps([path, source])
        case inputs.Variable(name):
            return f"${name}"
        case inputs.Setting(name):
            return f"={name}"
    return next(key for key, each in _WHOLE_WORDS.items() if each == given)


def _input(key: str) -> Input:
    if key in _WHOLE_WORDS:
        return _WHOLE_WORDS[key]
    match key[0]:
        case "!":
            folder, *arguments = json.loads(key[1:])
            return inputs.GitAnswer(folder, tuple(arguments))
        case ">":
            return inputs.Shipped(*json.loads(key[1:]))
        case "$":
            return inputs.Variable(key[1:])
        case "=":
            return inputs.Setting(key[1:])
    folder, is_search, pattern = key.partition("//")
    if is_search:
        return inputs.Search(f"{folder}/".removeprefix("./"), pattern)
    return inputs.at(key.removeprefix("./"))
