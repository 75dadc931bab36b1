"""Stands between a build script and the programs that it starts, and notes the compiles, links and CMake calls.

A command that is only noted leaves a placeholder where its output would be. Wherever a placeholder
turns up in the wheel, that output belongs.
"""

from __future__ import annotations

import concurrent.futures
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable
from typing import Any

PLACEHOLDER = "buildkit placeholder for step "
_CHANGE_IN_PLACE = re.compile(r"(.*-)?(ranlib|strip|patchelf|chrpath)")
_ARCHIVER = re.compile(r"(.*-)?ar")
_ONLY_ASKS = ("--version", "-version", "--help", "-E", "-P", "-t")
_COPIERS = ("shutil.py", "file_util.py", "commands.py")


class Stop(BaseException):
    """Not an `Exception`, so that the script cannot catch it and go another way."""

    def __init__(self, kind: str, text: str) -> None:
        self.kind, self.text = kind, text


class Commands:
    def __init__(self, question: dict[str, Any], declared: Callable[[], set[str]]) -> None:
        """`declared` gives the sources of the script's extensions. A trial compile has none of them."""
        self._declared, self._start_env = declared, dict(os.environ)
        # With a shim, commands are run after all, and the compiles go through it.
        self._shim: str | None = question["shim"]
        self._jobs, self._ninja = question["jobs"], question["ninja"]
        self._stops_at_cmake = question["stop_at_cmake"]
        self._popen = subprocess.Popen.__init__
        self._placeholders: set[str] = set()
        self.steps: list[dict[str, Any]] = []
        self.cmake: list[dict[str, Any]] = []
        self.on_cmake: Callable[[], None] = lambda: None
        self.stopped: Stop | None = None

    def start(self) -> None:
        def popen(process: Any, args: Any, *arguments: Any, **options: Any) -> None:
            folder = os.path.abspath(options.get("cwd") or ".")
            words = _words(args, shell=options.get("shell", False))
            text = (
                " ".join(words) if words else os.fsdecode(args if isinstance(args, (str, bytes)) else args[0])
            )
            instead = self._instead(words, text, folder, dict(options.get("env") or os.environ))
            if instead:
                args, options = instead, {**options, "shell": False, "executable": None}
            self._popen(process, args, *arguments, **options)

        subprocess.Popen.__init__ = popen  # type: ignore[assignment,method-assign]
        os.system = lambda command: subprocess.call(command, shell=True) << 8
        sys.addaudithook(self._audit)

    def stop(self, kind: str, text: str) -> None:
        """Also noted, as a bare `except` or a thread may swallow it."""
        self.stopped = self.stopped or Stop(kind, text)
        raise self.stopped

    def _instead(
        self, words: list[str] | None, text: str, folder: str, env: dict[str, str]
    ) -> list[str] | None:
        """The command to run in its place, if any."""
        if not self._stops_at_cmake and re.search(r"://\S+\.whl\b|\bpip[\d.]* download\b", text):
            self.stop("download", text)
        if words:
            program = os.path.basename(words[0])
            if program == "git" and "submodule" in words and "status" not in words:
                # The overlay has the submodules as they are checked out.
                return ["true"]
            if program.startswith("cmake") and self._stops_at_cmake and not set(words[1:2]) & set(_ONLY_ASKS):
                self.cmake.append(self._step(words, folder, env))
                self.on_cmake()
                return ["true"]
            if self.cmake and program in ("make", "ninja"):
                return ["true"]
            if program == "ninja" and not set(words) & set(_ONLY_ASKS):
                return self._instead_of_ninja(words, folder, env)
            if self._is_a_step(words, folder):
                if not self._shim:
                    return self._note(words, folder, env)
                return [self._shim, *words] if "-c" in words else None
        if used := next((path for path in self._placeholders if os.path.basename(path) in text), None):
            self.stop("needs-outputs", f"runs `{text[:80]}` on {os.path.basename(used)}")
        return None

    def _instead_of_ninja(self, words: list[str], folder: str, env: dict[str, str]) -> list[str] | None:
        options, targets, rest = [], [], iter(words[1:])
        for word in rest:
            value = next(rest) if word in ("-C", "-f", "-j", "-k", "-l", "-d", "-w") else ""
            if word == "-C":
                folder = os.path.join(folder, value)
            elif word == "-f":
                options += [word, value]
            elif not word.startswith("-"):
                targets.append(word)
        command = [self._ninja, "-t", "commands"]
        listing = subprocess.run(
            [command[0], *options, *command[1:], *targets], cwd=folder, capture_output=True
        )
        lines = os.fsdecode(listing.stdout).splitlines()
        listed = [words for words in (_words(line, shell=True) for line in lines) if words]
        if not any(self._is_a_step(each, folder) for each in listed):
            return None
        if len(listed) != len(lines) or not all(_output(each) for each in listed):
            if self._shim:
                return None
            self.stop("needs-outputs", "has Ninja run more than compilers and linkers")

        def run(command: list[str]) -> int:
            os.makedirs(os.path.dirname(os.path.join(folder, _output(command))), exist_ok=True)
            return subprocess.call(command, cwd=folder, env=env)

        if self._shim:
            with concurrent.futures.ThreadPoolExecutor(self._jobs) as pool:
                failed = any(list(pool.map(run, [each for each in listed if "-c" in each])))
            return ["false" if failed or any(run(each) for each in listed if "-c" not in each) else "true"]
        for each in listed:
            self._note(each, folder, env)
        return ["true"]

    def _is_a_step(self, words: list[str], folder: str) -> bool:
        paths = {os.path.normpath(os.path.join(folder, word)) for word in words[1:]}
        if _CHANGE_IN_PLACE.fullmatch(os.path.basename(words[0])):
            return "-o" not in words and any(step["output"] in paths for step in self.steps)
        is_compile = bool({"-c", "-dc"} & set(words) and paths & self._declared())
        return bool(_output(words)) and (is_compile or bool(paths & self._placeholders))

    def _note(self, words: list[str], folder: str, env: dict[str, str]) -> list[str]:
        step = self._step(words, folder, env)
        if not _output(words):
            paths = {os.path.normpath(os.path.join(folder, word)) for word in words}
            next(each for each in reversed(self.steps) if each["output"] in paths)["then"].append(step)
            return ["true"]
        step["output"] = output = os.path.normpath(os.path.join(folder, _output(words)))
        self.steps.append(step)
        self._placeholders.add(output)
        os.makedirs(os.path.dirname(output), exist_ok=True)
        with open(output, "w") as stream:
            stream.write(f"{PLACEHOLDER}{self.steps.index(step)}\n")
        return ["true"]

    def _step(self, words: list[str], folder: str, env: dict[str, str]) -> dict[str, Any]:
        changed = {name: value for name, value in env.items() if self._start_env.get(name) != value}
        return {"words": words, "folder": folder, "env": changed, "output": "", "then": []}

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "urllib.Request" and ".whl" in details[0] and not self._stops_at_cmake:
            self.stop("download", details[0])
        elif event == "open" and isinstance(details[0], (str, os.PathLike)):
            path, is_read = os.path.abspath(details[0]), not details[2] & (os.O_WRONLY | os.O_RDWR)
            if path.endswith(".whl") and self.cmake:
                self.stop("done", "")
            elif path.endswith(".whl") and is_read and not self._stops_at_cmake:
                self.stop("download", path)
            elif path in self._placeholders and not sys._getframe(1).f_code.co_filename.endswith(_COPIERS):
                self.stop("needs-outputs", f"opens {os.path.basename(path)}")
        elif event in ("import", "ctypes.dlopen"):
            name = os.path.basename(str(details[event == "import"]))
            if name in map(os.path.basename, self._placeholders):
                self.stop("needs-outputs", f"loads {name}")


def _words(args: Any, *, shell: bool) -> list[str] | None:
    """None for a command that needs a shell for more than its quotes."""
    words = [os.fsdecode(word) for word in ([args] if isinstance(args, (str, bytes, os.PathLike)) else args)]
    if not shell:
        return words
    quoted = re.compile(r"""\\.|'[^']*'|"(?:[^"\\$`]|\\.)*\"""")
    return None if re.search(r"""[$`|&;<>*?("'\n]""", quoted.sub("", words[0])) else shlex.split(words[0])


def _output(words: list[str]) -> str:
    if _ARCHIVER.fullmatch(os.path.basename(words[0])):
        return next((word for word in words if word.endswith(".a")), "")
    return words[words.index("-o") + 1] if "-o" in words[:-1] else ""
