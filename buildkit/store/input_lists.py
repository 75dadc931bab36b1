"""How a target's inputs are spelled in the store. Released builds are spelled so, and it never changes.

./csrc/a.cu    a file in the checkout       ./csrc/    the names in a folder there
/usr/x.h       a file outside it            /usr/      the names in a folder there
$NAME          an environment variable      =NAME      a setting, such as a cache variable
./csrc//*.cu   the names that match there   !WORDS     git's answer to a question about the checkout
>WORDS         a file of the wheel, and the checkout's file that it is a copy of
"""

import json

from msgspec import Struct

from buildkit.model import inputs
from buildkit.model.inputs import (
    CpuFeatures,
    FileContent,
    FolderNames,
    GitAnswer,
    Input,
    Inputs,
    Search,
    Setting,
    Shipped,
    SourceNames,
    Variable,
)

_WHOLE_WORDS: dict[str, Input] = {"=source file names": SourceNames(), inputs.CPU_FILE: CpuFeatures()}


class InputList(Struct, frozen=True):
    digests: dict[str, str]
    # In hexadecimal.
    readers: dict[str, str] = {}


def spell(whole: Inputs, *, outside: bool) -> InputList:
    """The many, rarely changing files outside the checkout, or all the rest."""
    keys = sorted((key, each) for each in whole.digests if (key := _key(each)).startswith("/") == outside)
    return InputList(
        {key: whole.digests[each] for key, each in keys},
        {key: f"{whole.readers[each]:x}" for key, each in keys if each in whole.readers},
    )


def is_outside(given: Input) -> bool:
    return _key(given).startswith("/")


def parse(stored: InputList) -> Inputs:
    parsed = {key: _input(key) for key in stored.digests}
    return Inputs(
        {parsed[key]: digest for key, digest in stored.digests.items()},
        {parsed[key]: int(mask, 16) for key, mask in stored.readers.items()},
    )


def _key(given: Input) -> str:
    top = "./" if inputs.is_in_checkout(given) else ""
    match given:
        case FileContent(path) | FolderNames(path):
            return top + path
        case Search(path, pattern):
            return f"{top}{path}/{pattern}"
        case GitAnswer(folder, arguments):
            return "!" + json.dumps([folder, *arguments])
        case Shipped(path, source):
            return ">" + json.dumps([path, source])
        case Variable(name):
            return f"${name}"
        case Setting(name):
            return f"={name}"
    return next(key for key, each in _WHOLE_WORDS.items() if each == given)


def _input(key: str) -> Input:
    if key in _WHOLE_WORDS:
        return _WHOLE_WORDS[key]
    match key[0]:
        case "!":
            folder, *arguments = json.loads(key[1:])
            return GitAnswer(folder, tuple(arguments))
        case ">":
            return Shipped(*json.loads(key[1:]))
        case "$":
            return Variable(key[1:])
        case "=":
            return Setting(key[1:])
    folder, is_search, pattern = key.partition("//")
    return (
        Search(f"{folder}/".removeprefix("./"), pattern) if is_search else inputs.at(key.removeprefix("./"))
    )
