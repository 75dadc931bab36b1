"""An `extern template` keeps a plain compile from instantiating. No declaration shows it, but a warning does."""

import os
import re

from buildkit.base import files

OPTIONS = ["-Wsystem-headers", "-Wno-everything", "-Wc++98-compat-pedantic", "-Wno-c++98-compat"]
# With the macros that it was expanded from.
WARNING = re.compile(rb"^.*: warning: extern templates .*\n(?:.*: note: .*\n)*", re.MULTILINE)
PLACE = re.compile(rb"^(.*):(\d+):\d+: ", re.MULTILINE)
CONTINUED_LINE = re.compile(rb"(?:.*\\\r?\n)*.*")
STATEMENT = re.compile(rb"\btemplate\b(?!\s*<)[^;]*")
TEMPLATE_NAME = re.compile(rb"\w+(?=\s*[<(])")
OURS = b"buildkit ends the source"


def are_all_of(stderr: bytes, templates: set[bytes]) -> bool:
    """Whether each one names one of these templates, on its first line or in its macros."""
    for warning in WARNING.findall(stderr):
        if warning.startswith(OURS):
            continue
        try:
            text = b";".join(_line(os.fsdecode(path), int(line)) for path, line in PLACE.findall(warning))
        except (OSError, IndexError):
            return False
        statements = STATEMENT.findall(text)
        if not statements or any(templates.isdisjoint(TEMPLATE_NAME.findall(each)) for each in statements):
            return False
    return True


def are_shown(stderr: bytes) -> bool:
    return any(warning.startswith(OURS) for warning in WARNING.findall(stderr))


def _line(path: str, number: int) -> bytes:
    found = CONTINUED_LINE.match(files.read(path).split(b"\n", number - 1)[number - 1])
    return found[0] if found else b""
