"""A compile command, taken apart and freed of the work dir's path.

Paths are plain strings, as there are thousands in each compile.
"""

import functools
import os
import re
import shlex
import shutil
from dataclasses import dataclass

from buildkit.base import files, mounts

SOURCE = re.compile(r"[^-].*\.(c|cc|cpp|cxx|c\+\+|C|cu|hip|maca|mlu|s|S)", re.DOTALL)
ACTIONS = ("-c", "-dc", "-ptx", "-cubin", "-fatbin")
PATH_OPTION = re.compile(r"(-I|-isystem=?|-iquote|-idirafter|-include|-imacros|-MF|-o|)(/.*)", re.DOTALL)
OPTIONS_FILE = ("--options-file", "-optf")
MAX_RESPONSE_FILES = 100


@dataclass(frozen=True)
class Command:
    via: list[str]
    compiler: str
    flags: list[str]  # All but the source, the output and the depfile options.
    action: str
    source: str
    output: str
    depfile: str
    target: str
    response_files: list[str]
    cwd: str
    work_dir: str

    def argv(self, extra: list[str], depfile: str) -> list[str]:
        # Always -MD: a system header can change too.
        depend = ["-MD", "-MT", self.target, "-MF", depfile]
        return [self.compiler, *extra, *self.flags, *depend, "-o", self.output, self.action, self.source]

    def absolute(self, path: str) -> str:
        return absolute(path, self.cwd)

    def portable(self, path: str) -> str:
        """An absolute path, spelled the same in every work dir."""
        if path.startswith(self.work_dir + "/") and is_inside(self.cwd, self.work_dir):
            return os.path.relpath(path, self.cwd)
        return path


def split_via(words: list[str]) -> tuple[list[str], list[str]]:
    """The project's own launcher, unless it is ccache, and the compiler's command."""
    count = next((i for i, word in enumerate(words) if not word.startswith("--via=")), len(words))
    via = [word.removeprefix("--via=") for word in words[:count]]
    if via and os.path.basename(via[0]) == "ccache":
        via = []
    return [word for word in via if os.path.basename(word) != "ccache"], words[count:]


def parse(via: list[str], argv: list[str], work_dir: str) -> Command | None:
    """Takes a command apart. None unless it compiles one source to one named output."""
    cwd = os.getcwd()
    real_work_dir = os.path.realpath(work_dir)
    response_files: list[str] = []
    try:
        words = _expand(argv[1:], response_files)
    except (OSError, ValueError):
        return None  # The compiler will say what is wrong with the response file.
    if is_inside(cwd, real_work_dir):
        words = [_relative(word, (work_dir, real_work_dir), cwd) for word in words]
        cwd = work_dir + cwd.removeprefix(real_work_dir)

    flags, named, action, source = [], {}, "", ""
    remaining = iter(enumerate(words))
    for index, word in remaining:
        if word in ("-o", "-MF", "-MT", "-MQ"):
            named[word] = next(remaining, (0, ""))[1]
        elif word in ACTIONS and not action:
            action = word
            if index == len(words) - 2 and not words[-1].startswith("-"):
                source = next(remaining)[1]  # CMake's form, whatever the extension.
        elif word not in ("-MD", "-MMD", "-MP", action):
            flags.append(word)
    sources = list(filter(SOURCE.fullmatch, flags))
    if not source and len(sources) == 1:
        source = sources[0]
        flags.remove(source)
    output = named.get("-o")
    if not (action and source and output) or output.startswith("-") or mounts.is_virtual(output):
        return None
    return Command(
        via=via,
        compiler=os.path.join(cwd, shutil.which(argv[0]) or argv[0]),
        flags=flags,
        action=action,
        source=source,
        output=output,
        depfile=named.get("-MF", output + ".d"),
        target=named.get("-MT") or named.get("-MQ") or output,
        # Ninja writes OBJECT.rsp for one command, and deletes it afterwards.
        response_files=[path for path in response_files if path != output + ".rsp"],
        cwd=cwd,
        work_dir=work_dir,
    )


def _expand(words: list[str], response_files: list[str]) -> list[str]:
    expanded = []
    remaining = iter(words)
    for word in remaining:
        if word.startswith("@") or word in OPTIONS_FILE:
            response_files.append(word[1:] if word.startswith("@") else next(remaining, ""))
            if len(response_files) > MAX_RESPONSE_FILES:
                raise ValueError("response files include each other")
            text = files.read(response_files[-1]).decode("utf-8-sig", "surrogateescape")
            expanded += _expand(shlex.split(text), response_files)
        else:
            expanded.append(word)
    return expanded


def _relative(word: str, work_dirs: tuple[str, str], cwd: str) -> str:
    """The word with its path made relative, if the compiler opens it: one in a -D is the program's business."""
    if match := PATH_OPTION.fullmatch(word):
        option, path = match.groups()
        for work_dir in work_dirs:
            if is_inside(path, work_dir):
                # Not relpath of the whole: it would fold a `..` that follows a link.
                real = work_dirs[1] + path.removeprefix(work_dir)
                start = cwd if is_inside(real, cwd) else work_dirs[1]
                path = (os.path.relpath(start, cwd) + real.removeprefix(start)).removeprefix("./")
                return option + ("./" + path if path.startswith(("-", "@")) else path or ".")
    return word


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
