"""The accelerator gives the code and the messages of a plain compile, or leaves it to one."""

import os
import re
import signal

import pytest

from buildkit.accelerate.draft import gcc
from tests.accelerate.checks import assert_as_plain, headers
from tests.accelerate.conftest import DEFAULT_MODE
from tests.workspace import wait_for

SOURCE = """// Comments, conditions and macros belong to the opening too.
#include <runtime.h>
#if 1 /* a comment
         of two lines */
#include <large.h>
#endif
#define SCALE 3
#include "own.h"
#include "shared.h"

#include "own.h"
template <class T> __global__ void fill(T* out) { out[0] = scaled(out[1]) + SHARED; }
template __global__ void fill(int*);
template __global__ void fill(float*);
const char* where(int i) { return here<int>(i); }
"""
OWN = """#pragma once
template <class T> __device__ T scaled(T x) { return x * SCALE + 1; }
template <class T> const char* origin(T, const char* file = __builtin_FILE()) { return file; }
template <class T> const char* here(int i) { return i ? __FILE__ : origin(T()); }
"""


@pytest.fixture
def hip(work):
    work.configure(ccache=False)
    work.write("k.hip", SOURCE)
    work.write("own.h", OWN)
    work.write("include/shared.h", "#define SHARED 1\n")
    return work


@pytest.fixture
def exact(hip):
    hip.configure("exact", ccache=False)
    return hip


@pytest.mark.either_clang
@pytest.mark.slow
def test_exact_with_the_real_runtime_and_two_archs(work):
    work.configure("exact")
    work.write(
        "k.hip",
        "#include <hip/hip_runtime.h>\n__constant__ float table[4];\n"
        "__global__ void wave(float* x) { x[threadIdx.x] = sinf(x[0]) * table[threadIdx.x & 3]; }\n"
        "void launch(float* x) { wave<<<1, 64>>>(x); }\n",
    )
    command = (work.hip("gfx906", "gfx90a", headers=True), "k.hip")
    made = assert_as_plain(work, "exact", *command)
    assert not headers(work) and not made.notes
    hit = work.compile(*command)
    assert (hit.outcome, hit.method, hit.reads, hit.absent) == ("cached", "exact", made.reads, made.absent)


def test_an_edit_inside_a_kernel_reuses_the_host_s_code(exact):
    assert_as_plain(exact, "exact", exact.hip(), "k.hip")
    objects = exact.entries("objects")
    exact.write("k.hip", SOURCE.replace("out[1]", "out[2]"))
    assert_as_plain(exact, "exact", exact.hip(), "k.hip")
    assert (len(objects), len(exact.entries("objects") - objects)) == (2, 1)


@pytest.mark.every_clang
@pytest.mark.slow
def test_an_edit_of_a_template_that_is_not_instantiated_generates_no_code(exact):
    with_asm = """
        const char* on_host() { return "text"; }
        __attribute__((global)) void late(const char** out) { asm volatile("s_nop 0"); *out = "text"; }
        """
    found = []
    for value in ("1", "1000"):
        unused = f"template <class T> __attribute__((global)) void unused(T* out) {{ *out = {value}; }}\n"
        exact.write("k.hip", SOURCE + unused + with_asm)
        assert_as_plain(exact, "exact", exact.hip(), "k.hip")
        found.append(exact.entries("objects"))
    assert found[0] == found[1] and len(found[0]) == 2


@pytest.mark.either_clang
def test_warnings_are_those_of_a_plain_compile_every_time(hip):
    hip.write(hip.library / "large.h", "#warning in the opening\n" + (hip.library / "large.h").read_text())
    hip.write("own.h", "#warning in a header\n" + OWN)
    hip.write("include/shared.h", "#define SHARED 1\ntemplate <class T> void idle() { T unused; }\n")
    hip.write(
        "k.hip", "\ufeff" + (SOURCE + "template void idle<int>();\n#warning below\n").replace("\n", "\r\n")
    )
    for _ in range(2):
        assert_as_plain(hip, DEFAULT_MODE, hip.hip(), "k.hip", "-Wall", "-Wno-unused-command-line-argument")
        assert "in the opening" in hip.stderr and "below" in hip.stderr


@pytest.mark.every_clang
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("k.hip", SOURCE + "#ifdef __HIP_DEVICE_COMPILE__\nint broken = typo;\n#endif\n"),
        ("own.h", OWN + "#ifndef __HIP_DEVICE_COMPILE__\nint broken = typo;\n#endif\n"),
        ("k.hip", SOURCE + "__device__ int typo();\n__global__ void call(int* x) { *x = typo(); }\n"),
    ],
    ids=["source", "header", "link"],
)
@pytest.mark.slow
def test_errors_are_those_of_a_plain_compile(exact, name, text):
    exact.write(name, text)
    ours, (theirs, _) = exact.run(exact.hip(), "k.hip"), exact.plain(exact.hip(), "k.hip")
    assert ours.returncode == theirs.returncode == 1 and "typo" in ours.stderr
    ours, theirs = (
        # An old clang calls itself by another name than it was called by.
        [re.sub(r"^clang\S*: ", "", line) for line in done.stderr.splitlines() if ">>>" not in line]
        for done in (ours, theirs)
    )
    assert ours == theirs and not exact.object.exists()


def test_an_error_stops_the_other_passes(hip):
    os.mkfifo(hip.src / "never.h")  # The device pass would wait on it for ever.
    hip.write(
        "k.hip", SOURCE + '#ifdef __HIP_DEVICE_COMPILE__\n#include "never.h"\n#else\n#error no\n#endif\n'
    )
    shim = hip.start(hip.hip(), "k.hip", start_new_session=True)
    try:
        assert shim.wait(60) == 1
    finally:
        with pytest.raises(ProcessLookupError):
            os.killpg(shim.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("via", "flags", "reason"),
    [
        ([], ["-fgpu-rdc"], "-fgpu-rdc"),
        ([], ["-Xclang", "-O1"], "-Xclang"),
        (["--via=env"], [], "own launcher"),
    ],
)
def test_what_is_unknown_is_compiled_plainly(hip, via, flags, reason):
    made = hip.compile([*via, *hip.hip()], "k.hip", *flags)
    assert (
        made.method == "plain" and made.notes[-1].startswith("compiled plainly") and reason in made.notes[-1]
    )


def test_a_compiler_that_does_not_run_the_jobs_it_lists_fails_the_self_test(hip):
    compiler, *flags = hip.hip()
    body = f'case "$*" in *"-###"*) exec "{compiler}" "$@";; *sample.o*) echo >> "{hip.log}";; esac\n'
    fork = hip.script("fork", body + f'exec "{compiler}" "$@" -O0')
    for _ in range(2):
        made = hip.compile([fork, *flags], "k.hip")
        assert made.method == "plain" and "self-test" in made.notes[0]
    assert hip.log.read_text() == "\n" * 3  # Its depfile's test and those of the two methods, once each.


@pytest.mark.slow
def test_a_damaged_or_unusable_cache_costs_only_time(hip):
    hip.keep_own_facts()
    good = hip.compile(hip.hip(), "k.hip").object_digest
    for kinds in (["objects"], ["facts"]):
        for path in (path for kind in kinds for path in hip.entries(kind)):
            content = path.read_bytes()
            path.write_bytes(content[:-40] + bytes(40))
        again = hip.compile(hip.hip(), "k.hip")
        assert (again.method, again.object_digest) == (DEFAULT_MODE, good)
    hip.cache = hip.write("not a folder", "")
    hip.configure(ccache=False)
    assert "compiled plainly" in assert_as_plain(hip, "plain", hip.hip(), "k.hip").notes[0]


@pytest.mark.slow
def test_kills_at_any_moment_leave_a_sound_cache(hip):
    hip.keep_own_facts()
    for kind, count in (("facts", 1), ("facts", 4), ("objects", 1)):
        shim = hip.start(hip.hip(), "k.hip", start_new_session=True)
        wait_for(lambda: len(hip.entries(kind)) >= count)  # noqa: B023
        os.killpg(shim.pid, signal.SIGKILL)
        shim.wait()
    assert_as_plain(hip, DEFAULT_MODE, hip.hip(), "k.hip")


@pytest.mark.either_clang
@pytest.mark.parametrize(
    "flags",
    [
        "--offload-new-driver --offload-compress",
        "--no-offload-new-driver -Rpass-analysis=kernel-resource-usage -Xarch_device -ffast-math -Xarch_host -DHOST",
        "-g -ffile-prefix-map=../src=/sources",
        "-g -gz --offload-compress",
        "--gpu-max-threads-per-block=512",
    ],
    ids=["new driver", "remarks", "debug info", "compressed", "launch bound"],
)
@pytest.mark.slow
def test_everyday_flags(exact, flags):
    assert not assert_as_plain(exact, "exact", exact.hip(), "k.hip", *exact.accepted(flags)).notes
    assert os.fsencode(exact.path) not in (exact.root / "ours.o").read_bytes()


@pytest.mark.slow
def test_a_forks_flag_for_parallel_jobs(hip):
    compiler, *flags = hip.hip()
    drop = 'for word; do shift; [ "$word" = -parallel-jobs=4 ] || set -- "$@" "$word"; done'
    fork = hip.script("fork", f'{drop}\nexec "{compiler}" "$@"')
    assert not assert_as_plain(hip, DEFAULT_MODE, [fork, *flags], "k.hip", "-parallel-jobs=4").notes


@pytest.mark.either_clang
@pytest.mark.parametrize("mode", ["exact", "kernels"])
@pytest.mark.slow
def test_a_hip_source_with_no_kernel(work, mode):
    work.configure(mode, ccache=False)
    work.write("k.hip", "#include <large.h>\nint host() { return 1; }\n")
    assert not assert_as_plain(work, mode, work.hip(), "k.hip").notes


@pytest.mark.parametrize("name", ["gcc", "clang"])
def test_cxx_is_left_to_the_compiler(work, name):
    work.write_large_header(gcc.WORTH_PRECOMPILING)
    work.write("a.cpp", "#include <large.h>\nint one() { return 1; }\n")
    made = work.compile(["g++"] if name == "gcc" else work.clang[:1], "a.cpp")
    assert (made.method, made.notes, headers(work)) == ("plain", [], set())
