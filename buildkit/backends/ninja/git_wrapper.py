"""The `git` that a build runs. The overlay is no repository, so questions about it go to the checkout.

It also keeps each clone, to stand in for the same clone on a day without network.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from buildkit.base import digests, files, git_questions

_START = f"import sys; sys.path += {{!r}}; from {__name__} import main; sys.exit(main(sys.argv[1:]))"
_LOG = "git.log"


class Places(NamedTuple):
    git: str
    checkout: str
    overlay: str
    build: str
    fetched: str
    tools: str


def path_in(tools: Path) -> Path:
    return tools / "bin/git"


def install(places: Places) -> None:
    import xxhash

    imports = [str(Path(__file__).parents[3]), str(Path(xxhash.__file__).parents[1])]
    start = shlex.join([sys.executable, "-I", "-S", "-c", _START.format(imports), json.dumps(places)])
    script = path_in(Path(places.tools))
    files.write_if_changed(script, f'#!/bin/sh\nexec {start} "$@"\n')
    script.chmod(0o755)
    Path(places.tools, _LOG).unlink(missing_ok=True)


def take_log(tools: Path) -> list[tuple[list[str], str]]:
    """The questions and warnings that the wrapper has logged since the last call, as `_note` wrote them."""
    log = tools / _LOG
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return list(map(json.loads, lines))


def main(words: list[str]) -> int:
    places, arguments = Places(*json.loads(words[0])), words[1:]
    folder, command = _where(arguments)
    if command[:1] == ["clone"]:
        return _clone(places, folder, command, arguments)
    if command[:1] == ["config"] and _changes_the_users_config(command):
        return 0
    if (inside := _in_checkout(places, folder)) is None:
        os.execv(places.git, [places.git, *arguments])
    if git_questions.is_question(command):
        # The prefix of an archive's names is no place to look in.
        top = places.overlay if command[0] == "archive" else os.path.relpath(".", inside)
        relative = [word.replace(places.overlay, top) for word in command]
        if git_questions.STDIN in command:
            relative.append(os.fsdecode(sys.stdin.buffer.read()))
        answer = git_questions.ask(Path(places.checkout, inside), relative, places.git)
        _note(places, [inside, *relative], git_questions.digest(answer))
        shown = answer.stdout
        if "--show-toplevel" in command:
            shown = shown.replace(places.checkout, places.overlay)
        sys.stdout.buffer.write(os.fsencode(shown))
        sys.stderr.buffer.write(os.fsencode(answer.stderr))
        return answer.code
    done = subprocess.run([places.git, *arguments], stderr=subprocess.PIPE)
    sys.stderr.buffer.write(done.stderr)
    if b"not a git repository" in done.stderr.lower():
        failed = f"the build ran `git {' '.join(command)}`, which failed"
        _note(places, [], f"{failed}: its copy of the sources is no repository")
    return done.returncode


def _changes_the_users_config(command: list[str]) -> bool:
    words = [word for word in command[1:] if not word.startswith("-")]
    reads = any(word.startswith(("--get", "--list", "-l")) for word in command)
    reads |= words[:1] in (["get"], ["list"])
    writes = len(words) > 1 or any(word.startswith(("--unset", "--remove")) for word in command)
    return bool({"--global", "--system"} & set(command)) and writes and not reads


def _where(arguments: list[str]) -> tuple[str, list[str]]:
    """The folder that git will work in, and the command after git's own options."""
    folder, rest = os.getcwd(), list(arguments)
    while rest and rest[0].startswith("-"):
        option, equals, value = rest.pop(0).partition("=")
        if option in ("-C", "-c", "--git-dir", "--work-tree") and not equals and rest:
            value = rest.pop(0)
        if option in ("-C", "--git-dir"):
            folder = os.path.normpath(os.path.join(folder, value))
    return folder.removesuffix("/.git"), rest


def _in_checkout(places: Places, folder: str) -> str | None:
    """The checkout's folder that this one stands for, if any. The build tree stands for the top one."""
    for root in (places.overlay, places.build):  # A plain build's tree would lie in the checkout.
        if (inside := files.relative_to(f"{folder}/", root)) is not None:
            parents = (Path(root, parent) for parent in (Path(inside), *Path(inside).parents))
            if not any((parent / ".git").exists() for parent in parents):
                return os.path.normpath(inside) if root == places.overlay else "."
    return None


def _clone(places: Places, folder: str, command: list[str], arguments: list[str]) -> int:
    last = command[-1].rstrip("/")
    names_none = ":" in last or os.path.exists(os.path.join(folder, last, ".git")) or last.endswith(".git")
    target = os.path.join(folder, os.path.basename(last).removesuffix(".git") if names_none else last)
    target = os.path.normpath(target)
    is_new = not (os.path.exists(target) and os.listdir(target))
    code = subprocess.run([places.git, *arguments]).returncode
    if not (is_new and target.startswith(f"{os.path.dirname(places.fetched)}/")):
        return code
    kept = f"{places.fetched}/{digests.of_bytes(target)[:8]}-{digests.of_bytes(repr(command))[:16]}"
    if code == 0 and os.path.isdir(target):
        files.remove_tree(kept)
        _copy(target, f"{kept}.part")
        os.rename(f"{kept}.part", kept)
    elif code and os.path.isdir(kept):
        _copy(kept, target)
        _note(places, [], f"`git clone` of {os.path.basename(target)} failed: using what was fetched before")
        return 0
    return code


def _copy(source: str, target: str) -> None:
    def copy(old: str, new: str) -> None:
        # git never changes an object, and they are most of a clone.
        if "/.git/objects/" in old:
            os.link(old, new)
        else:
            shutil.copy2(old, new)

    files.remove_tree(target)
    shutil.copytree(source, target, symlinks=True, copy_function=copy)


def _note(places: Places, question: list[str], text: str) -> None:
    """Logs a question, as its folder and git's arguments, with its answer's digest. With none, logs a warning."""
    with open(f"{places.tools}/{_LOG}", "a") as log:
        log.write(json.dumps([question, text]) + "\n")
