"""Drafts under nvcc: each edit redoes only what it can reach, and gives the plain compiler's code."""

import os
import re
import subprocess

import pytest

from buildkit.accelerate.draft import instances, nvcc, preprocessing
from buildkit.base import process
from buildkit.base.lock import is_locked
from buildkit.binary import device
from buildkit.shim import object_files, receipt, settings
from tests.accelerate.checks import jobs_of
from tests.accelerate.conftest import NVCC
from tests.workspace import wait_for

COMMAND = [NVCC, "-forward-unknown-to-host-compiler"], "k.cu", "--expt-relaxed-constexpr"
HEADER = """#pragma once
#define GAIN 3
inline const char* where() { return __FILE__; }
enum { kFirst = __COUNTER__ };
"""
SOURCE = """// A comment.
#include "gain.h"
__device__ int scaled(int x) { return x * GAIN + 1; }
constexpr __device__ int threads() { return 64; }
template <int N> __global__ void kernel(int* out) {
  *out = scaled(*out) + N + 100;
}
const char* launch(int* out) {
  constexpr int count = threads() + __COUNTER__ + kFirst;
  kernel<1><<<1, count>>>(out), kernel<2><<<1, count>>>(out + __LINE__);
  return where();
}
"""
WANTED = "_Z6kernelILi1EEvPi"


def code_of(work):
    content = work.object.read_bytes()
    (kernel,) = (each for each in device.read(work.object).kernels if each.name == WANTED)
    stubs = sorted(set(re.findall(rb"__device_stub__\w+", content)))
    return kernel, object_files.section(content, ".text"), stubs, b"/gain.h\0" in content


def precompiled(work):
    return {path for path in work.cache.glob("headers/*.gch") if path.read_bytes().startswith(b"gpch")}


@pytest.mark.slow
def test_each_edit_is_in_the_draft_and_only_a_host_s_compiles_the_host(new_work, tmp_path):
    work = new_work("work")
    work.write("gain.h", HEADER), work.write("k.cu", SOURCE)
    (parking := tmp_path / "parking").mkdir()
    drafting = {"ccache": False, "draft": True, "instances": [WANTED], "launched": [WANTED]}
    work.configure(**drafting)
    work.compile(*COMMAND)
    # A watch gets ready, though the cache has every step.
    work.configure(**drafting, parking=str(parking), owner=os.getpid(), jobs=8)
    before, idle = precompiled(work), work.environment | {settings.ONLY_HEADERS: "1"}
    # A save ends that work, but not the making of the host's header.
    with process.started(work.command(*COMMAND), cwd=work.build, env=idle):
        wait_for(lambda: list(parking.glob("apart-*")))
    wait_for(lambda: precompiled(work) - before)
    work.precompile(*COMMAND)
    assert len(list(parking.glob("*/socket"))) == 2

    def steps_after(name, old, new, *, has_old_lines=False):
        """The slow steps that run, but for those of parked front ends."""
        work.write(name, (work.src / name).read_text().replace(old, new))
        jobs = jobs_of(work, *COMMAND)
        drafted, lags = code_of(work), receipt.load(work.object).part.line_lags
        work.plain(*COMMAND)
        plain = code_of(work)
        assert drafted[0] == plain[0] and (drafted == plain, any(lags)) == (not has_old_lines, has_old_lines)
        words = {os.path.basename(word) for job in jobs for word in job}
        for job in (each for each in jobs if "-S" in each and "-include" in each):
            probe = [*job[: job.index("-S")], "-H", "-fsyntax-only", os.devnull]
            assert subprocess.run(probe, capture_output=True, check=True).stderr.startswith(b"! ")
            words.add("on a header")
        return words & {"cicc", "cudafe++", "-S", "on a header"}

    assert not steps_after("k.cu", "+ 1; }", "+ 2; }")
    assert not steps_after("k.cu", "+ 100", "\n+ 200", has_old_lines=True)
    assert steps_after("k.cu", "return 64", "return 32") == {"-S", "on a header"}
    # The host is first compiled on the last stubs, which are now another kernel's.
    assert steps_after("k.cu", "kernel<2>", "kernel<3>") == {"-S", "on a header"}
    assert steps_after("gain.h", "kFirst = ", "kFirst = 9 + ") == {"-S"}
    assert not steps_after("gain.h", "GAIN 3", "GAIN 5")
    assert "cicc" in steps_after("k.cu", "const char* launch", '#include "gain.h"\nconst char* launch')

    alive = list(parking.glob("*/alive"))
    assert any(map(is_locked, alive))
    for path in parking.glob("*/socket"):
        path.unlink()
    wait_for(lambda: not any(map(is_locked, alive)))


@pytest.mark.slow
def test_a_device_function_that_was_declared_for_the_host_too_is_not_stale(new_work):
    work = new_work("work")
    work.write("gain.h", HEADER + "struct Named { __host__ __device__ const char* name(); };\n")
    work.configure(ccache=False, draft=True, instances=[WANTED])
    for name in ("first name", "second name"):
        work.write("k.cu", SOURCE + f'__device__ const char* Named::name() {{ return "{name}"; }}\n')
        work.compile(*COMMAND)
        assert name.encode() in work.object.read_bytes()


@pytest.mark.parametrize(
    "text",
    [
        b"__attribute__((host)) __attribute__((device)) int both() { return 1; }",
        b"__attribute__((host)) __attribute__((device)) int both(Options given = {}) { return 1; }",
        b"struct S { constexpr __attribute__((device)) S() : size(Size{2}) { size += 1; } };",
        b"constexpr __attribute__((device)) int size() { return 1; }",
        b"__attribute__((device)) auto typed() { return 1; }",
        b"void launch() { run([=] __attribute__((device)) (int at) { return 1; }); }",
        b"__attribute__((device)) int table[size(2)] = { 1 };",
    ],
)
def test_what_the_host_may_learn_of_stays_in_its_key(text):
    assert instances.without_device_code(text) == text


def test_a_blank_line_is_in_the_host_s_key_only_inside_a_raw_string():
    text = b'auto help =\nR"(one\ntwo)";'
    key = nvcc.lines_of(text)[1]
    assert nvcc.lines_of(text.replace(b"=", b"=\n"))[1] == key
    assert nvcc.lines_of(text.replace(b"one", b"one\n"))[1] != key


@pytest.mark.parametrize(
    "text",
    [
        b'#if __has_include("tuned.h") && __has_include(<cuda_fp8.h>)\n#include "tuned.h"\n#endif\n',
        b"#include TUNED  // For sizes < 64.\n",
        b'int code;\n/* Late. */ #include "tuned.h"\n',
    ],
)
def test_an_include_that_cannot_be_moved_has_the_source_preprocessed_whole(text):
    library = b"#if __has_include(<vector>)\n#include <vector>\n#endif"
    assert preprocessing.opening_of(library + b"\nint code;", "k.cu") == (library, len(library))
    assert preprocessing.opening_of(library + b"\n" + text, "k.cu") is None
