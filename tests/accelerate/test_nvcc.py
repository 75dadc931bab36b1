"""nvcc's steps, replayed, give nvcc's object."""

import os

import pytest

from buildkit.shim import object_files
from tests.accelerate.checks import assert_as_plain, assert_same_code, jobs_of
from tests.accelerate.conftest import NVCC

SOURCE = """#ifdef __CUDA_ARCH__
#include "device.h"
#endif
namespace { __device__ float table[4]; }
template <class T> __global__ void scale(T* x) {
  x[0] = x[1] * 3 + table[threadIdx.x];
#if __CUDA_ARCH__ >= 900
  x[2] = 90;
#endif
}
int launch(float* x) { scale<<<1, 4>>>(x); return 7; }
"""
COMPILER = [NVCC, "-forward-unknown-to-host-compiler"]
TWO_ARCHS = [
    "-gencode",
    "arch=compute_80,code=sm_80",
    "--generate-code=arch=compute_90,code=[compute_90,sm_90]",
]


@pytest.fixture
def cuda(new_work):
    work = new_work("work")  # nvcc cannot pass on a prefix map with a space.
    work.configure(ccache=False)
    work.write("k.cu", SOURCE)
    work.write("device.h", "\n")
    return work


def steps_after(cuda, old, new, *flags):
    cuda.write("k.cu", (cuda.src / "k.cu").read_text().replace(old, new))
    jobs = jobs_of(cuda, COMPILER, "k.cu", *flags)
    ours = object_files.section(cuda.object.read_bytes(), ".nv_fatbin")
    assert_same_code(cuda, COMPILER, "k.cu", *flags)
    assert ours == object_files.section(cuda.object.read_bytes(), ".nv_fatbin")
    names = ("cicc", "cudafe++", "ptxas", "-S")
    return sorted(name for job in jobs for name in map(os.path.basename, job) if name in names)


@pytest.mark.slow
def test_each_edit_runs_only_the_steps_that_it_reaches(cuda):
    flags = [*TWO_ARCHS, "--threads", "2"]
    made = cuda.compile(COMPILER, "k.cu", *flags)
    assert (made.method, made.notes) == ("exact", []) and str(cuda.src / "device.h") in made.reads
    assert steps_after(cuda, "* 3", "* 4", *flags) == ["cicc", "cicc", "cudafe++", "ptxas", "ptxas"]
    assert steps_after(cuda, "= 90;", "= 91;", *flags) == ["cicc", "ptxas"]
    assert steps_after(cuda, "return 7", "return 8", *flags) == ["-S", "cicc", "cicc", "cudafe++"]
    # The module id is made from the first external name, and names the anonymous namespace.
    assert steps_after(cuda, "int launch", "int start", *flags).count("cicc") >= 2


@pytest.mark.slow
def test_messages_and_what_is_left_to_nvcc(cuda):
    cuda.write("k.cu", SOURCE + "void idle() { int never_used; }\n")
    assert_as_plain(cuda, "exact", COMPILER, "k.cu", "-lineinfo")
    assert "never_used" in cuda.stderr
    assert "-rdc=true" in cuda.compile(COMPILER, "k.cu", "-rdc=true").notes[0]
    cuda.write("k.cu", SOURCE.replace("* 3", "* typo"))
    command = (COMPILER, "k.cu", "-lineinfo")  # Other flags would take another self-test.
    ours, (theirs, _) = cuda.run(*command), cuda.plain(*command)
    assert (ours.returncode, ours.stderr) == (theirs.returncode, theirs.stderr) and "typo" in ours.stderr
