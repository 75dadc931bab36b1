"""Make-style dependency files, as compilers write them and as Ninja and ccache read them."""

import os
import re
from collections.abc import Iterable

from buildkit.base import files

WORD = re.compile(r"(?:\\[ #]|\S)+")
END_OF_TARGET = re.compile(r":(?:\s|$)")


def read(path: str) -> list[str]:
    """What the first rule depends on."""
    rule = os.fsdecode(files.read(path)).replace("\\\n", " ").partition("\n")[0]
    words = WORD.findall(END_OF_TARGET.split(rule, maxsplit=1)[-1])
    return [word.replace("\\ ", " ").replace("\\#", "#").replace("$$", "$") for word in words]


def write(path: str, target: str, inputs: Iterable[str]) -> None:
    words = [_escape(target) + ":", *map(_escape, inputs)]
    files.write(path, os.fsencode(" \\\n ".join(words) + "\n"))


def _escape(path: str) -> str:
    return path.replace(" ", "\\ ").replace("#", "\\#").replace("$", "$$")
