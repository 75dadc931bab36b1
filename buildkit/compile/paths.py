"""Paths as a compiler is given them, in plain strings: there are thousands in each compile."""

import functools
import os


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


@functools.cache
def normal_folder(folder: str) -> str:
    """An absolute folder without `..`. Links are kept, unless a `..` climbs out of one."""
    plain = os.path.normpath(folder)
    if ".." in folder and os.path.realpath(plain) != os.path.realpath(folder):
        return os.path.realpath(folder)
    return plain


def absolute(path: str, cwd: str) -> str:
    folder, _, name = (path if path.startswith("/") else f"{cwd}/{path}").rpartition("/")
    return f"{normal_folder(folder or '/').rstrip('/')}/{name}"
