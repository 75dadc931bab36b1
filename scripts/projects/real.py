"""Real projects, each fetched as its source archive and installed by pip in an environment of its own."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path
from typing import NamedTuple


class Project(NamedTuple):
    version: str
    shape: str
    # The one to edit.
    source: str
    # The arguments of Python that run its own tests, and the files of the checkout that they need.
    test: str
    test_files: tuple = ("tests",)
    needs: tuple = ()


PYTEST = "-m pytest -q -x -p no:cacheprovider"
PROJECTS = {
    "markupsafe": Project("3.0.4", "setuptools, with its own build_ext", f"{PYTEST} tests"),
}


def call(*command, cwd="/", env=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


class Installed:
    def __init__(self, folder, name):
        self.project, self.root = PROJECTS[name], folder / name
        self.checkout, self.python = self.root / "checkout", self.root / "service/bin/python"
        self.site = Path(sysconfig.get_path("platlib", vars={"platbase": self.root / "service"}))
        self.env = os.environ | {
            "VIRTUAL_ENV": str(self.root / "service"),
            "PATH": f"{self.python.parent}:{os.environ['PATH']}:{Path(sys.executable).parent}",
            "BUILDKIT_WORK_DIR": str(self.root / "work"),
            "BUILDKIT_PRESET": "cpu",
            "CCACHE_DIR": str(self.root / "ccache"),
        }
        if not (self.root / "pip's").exists():
            self._set_up(name)

    def pip(self, *arguments):
        call(self.python, "-m", "pip", *arguments, env=self.env)

    def buildkit(self, *arguments):
        return call(sys.executable, "-m", "buildkit", *arguments, cwd=self.checkout, env=self.env)

    def _set_up(self, name):
        shutil.rmtree(self.root, ignore_errors=True)
        venv.create(self.root / "service", symlinks=True)
        # For pip, pytest, torch and the build tools.
        (self.site / "tools.pth").write_text(sysconfig.get_path("platlib"))
        if self.project.needs:
            self.pip("install", *self.project.needs)
        source = ("--no-deps", "--no-build-isolation", "--no-binary", name)
        self.pip("download", *source, "-d", self.root / "archive", f"{name}=={self.project.version}")
        with tarfile.open(next((self.root / "archive").glob("*.tar.gz"))) as archive:
            archive.extractall(self.root / "unpacked")
        shutil.copytree(unpacked := next((self.root / "unpacked").iterdir()), self.checkout)
        self.pip("install", "--no-deps", "--no-build-isolation", "--ignore-installed", unpacked)
        shutil.copytree(self.site, self.root / "pip's")
