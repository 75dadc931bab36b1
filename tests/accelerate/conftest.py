"""A work dir in which the tests run the shim as Ninja would, on real compilers and a real ccache."""

import os
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from buildkit.accelerate.draft import clang as clang_draft
from buildkit.model.config import Config
from buildkit.shim import receipt, settings
from tests import forks

# Each is a compiler with the flags that it needs. `tests/real/check-clang` gives others.
CLANGS = os.environ.get("TEST_CLANGS", "clang++-19,clang++-22").split(",")
NVCC = (
    os.environ.get("TEST_NVCC") or shutil.which("nvcc") or str(Path(sys.prefix, "cuda/nvidia/cu13/bin/nvcc"))
)
DEFAULT_MODE = Config().accelerate
# What a later clang needs to work with Debian's HIP 5.
OLD_SDK = ["-mcode-object-version=5", "-D__AMDGCN_WAVEFRONT_SIZE=64", "-Wno-builtin-macro-redefined"]
# Enough of the HIP runtime for -nogpuinc, which saves two seconds a compile.
RUNTIME = """#pragma once
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void*, dim3, dim3, void**, unsigned long, struct ihipStream_t*);
"""


class WorkDir:
    def __init__(self, root, name, clang, facts):
        self.root, self.path, self.clang = root, root / name, clang
        self.src, self.build = self.path / "src", self.path / "build"
        self.library = root / "library"
        self.cache = root / "cache"
        self.object = self.build / "out.o"
        self.log = root / "jobs.log"
        self.environment = {name: value for name, value in os.environ.items() if "CCACHE" not in name}
        self.environment["CCACHE_DIR"] = str(root / "ccache")
        self.build.mkdir(parents=True)
        if not self.library.exists():
            self.cache.mkdir()
            (self.cache / "facts").symlink_to(facts)
            self.write(self.library / "runtime.h", RUNTIME)
            self.write_large_header(clang_draft.WORTH_PRECOMPILING)
        self.configure()

    def write_large_header(self, size):
        """A draft precompiles by the size of what is included."""
        self.write(self.library / "large.h", "#pragma once\n" + f"// {'x' * 9000}\n" * (size // 9000 + 1))

    def configure(self, accelerate=DEFAULT_MODE, ccache=True, jobs=2, recache=False, draft=False, **more):
        program = shutil.which("ccache") if ccache is True else ccache or None
        chosen = settings.Settings(
            str(self.path),
            str(self.cache),
            program,
            accelerate,
            jobs,
            recache,
            [str(self.object)] * draft,
            **more,
        )
        self.shim = settings.install(self.path / "launcher", chosen)

    def write(self, name, text):
        path = self.src / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        return path

    def script(self, name, body):
        path = self.write(self.root / name, f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    def hip(self, *archs, headers=False):
        flags = [f"--offload-arch={arch}" for arch in archs or ["gfx90a"]]
        flags += [] if headers else ["-nogpuinc"]
        return [*self.clang, *flags, "-x", "hip"]

    def accepted(self, flags):
        """Without those that this clang is too old for."""
        asked = subprocess.run(
            [*self.hip(), *flags.split(), "-###", "-c", os.devnull], capture_output=True, text=True
        )
        return [flag for flag in flags.split() if not re.search(f"error: un.*'{flag}'", asked.stderr)]

    def command(self, compiler, source, *flags):
        search = [f"-I{self.src}/first", f"-I{self.src}/include", "-isystem", self.library]
        depend = ["-MD", "-MT", "out.o", "-MF", "out.o.d"]
        files = ["-o", "out.o", "-c", self.src / source]
        return [self.shim, *compiler, *search, "-O2", "-fPIC", *flags, *depend, *files]

    def start(self, *command, **options):
        return subprocess.Popen(self.command(*command), cwd=self.build, env=self.environment, **options)

    def run(self, *command):
        script, *arguments = self.command(*command)
        return forks.run_shim(script, arguments, self.build, self.environment)

    def compile(self, *command):
        done = self.run(*command)
        assert done.returncode == 0, done.stderr
        self.stderr = done.stderr
        return receipt.load(self.object)

    def plain(self, *command):
        """What the same command gives with no cache and no accelerator: its result and its object."""
        saved = self.shim.with_name(settings.SETTINGS).read_bytes()
        self.configure("off", ccache=False)
        done = self.run(*command)
        self.shim.with_name(settings.SETTINGS).write_bytes(saved)
        return done, self.object.read_bytes() if done.returncode == 0 else None

    def precompile(self, *command):
        """What `try --watch` does while it waits."""
        script, *arguments = self.command(*command)
        done = forks.run_shim(script, arguments, self.build, self.environment | {settings.ONLY_HEADERS: "1"})
        assert done.returncode == 0, done.stderr

    def counters(self):
        listing = subprocess.check_output(["ccache", "--print-stats"], env=self.environment, text=True)
        counts = dict(line.split("\t") for line in listing.splitlines())
        return int(counts["direct_cache_hit"]), int(counts["cache_miss"])

    def keep_own_facts(self):
        (self.cache / "facts").unlink()

    def entries(self, kind, pattern="*"):
        return set((self.cache / kind).glob(pattern))


def pytest_generate_tests(metafunc):
    """A test that is about buildkit's own logic, not the compiler's, runs on the last clang only."""
    if "clang" in metafunc.fixturenames and not metafunc.definition.get_closest_marker("either_clang"):
        names = CLANGS if metafunc.definition.get_closest_marker("every_clang") else CLANGS[-1:]
        metafunc.parametrize(
            "clang", names, indirect=True, ids=lambda name: os.path.basename(name.split()[0])
        )


def clang_command(name, sdk):
    compiler, *flags = name.split()
    return [shutil.which(compiler), *flags, f"--rocm-path={sdk}", *OLD_SDK]


@pytest.fixture
def clang(request, hip_sdk):
    """Slow tests, and those with many cases, are dealt out among the compilers by name."""
    dealt = CLANGS[zlib.crc32(request.node.name.encode()) % len(CLANGS)]
    return clang_command(getattr(request, "param", dealt), hip_sdk)


@pytest.fixture(scope="session")
def facts(shared):
    """Shared, so that a compiler takes its self-tests once and not in every test, nor in every worker."""
    with shared("facts") as folder:
        return folder


@pytest.fixture
def new_work(tmp_path, clang, facts):
    return lambda name: WorkDir(tmp_path, name, clang, facts)


@pytest.fixture
def work(new_work):
    return new_work("work dir")
