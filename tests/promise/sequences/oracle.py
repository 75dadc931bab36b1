"""What a fresh clone gives under plain CMake, with no cache and nothing of buildkit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.workspace import contents

TOOLS = Path(sys.executable).parent


def sources(folder):
    return {path: data for path, (data, *_) in contents(folder).items() if not path.endswith((".pyc", ".so"))}


class Oracle:
    def __init__(self, folder, sdk):
        self._folder, self._sdk = folder, sdk
        self.libraries = {}

    def library(self, workspace):
        """None if the build fails. Trees that differ only in the package share one build."""
        tree = self._commit(workspace)
        listing = [
            line for line in workspace.git("ls-tree", tree).splitlines() if not line.endswith("\ttiny")
        ]
        variables = {name: value for name, value in workspace.settings["cmake"].items() if value}
        settings = (
            workspace.target,
            workspace.settings.get("arch"),
            variables.get("CMAKE_CXX_FLAGS_RELEASE"),
        )
        key = repr((listing, sorted(sources(workspace.outside).items()), settings))
        if key not in self.libraries:
            self.libraries[key] = self._build(workspace, tree, variables)
        return self.libraries[key]

    def _commit(self, workspace):
        """Of the working files, past the checkout's own index."""
        env = workspace.env
        workspace.env = env | {"GIT_INDEX_FILE": str(self._folder / "index")}
        try:
            (self._folder / "index").unlink(missing_ok=True)
            workspace.git("add", "-A")
            return workspace.git("commit-tree", "-m", "oracle", workspace.git("write-tree").strip()).strip()
        finally:
            workspace.env = env

    def _build(self, workspace, commit, variables):
        folder = self._folder / "clean"
        shutil.rmtree(folder, ignore_errors=True)
        workspace.git("clone", "-q", "--shared", "--no-checkout", ".", folder)
        workspace.git("-C", folder, "checkout", "-q", commit)
        variables |= {"CMAKE_BUILD_TYPE": "Release", "Python_EXECUTABLE": workspace.python}
        env = {"PATH": f"{TOOLS}:{os.environ['PATH']}"}
        if archs := workspace.settings.get("arch"):
            env |= {"ROCM_PATH": str(self._sdk), "PYTORCH_ROCM_ARCH": ";".join(archs)}
            variables |= {
                "CMAKE_HIP_COMPILER": self._sdk / "lib/llvm/bin/clang++",
                "CMAKE_HIP_COMPILER_ROCM_ROOT": self._sdk,
                "CMAKE_HIP_PLATFORM": "amd",
                "CMAKE_HIP_ARCHITECTURES": "gfx90a",
                "VLLM_TARGET_DEVICE": "rocm",
            }
        for arguments in (
            ["-GNinja", "-S.", "-Bbuild", *(f"-D{name}={value}" for name, value in variables.items())],
            ["--build", "build", "--target", workspace.target],
        ):
            if subprocess.run(
                [TOOLS / "cmake", *arguments], cwd=folder, env=env, capture_output=True
            ).returncode:
                return None
        return shutil.copy(
            folder / f"build/{workspace.target}.abi3.so", self._folder / f"{len(self.libraries)}.so"
        )
