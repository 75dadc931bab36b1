"""The git commands that only read a repository. A build may ask them of the checkout, and each answer is an input."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from buildkit.base import digests, process
from buildkit.base.errors import UsageError

_OF_HISTORY = (
    *("rev-parse", "rev-list", "describe", "log", "show", "name-rev"),
    *("show-ref", "for-each-ref", "merge-base", "cat-file", "ls-tree"),
)
_OF_WORKING_FILES = ("status", "diff", "diff-index", "diff-files", "ls-files")
# Commands that read or write, by what follows them.
_READING_FORMS = re.compile(
    r"(branch|tag)( (--show-current|--points-at|--contains|--list|-l)\b.*)?"
    r"|symbolic-ref( -q| --quiet| --short)* HEAD|config --get .*|remote get-url .*|submodule status.*"
)


def is_question(arguments: Sequence[str]) -> bool:
    if not arguments or any(word.startswith(("--output", "--stdin", "--batch")) for word in arguments):
        return False
    known = arguments[0] in (*_OF_HISTORY, *_OF_WORKING_FILES)
    return known or bool(_READING_FORMS.fullmatch(" ".join(arguments)))


def reads_working_files(arguments: Sequence[str]) -> bool:
    verb, *rest = arguments
    return verb in _OF_WORKING_FILES or any(word.startswith(("--dirty", "--broken")) for word in rest)


def ask(folder: Path, arguments: Sequence[str], git: str = "git") -> process.Finished:
    if not is_question(arguments):
        return process.Finished(git, 1, "", "")
    try:
        return process.run([git, "-C", folder, *arguments], env=environment())
    except UsageError as error:
        return process.Finished(git, 127, "", error.message)


def digest(answer: process.Finished) -> str:
    return digests.of_bytes(f"{answer.code} {answer.stdout}")


def environment() -> dict[str, str]:
    """Without what a hook or a wrapper may have set to point git at another repository."""
    elsewhere = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    env = {name: value for name, value in os.environ.items() if name not in elsewhere}
    return env | {"GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"}
