"""The git commands that only read a repository. A build may ask them of the checkout, and each answer is an input."""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from buildkit.base import digests, process
from buildkit.base.errors import UsageError

_OF_HISTORY = (
    *("rev-parse", "rev-list", "describe", "log", "show", "name-rev"),
    *("show-ref", "for-each-ref", "merge-base", "cat-file", "ls-tree", "archive"),
)
_OF_WORKING_FILES = ("status", "diff", "diff-index", "diff-files", "ls-files", "check-attr", "check-ignore")
# With this option, a question's last word is not an argument but its input.
STDIN = "--stdin"
# Commands that read or write, by what follows them.
_READING_FORMS = re.compile(
    r"(branch|tag)( (--show-current|--points-at|--contains|--list|-l)\b.*)?"
    r"|symbolic-ref( -q| --quiet| --short)* HEAD|config --get .*|remote get-url .*|submodule status.*"
)


def is_question(arguments: Sequence[str]) -> bool:
    if not arguments or any(word.startswith(("--output", "--batch", "--remote")) for word in arguments):
        return False
    if arguments[0] == "archive" and "-o" in arguments:
        return False
    known = arguments[0] in (*_OF_HISTORY, *_OF_WORKING_FILES)
    return known or bool(_READING_FORMS.fullmatch(" ".join(arguments)))


def reads_working_files(arguments: Sequence[str]) -> bool:
    verb, *rest = arguments
    return verb in _OF_WORKING_FILES or any(word.startswith(("--dirty", "--broken")) for word in rest)


def ask(folder: Path, arguments: Sequence[str], git: str = "git") -> process.Finished:
    if not is_question(arguments):
        return process.Finished(git, 1, "", "")
    words, given = (arguments[:-1], arguments[-1]) if STDIN in arguments else (arguments, "")
    command = [git, "-C", str(folder), *words]
    try:
        # Through a file, as an archive must not be taken for lines of text.
        with (
            tempfile.TemporaryFile() as output,
            process.started(command, env=environment(), stdin=subprocess.PIPE, stdout=output) as child,
        ):
            said = child.communicate(given)[1]
            output.seek(0)
            return process.Finished(git, child.returncode, os.fsdecode(output.read()), said)
    except UsageError as error:
        return process.Finished(git, 127, "", error.message)


def digest(answer: process.Finished) -> str:
    return digests.of_bytes(f"{answer.code} {answer.stdout}")


def environment() -> dict[str, str]:
    """The environment for git, without what a hook may have set to point it at another repository."""
    elsewhere = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    env = {name: value for name, value in os.environ.items() if name not in elsewhere}
    return env | {"GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"}
