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

import rocm

PYTEST = "-m pytest -q -x -p no:cacheprovider"


class Project(NamedTuple):
    version: str
    shape: str
    # The one to edit.
    source: str
    # The arguments of Python that run its own tests, and the files of the checkout that they need.
    test: str = f"{PYTEST} tests"
    test_files: tuple = ("tests",)
    needs: tuple = ()
    # What `__FILE__` starts with under buildkit, where pip's build has the folder that it ran in.
    files_from: str = ""
    # For `--speed`: a piece of the source, and what it becomes. NEW is a number that no cache has seen.
    edit: tuple = ()
    # A data file to edit as well: its path in the checkout, and in site-packages.
    data: tuple = ()


def _with_data(version, shape, source, data, installed):
    return Project(version, shape, source, test="", test_files=(), data=(data, installed))


PROJECTS = {
    "markupsafe": Project("3.0.4", "its own build_ext", "src/markupsafe/_speedups.c"),
    "bitarray": Project(
        "3.13.0",
        "two extensions",
        "bitarray/_util.c",
        f"{PYTEST} --pyargs bitarray.test_bitarray bitarray.test_util",
        (),
    ),
    "ujson": Project("6.1.0", "a top-level module", "src/ujson/encode.c", needs=("setuptools-scm[simple]",)),
    "pyclipper": Project("1.4.0", "Cython", "src/clipper.cpp", needs=("setuptools-scm",)),
    "qdldl": Project(
        "0.1.9.post1", "a CMake library on the side", "cpp/qdldl.cpp", needs=("pybind11", "scipy")
    ),
    "torchlpc": Project(
        "0.7.2",
        "CppExtension",
        "torchlpc/csrc/scan_cpu.cpp",
        f"{PYTEST} tests/test_extension.py",
        needs=("numba",),
        files_from="../../../src",
    ),
    "torch-discounted-cumsum": Project(
        "1.1.0",
        "CppExtension, a top-level module",
        "torch_discounted_cumsum/discounted_cumsum_cpu.cpp",
        f"{PYTEST} tests/test.py -k validity",
        needs=("tqdm",),
        files_from="../../../src",
    ),
    "torch-discounted-cumsum+rocm": Project(
        "1.1.0",
        "CUDAExtension under ROCm",
        "torch_discounted_cumsum/discounted_cumsum_cuda_kernel.cu",
        edit=("return a + b * pow", "return a + scalar_t(NEW) * b * pow"),
    ),
    "mapbox-earcut": Project("2.1.0", "scikit-build-core, nanobind", "src/main.cpp", needs=("nanobind",)),
    "pybase64": Project(
        "1.5.4",
        "scikit-build-core, a vendored library",
        "src/pybase64/_pybase64.c",
        f"{PYTEST} tests/test_pybase64.py",
        ("tests", "conftest.py"),
    ),
    "soxr": Project(
        "1.2.0",
        "scikit-build-core, generated sources",
        "src/soxr_ext.cpp",
        f"{PYTEST} tests/test_resample.py",
        needs=("nanobind", "setuptools-scm"),
    ),
    "lru-dict": _with_data(
        "1.4.1", "package data", "src/lru/_lru.c", "src/lru/__init__.pyi", "lru/__init__.pyi"
    ),
    "crc32c": _with_data(
        "2.8", "a trial compile", "src/crc32c/ext/_crc32c.c", "src/crc32c/py.typed", "crc32c/py.typed"
    ),
    "wrapt": _with_data(
        "2.0.1",
        "an optional extension",
        "src/wrapt/_wrappers.c",
        "src/wrapt/__init__.pyi",
        "wrapt/__init__.pyi",
    ),
    "pyrsistent": _with_data(
        "0.20.0",
        "a fallback if its extension fails",
        "pvectorcmodule.c",
        "pyrsistent/typing.pyi",
        "pyrsistent/typing.pyi",
    ),
    "setproctitle": _with_data(
        "1.3.7",
        "a package in another folder",
        "src/setproctitle.c",
        "pkg/setproctitle/py.typed",
        "setproctitle/py.typed",
    ),
}


def call(*command, cwd="/", env=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


class Installed:
    def __init__(self, folder, name, rig=None):
        """`rig` is that of vLLM 0.18.1, for a name that ends in +rocm."""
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
        name, _, is_rocm = name.partition("+")
        self.env |= rocm.variables(self.root / "rocm") if is_rocm else {}
        if not (self.root / "pip's").exists():
            self._set_up(name, is_rocm and rig)

    def pip(self, *arguments, **env):
        call(self.python, "-m", "pip", *arguments, env=self.env | env)

    def buildkit(self, *arguments):
        return call(sys.executable, "-m", "buildkit", *arguments, cwd=self.checkout, env=self.env)

    def _set_up(self, name, rig):
        shutil.rmtree(self.root, ignore_errors=True)
        venv.create(self.root / "service", symlinks=True)
        # For pip, pytest, torch and the build tools.
        (self.site / "tools.pth").write_text(sysconfig.get_path("platlib"))
        if rig:
            rocm.set_up(rig, self.root / "rocm", self.site)
        if self.project.needs:
            self.pip("install", *self.project.needs)
        source = ("--no-deps", "--no-build-isolation", "--no-binary", name)
        self.pip("download", *source, "-d", self.root / "archive", f"{name}=={self.project.version}")
        with tarfile.open(next((self.root / "archive").glob("*.tar.gz"))) as archive:
            archive.extractall(self.root / "unpacked")
        shutil.copytree(unpacked := next((self.root / "unpacked").iterdir()), self.checkout)
        mapped = {"CPPFLAGS": f"-fmacro-prefix-map={unpacked}={self.project.files_from}"}
        install = ("install", "--no-deps", "--no-build-isolation", "--ignore-installed", unpacked)
        self.pip(*install, **(mapped if self.project.files_from else {}))
        shutil.copytree(self.site, self.root / "pip's")
