"""Compiles generated programs by every method, and holds each object against the bare compiler's."""

import os
import subprocess
import traceback
from collections import Counter
from unittest import mock

import buildkit.accelerate.draft.methods
import buildkit.accelerate.methods  # noqa: F401  Imported once, and not in each fork.
from buildkit.accelerate import launcher
from buildkit.accelerate.draft import clang, gcc
from buildkit.accelerate.kernel_groups import groups
from buildkit.binary.compare import compare
from buildkit.shim import object_files, receipt, self_test, settings
from tests.accelerate.conftest import NVCC
from tests.accelerate.generated import programs

# However small a program is, a draft precompiles it and each kernel is a group. No self-test shields a method.
THRESHOLDS = [
    (clang, "WORTH_PRECOMPILING", 1),
    (gcc, "WORTH_PRECOMPILING", 1),
    (groups, "GROUP_BYTES", 1),
    (self_test, "require_same_code", lambda *_: None),
    (self_test, "recording_gap", lambda _: ""),
]
DEVICE_SECTIONS = (".hip_fatbin", ".nv_fatbin")


def _device_code(path):
    return [code for each, code in object_files.sections(path.read_bytes()) if each.name in DEVICE_SECTIONS]


class Runner:
    def __init__(self, folder, clang, facts):
        """`clang` is a compiler, and the flags that it needs for HIP."""
        self.work, self.cache, self.clang = folder / "work", folder / "cache", clang
        self.build = self.work / "build"
        self.build.mkdir(parents=True)
        self.cache.mkdir()
        (self.cache / "facts").symlink_to(facts)
        self.methods, self.notes = Counter(), Counter()

    def differences(self, seed, edits=1, patches=(), language=None):
        """In words. `patches` are an object, a name and a value each, for the compiles only."""
        found = []
        for number, program in enumerate(programs.versions(seed, edits, language)):
            modes = ["exact", "kernels"] if program.language == "hip" else ["kernels"]
            compiler = [*self._compiler(program.language), *program.flags]
            for each in self.check(program.files(), compiler, program.source, modes, patches):
                found.append(f"seed {seed}, edit {number}, {each}")
        return found

    def check(self, files, compiler, source, modes, patches):
        for name, text in files.items():
            (path := self.work / name).parent.mkdir(parents=True, exist_ok=True)
            if not path.exists() or path.read_text() != text:
                path.write_text(text)
        command = [*compiler, "-isystem", str(self.work.parent / "library"), "-c", f"../src/{source}"]
        bare = subprocess.run([*command, "-o", "bare.o"], cwd=self.build, capture_output=True)
        if "draft" not in modes and command[0] != NVCC:  # It leaves all that a build might wrongly take up.
            self._compile(command, "draft", [])
        return [
            f"{mode}: {each}"
            for mode in modes
            for each in self._check(command, mode, patches, bare.returncode)
        ]

    def _compiler(self, language):
        compiler = {
            "hip": [*self.clang, "-nogpuinc", "-cuid=same"],
            "clang": self.clang[:1],
            "gcc": ["g++"],
            "cuda": [NVCC, "--extended-lambda", "-Xcompiler"],
        }
        return [*compiler[language], "-fPIC"]

    def _compile(self, command, mode, patches):
        """`mode` is a value of `accelerate`, or "draft"."""
        tools, is_draft = self.work / "tools", mode == "draft"
        chosen = settings.Settings(
            str(self.work),
            str(self.cache),
            None,
            "kernels" if is_draft else mode,
            1,
            drafts=[str(self.build / "ours.o")] * is_draft,
        )
        settings.install(tools, chosen)
        arguments, patches = [str(tools), *command, "-o", "ours.o"], [*THRESHOLDS, *patches]
        if is_draft and command[0] == "g++":  # With one core, its header is not made beside the compile.
            self._in_fork(arguments, [*patches, (os, "environ", os.environ | {settings.ONLY_HEADERS: "1"})])
        return self._in_fork(arguments, patches)

    def _check(self, command, mode, patches, bare_code):
        code = self._compile(command, mode, patches)
        if code != bare_code:
            return [f"it exited with {code}, and the bare compiler with {bare_code}"]
        # Now and then, two features make a program that is not valid.
        if bare_code:
            self.methods["refused by both"] += 1
            return []
        made = receipt.load(self.build / "ours.o")
        self.methods[f"{mode} as {made.method}"] += 1
        self.notes.update(made.notes)
        comparison = compare(self.build / "ours.o", self.build / "bare.o")
        found = comparison.differences + comparison.unproven
        # Debug info names the work dir, which only the bare compiler spells out.
        is_exact = made.method == "exact" and not any(
            word in ("-g", "-g1", "-gline-tables-only", "-lineinfo") for word in command
        )
        if is_exact and _device_code(self.build / "ours.o") != _device_code(self.build / "bare.o"):
            found.append("the device code has other bytes")
        return found

    def _in_fork(self, arguments, patches):
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        try:
            os.chdir(self.build)
            for patch in patches:
                mock.patch.object(*patch).start()
            os._exit(launcher.main(arguments))
        finally:
            traceback.print_exc()
            os._exit(99)
