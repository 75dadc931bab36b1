"""Packs what a node needs to run buildkit's node program, as it may have no buildkit."""

import importlib.machinery
import importlib.util
import os
import sys
import tarfile
from pathlib import Path

from msgspec import Struct

_PACKAGES = ("buildkit", "msgspec", "xxhash", "pathspec", *(["tomli"] if sys.version_info < (3, 11) else []))


class Bundle(Struct, frozen=True):
    path: str
    # Two of the packages are compiled, so only a Python of this ABI can run it.
    abi: str
    python: str


def write(path: Path) -> Bundle:
    """A tar file keeps the times that make the bytecode in it valid."""
    with tarfile.open(path, "w", dereference=True) as archive:
        for name in _PACKAGES:
            spec = importlib.util.find_spec(name)
            assert spec and spec.origin
            archive.add(folder := Path(spec.origin).parent, name)
            # Where mypyc has compiled a package, its code lies beside the folder.
            for compiled in folder.parent.glob("*__mypyc.*") if name == "tomli" else ():
                archive.add(compiled, compiled.name)
    return Bundle(str(path), importlib.machinery.EXTENSION_SUFFIXES[0], os.path.realpath(sys.executable))
