"""Stands between a build script and the programs that it starts.

A compile or a link is a *step*: it is noted and run, a compile through the shim. CMake is left to
buildkit, which watches what it reads. Any other program is run as it is, and named in the answer.
"""

from __future__ import annotations

import concurrent.futures
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
import urllib.error
from typing import Any, NamedTuple

REQUEST = "buildkit-request "
_SOURCE = re.compile(r"[^-].*\.(c|cc|cpp|cxx|c\+\+|C|cu|hip|maca|mlu|s|S)", re.DOTALL)
_COMPILER = re.compile(r"(.*(cc|\+\+|clang)|(.*-)?ld)[-.\d]*")
_CHANGE_IN_PLACE = re.compile(r"(.*-)?(ranlib|strip|patchelf|chrpath)")
_ARCHIVER = re.compile(r"(.*-)?ar")
_BUILD_TOOL = re.compile(r"cmake\d?|g?make|ninja(-build)?")
# What a tool may be asked about itself. To Ninja, -v means to build.
_QUESTIONS = {
    _COMPILER: re.compile(r"( (--version|--help|-[vV]|-dump\w+))+"),
    _BUILD_TOOL: re.compile(r" (--version|--help|-E capabilities)"),
}
_DOWNLOAD = re.compile(r"://\S+\.whl\b|\bpip[\d.]* download\b")
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")
# The shim asks for a depfile itself.
_DEPFILE_FLAGS = ("-MD", "-MMD", "--generate-dependencies-with-compile")
_DEPFILE_OPTIONS = ("-MF", "--dependency-output")
# Runs a step, and keeps its messages, its receipt and its exit code under a name of its own.
_KEEPING = """k=$1 r=$2; shift 2; "$@" 2>"$k.log"; code=$?; cat "$k.log" >&2
cp "$r" "$k.receipt" 2>/dev/null; echo $code >"$k.code"; exit $code"""


class Stop(BaseException):
    """Ends the script. It is no `Exception`, so that the script cannot catch it and go another way."""


class Call(NamedTuple):
    words: list[str]
    folder: str
    env: dict[str, str]


class Commands:
    def __init__(self, question: dict[str, Any], reads: Any) -> None:
        self._question, self._reads, self._start_env = question, reads, dict(os.environ)
        self._popen = subprocess.Popen.__init__
        self._requests = os.fdopen(os.dup(1), "w")
        self._lock = threading.RLock()
        self._compilers: set[str] = set()
        self.steps: list[dict[str, Any]] = []
        # The commands of which nothing is known, and the tools that were only asked about themselves.
        self.programs: list[str] = []
        self.tools: set[str] = set()
        # A ready-made wheel that the script wanted, and whether it was stopped for that.
        self.download, self.is_stopped = "", False

    def start(self) -> None:
        def popen(process: Any, args: Any, *arguments: Any, **options: Any) -> None:
            if self._reads.counts():
                words = _words(args, shell=options.get("shell", False))
                env = dict(os.environ if options.get("env") is None else options["env"])
                call = Call(words, os.path.abspath(options.get("cwd") or "."), env)
                if instead := self._instead(call):
                    args = instead.words
                    options = {**options, "env": instead.env, "shell": False, "executable": None}
            self._popen(process, args, *arguments, **options)

        subprocess.Popen.__init__ = popen  # type: ignore[assignment,method-assign]
        os.system = lambda command: subprocess.call(command, shell=True) << 8
        sys.addaudithook(self._audit)

    def _instead(self, call: Call) -> Call | None:
        """The call to run in this one's place; None to run it as it is."""
        words, program = call.words, os.path.basename(call.words[0])
        if _DOWNLOAD.search(" ".join(words)):
            self._refuse_wheel(" ".join(words))
        if program == "git":  # It is buildkit's, and the overlay has the submodules as they are checked out.
            return _exiting(call, 0) if "submodule" in words and "status" not in words else None
        if self._asks_about_a_tool(call) or _is_from_platform_module():
            return None
        if _BUILD_TOOL.fullmatch(program):
            code = self._ask_buildkit(call)
            if code is None and program.startswith("ninja"):
                code = self._run_ninjas_steps(call)
            if code is not None:
                return _exiting(call, code)
        with self._lock:
            return self._as_step(call) or self._as_unknown(call)

    def _asks_about_a_tool(self, call: Call) -> bool:
        first, *rest = call.words
        is_search = os.path.basename(first) == "which" and len(rest) == 1
        tool = rest[0] if is_search else first
        name, asked = os.path.basename(tool), " ".join(["", *rest])
        questions = (words for kind, words in _QUESTIONS.items() if kind.fullmatch(name))
        if not (is_search or any(words.fullmatch(asked) for words in questions)):
            return False
        self.tools.update(filter(None, [shutil.which(tool, path=call.env.get("PATH"))]))
        return True

    def _ask_buildkit(self, call: Call) -> int | None:
        """Offers a call to buildkit, and returns its exit code if buildkit has carried it out."""
        request = {"words": call.words, "folder": call.folder, "env": self._changes(call.env)}
        with self._lock, self._reads.hidden():
            print(f"\n{REQUEST}{json.dumps(request)}", file=self._requests, flush=True)
            with open(self._question["replies"]) as stream:
                code: int | None = json.load(stream)
        if code is not None:
            # buildkit cannot see which of the script's copies CMake reads.
            self._reads.files |= self._reads.copied_by_project
        return code

    def _run_ninjas_steps(self, call: Call) -> int | None:
        """Runs a Ninja file's steps, and returns the exit code; None if they are not all compiles and links."""
        steps = self._ninjas_commands(call)
        compiles = list(filter(_is_compile, steps))
        if not (compiles and all(_output(step.words) for step in steps)):
            return None
        codes: list[int] = []

        def run(step: Call) -> None:
            if not any(codes):
                os.makedirs(os.path.dirname(os.path.join(step.folder, _output(step.words))), exist_ok=True)
                codes.append(subprocess.call(step.words, cwd=step.folder, env=step.env))

        with concurrent.futures.ThreadPoolExecutor(self._question["jobs"]) as pool:
            list(pool.map(run, compiles))
        for step in steps:
            if step not in compiles:
                run(step)
        return int(any(codes))

    def _ninjas_commands(self, call: Call) -> list[Call]:
        folder, options, targets, rest = call.folder, [], [], iter(call.words[1:])
        for word in rest:
            value = next(rest) if word in ("-C", "-f", "-j", "-k", "-l", "-d", "-w") else ""
            if word == "-C":
                folder = os.path.normpath(os.path.join(folder, value))
            elif word == "-f":
                options += [word, value]
            elif word == "-t":
                return []
            elif not word.startswith("-"):
                targets.append(word)
        with self._reads.hidden():
            command = [self._question["ninja"], *options, "-t", "commands", *targets]
            lines = subprocess.run(command, cwd=folder, capture_output=True).stdout.splitlines()
        return [Call(_words(line, shell=True), folder, call.env) for line in lines]

    def _as_step(self, call: Call) -> Call | None:
        launchers = list(itertools.takewhile(lambda word: os.path.basename(word) in _LAUNCHERS, call.words))
        words = call.words[len(launchers) :]
        made = {step["output"] for step in self.steps}
        used = [path for path in _paths(call) if path in made]
        kept = os.path.join(self._question["steps"], str(len(self.steps)))
        output = os.path.normpath(os.path.join(call.folder, _output(words)))
        step: dict[str, Any] = {"launcher": [], "source": ""}
        if _is_compile(call):
            self._compilers.add(words[0])
            words = [*_without_depfile(words), *self._question["defines"]]
            step["launcher"] = [self._question["shim"], *(f"--via={word}" for word in launchers)]
            step["source"] = next(filter(_SOURCE.fullmatch, _paths(call)))
        elif not used or any(map(_SOURCE.fullmatch, words[1:])):
            return None
        elif _CHANGE_IN_PLACE.fullmatch(os.path.basename(words[0])) and "-o" not in words:
            output = used[0]
        elif not (_output(words) and self._is_linker(words[0])):
            return None
        elif "-shared" in words and self._question["linker_lists"] and _has_usual_linker(words):
            words = [*words, f"-Wl,--dependency-file={os.path.relpath(kept, call.folder)}.link.d"]

        changes = self._changes(call.env)
        step.update(words=words, folder=call.folder, env=changes, output=output, began=time.time())
        self.steps.append(step)
        with self._reads.hidden(), open(f"{kept}.json", "w") as stream:
            json.dump(step, stream)
        self._reads.origins.pop(output, None)
        command = [*step["launcher"], *words]
        if self._question["is_survey"] and (used or step["source"].startswith(self._question["overlay"])):
            command = ["touch", output]
        receipt = f"{output}.receipt" if step["source"] else os.devnull
        # As when the step is run again by itself, it sees only the variables that builds are given.
        env = {name: value for name, value in (self._question["env"] | changes).items() if value is not None}
        return Call(["sh", "-c", _KEEPING, "sh", kept, receipt, *command], call.folder, env)

    def _is_linker(self, program: str) -> bool:
        name = os.path.basename(program)
        return program in self._compilers or bool(_COMPILER.fullmatch(name) or _ARCHIVER.fullmatch(name))

    def _as_unknown(self, call: Call) -> Call:
        """Notes a program of which nothing is known. Its compiles reach the shim through the PATH."""
        words = call.words
        self.programs.append(words[2] if words[:2] == ["/bin/sh", "-c"] else shlex.join(words))
        if words[0].endswith("cmake") and not {"--build", "--install", "-E", "-P"}.intersection(words):
            words = [*words, *self._question["cache_variables"]]
        path = os.pathsep.join([self._question["compilers"], call.env.get("PATH", os.defpath)])
        return Call(words, call.folder, self._question["launchers"] | call.env | {"PATH": path})

    def _changes(self, env: dict[str, str]) -> dict[str, str | None]:
        """The variables that the script has set, and with None those that it has removed."""
        names = sorted({*env, *self._start_env})
        return {name: env.get(name) for name in names if env.get(name) != self._start_env.get(name)}

    def _refuse_wheel(self, where: str) -> None:
        self.download, self.is_stopped = where, True
        raise Stop

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "urllib.Request" and ".whl" in details[0]:
            self.download = details[0]
            # As with no network, on which such scripts compile instead.
            raise urllib.error.URLError("buildkit takes no ready-made wheel")
        if event == "open" and str(details[0]).endswith(".whl"):
            if not (details[2] & (os.O_WRONLY | os.O_RDWR) or self._reads.is_packing):
                self._refuse_wheel(str(details[0]))
        elif event in ("os.fork", "os.exec", "os.posix_spawn"):
            if self._reads.counts() and not sys._getframe(1).f_code.co_filename.endswith("/subprocess.py"):
                self.programs.append(event)
        elif event == "import" and details[0].startswith("multiprocessing.popen_") and self._reads.counts():
            self.programs.append("multiprocessing")


def _exiting(call: Call, code: int) -> Call:
    return call._replace(words=["/bin/sh", "-c", f"exit {code}"])


def _is_from_platform_module() -> bool:
    """Whether the caller is `platform`, which runs `uname` and the like to describe the machine."""
    frame: Any = sys._getframe(3)
    while frame.f_code.co_filename == subprocess.__file__:
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__") == "platform")


def _words(args: Any, *, shell: bool) -> list[str]:
    """A command's words. One that needs a shell for no more than its quotes is taken apart."""
    words = [os.fsdecode(word) for word in ([args] if isinstance(args, (str, bytes, os.PathLike)) else args)]
    if not shell:
        return words
    quoted = re.compile(r"""\\.|'[^']*'|"(?:[^"\\$`]|\\.)*\"""")
    needs_shell = re.search(r"""[$`|&;<>*?("'\n#~]|^\s*(\w+=|cd |$)""", quoted.sub("x", words[0]))
    return ["/bin/sh", "-c", *words] if needs_shell else shlex.split(words[0])


def _paths(call: Call) -> list[str]:
    words = (word for word in call.words[1:] if not word.startswith("-"))
    return [os.path.normpath(os.path.join(call.folder, word)) for word in words]


def _is_compile(call: Call) -> bool:
    sources = list(filter(_SOURCE.fullmatch, _paths(call)))
    only_compiles = "-c" in call.words or "-dc" in call.words
    return only_compiles and len(sources) == 1 and _output(call.words).endswith(".o")


def _output(words: list[str]) -> str:
    if words and _ARCHIVER.fullmatch(os.path.basename(words[0])):
        return next((word for word in words if word.endswith(".a")), "")
    return words[words.index("-o") + 1] if "-o" in words[:-1] else ""


def _has_usual_linker(words: list[str]) -> bool:
    return not re.search(r"nvcc|-fuse-ld|--ld-path", " ".join(words))


def _without_depfile(words: list[str]) -> list[str]:
    pairs = zip(["", *words], words)  # noqa: B905
    dropped = (*_DEPFILE_FLAGS, *_DEPFILE_OPTIONS)
    return [word for before, word in pairs if word not in dropped and before not in _DEPFILE_OPTIONS]
