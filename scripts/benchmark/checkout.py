"""A private copy of the vLLM rig's checkout and environment, with buildkit and bare CMake to run on it."""

import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS = Path(sys.executable).parent
TARGET = "_rocm_C"
SKINNY, ATTENTION = "csrc/rocm/skinny_gemms.cu", "csrc/rocm/attention.cu"
# A constant in LLGemm1_kernel, and one in the gfx9 paged_attention_ll4mi_reduce_kernel.
CONSTANTS = {SKINNY: r"(?<=< K \? S\.x \+ S\.y : )[^)]+", ATTENTION: r"(?<=shared_global_exp_sum \+ )[^)]+"}
# Where vLLM 0.35.0 has those kernels.
SKINNY_HEADER, ATTENTION_HEADER = "csrc/rocm/skinny_gemms.cuh", "csrc/rocm/attention_kernels.cuh"
CONSTANTS |= {SKINNY_HEADER: CONSTANTS[SKINNY], ATTENTION_HEADER: CONSTANTS[ATTENTION]}


def timed(command, *, env, cwd=None, until=None):
    """The seconds until the command ends or, with `until`, until it prints that. It must end as expected."""
    start, seen, output = time.perf_counter(), None, []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), env=env, cwd=cwd, **pipes) as child:
        for line in child.stdout:
            output.append(line)
            if until and not seen and until in line:
                seen = time.perf_counter()
    if bool(child.returncode) != bool(until) or (until and not seen):
        sys.exit(f"{command} exited with {child.returncode}:\n{''.join(output)}")
    return (seen or time.perf_counter()) - start, "".join(output)


class Checkout:
    """`folder`/shared holds what users keep on a shared disk: the checkout, and the bare build tree."""

    def __init__(self, rig, folder, jobs):
        self.rig, self.folder, self.jobs = rig, folder, jobs
        self.shared = folder / "shared"
        self.path, self.bare_tree = self.shared / "vllm", self.shared / "build"
        self.cache = folder / "work/cache"
        self.python = folder / "service/bin/python"
        self.env = {
            "PATH": f"{TOOLS}:/usr/bin:/bin",
            "HOME": str(folder),
            "CCACHE_DIR": str(folder / "ccache"),
            "BUILDKIT_WORK_DIR": str(folder / "work"),
            "BUILDKIT_PYTHON": str(self.python),
        }
        self.bare_env = self.env | {"CCACHE_DIR": str(folder / "bare-ccache"), "PYTORCH_ROCM_ARCH": "gfx90a"}
        if not self.path.exists():
            shutil.copytree(rig / "vllm", self.path, ignore=shutil.ignore_patterns(".buildkit"))
            subprocess.run(
                [rig / "venv/bin/python", "-m", "venv", "--without-pip", folder / "service"], check=True
            )
            (borrowed,) = rig.glob("venv/lib/*/site-packages")
            (self.site / "torch.pth").write_text(str(borrowed))
            for installed in borrowed.glob("vllm*"):
                shutil.copytree(installed, self.site / installed.name)
            self.git("status")

    @property
    def site(self):
        return next(self.folder.glob("service/lib/*/site-packages"))

    @property
    def version(self):
        return next(self.site.glob("vllm-*.dist-info")).name.removesuffix(".dist-info").partition("-")[2]

    def git(self, *arguments):
        identity = ["-c", "user.name=bench", "-c", "user.email=bench@example.invalid", "-c", "gc.auto=0"]
        timed(["git", *identity, *arguments], env=self.env, cwd=self.path)

    def edit(self, source, value=None):
        """Changes one line of a kernel, by default to something that no cache has seen."""
        value = value or f"{random.uniform(1, 9):.6f}e-6f"
        path = self.path / source
        text, count = re.subn(CONSTANTS[source], value, path.read_text(), count=1)
        assert count == 1
        path.write_text(text)
        return value

    def command(self, *arguments):
        return [TOOLS / "buildkit", "-C", self.path, *arguments]

    def rebuild(self, *options, **env):
        """The seconds, and the report."""
        return self._build("rebuild", *options, **env)

    def draft(self, *options, until=None):
        return self._build("try", *options, until=until)

    def _build(self, word, *options, until=None, **env):
        command = self.command(word, TARGET, "--json", *options)
        command += [f"-j{self.jobs}"] if self.jobs != default_jobs() else []
        seconds, output = timed(command, env=self.env | env, until=until)
        report = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
        return seconds, report.get("targets", {}).get(TARGET, {}) | report | {"output": output}

    def ask(self, *arguments):
        """What a command that must succeed reports about the target."""
        output = timed(self.command(*arguments, "--json"), env=self.env)[1]
        return json.loads(output.splitlines()[-1])["targets"][TARGET]

    def bare_configure(self, sources=None, tree=None):
        sdk, config = self.rig / "rocm", (self.rig / "vllm/buildkit.toml").read_text()
        variables = {
            "CMAKE_BUILD_TYPE": "Release",
            "VLLM_TARGET_DEVICE": "rocm",
            "VLLM_PYTHON_EXECUTABLE": self.python,
            "ROCM_PATH": sdk,
            "CMAKE_PROJECT_INCLUDE": self.rig / "shim/rig.cmake",
            "CMAKE_HIP_COMPILER": sdk / "lib/llvm/bin/clang++",
            "CMAKE_HIP_PLATFORM": "amd",
            "CMAKE_HIP_COMPILER_ROCM_ROOT": sdk,
            "CMAKE_HIP_FLAGS": re.search(r'CMAKE_HIP_FLAGS = "(.*)"', config)[1],
            "CMAKE_HIP_ARCHITECTURES": "gfx90a",
            "CMAKE_HIP_COMPILER_LAUNCHER": "ccache",
            "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
            "CMAKE_INSTALL_PREFIX": self.folder / "bare-prefix",
        }
        command = [TOOLS / "cmake", "-GNinja", "-S", sources or self.path, "-B", tree or self.bare_tree]
        command += [f"-D{name}={value}" for name, value in variables.items()]
        # From the checkout, as people do. It matters: `python -c` looks there first for every import.
        return timed(command, env=self.bare_env, cwd=sources or self.path)[0]

    def bare(self, *, until=None):
        """`cmake --build`, and then `cmake --install`."""
        build = [TOOLS / "cmake", "--build", self.bare_tree, "--target", TARGET, f"-j{self.jobs}"]
        seconds, _ = timed(build, env=self.bare_env, until=until)
        install = [TOOLS / "cmake", "--install", self.bare_tree, "--component", TARGET]
        return seconds if until else seconds + timed(install, env=self.bare_env)[0]

    def bare_after_edit_of(self, path):
        """Left to itself, the bare build keeps the old code after a header's edit, for two reasons.

        hipify copies the header only after Ninja has looked at it, so it takes two builds. And with
        --offload-compress, ccache's direct mode finds no headers in the preprocessor's output.
        """
        if not path.endswith(".cuh"):
            return self.bare()
        self.bare_env["CCACHE_NODIRECT"] = "1"
        return self.bare() + self.bare()

    def make_headers(self):
        """Lets `try --watch` wait until it has made the headers of all sources. Returns the seconds."""
        start = time.perf_counter()
        command = self.command("try", TARGET, "--watch")
        with subprocess.Popen(command, env=self.env, stderr=subprocess.PIPE, text=True) as watch:
            assert any("headers for drafts are ready" in line for line in watch.stderr)
            watch.terminate()
            watch.communicate()
        return time.perf_counter() - start

    @contextlib.contextmanager
    def drafts_kept_from_builds(self):
        """A rebuild after a `try` would find the edit's kernels compiled. So those exist only in such a block."""
        objects, aside = self.cache / "objects", self.folder / "objects of drafts"
        aside.mkdir(exist_ok=True)
        of_builds = set(os.listdir(objects))
        for name in os.listdir(aside):
            (aside / name).rename(objects / name)
        yield
        for name in set(os.listdir(objects)) - of_builds:
            (objects / name).rename(aside / name)


def default_jobs():
    return len(os.sched_getaffinity(0))
