"""A draft compiles on a precompiled header. It is never stale, and the plain compiler judges its errors."""

import os
import subprocess

import psutil
import pytest

from buildkit.accelerate.draft import bitstream, clang_pass, gcc
from buildkit.shim import cache
from tests.accelerate.checks import assert_as_plain, assert_same_code, headers, jobs_of
from tests.accelerate.conftest import RUNTIME
from tests.accelerate.test_exact import OWN, SOURCE
from tests.workspace import wait_for

CXX = """#include <large.h>
#include "own.h"
static int counter = start();
int next() { return ++counter + OWN; }
const char* where(int i) { return i ? __FILE__ : here(); }
"""
CXX_OWN = "#pragma once\n#define OWN 1\nint start();\ninline const char* here() { return __FILE__; }\n"


@pytest.fixture
def hip(work):
    work.configure(ccache=False, draft=True)
    work.write("k.hip", SOURCE)
    work.write("own.h", OWN)
    work.write("include/shared.h", "#define SHARED 1\n")
    return work


@pytest.fixture
def cxx(work):
    work.configure(ccache=False, draft=True)
    work.write_large_header(gcc.WORTH_PRECOMPILING)
    work.write("own.h", CXX_OWN)
    work.write("a.cpp", CXX)
    return work


@pytest.mark.slow
def test_headers_follow_content_not_time(hip):
    command = (hip.hip(), "k.hip", "-I", hip.root / "earlier")
    made = assert_as_plain(hip, "draft", *command)
    assert {str(hip.src / "own.h"), str(hip.library / "large.h")} <= made.reads.keys()
    assert not any(path.startswith(str(hip.cache)) for path in made.reads)
    assert len(first := headers(hip)) == 2

    os.utime(hip.write("own.h", OWN.replace("+ 1", "+ 2")), (1e9, 1e9))
    assert_as_plain(hip, "draft", *command)
    assert headers(hip) == first

    os.utime(hip.write(hip.library / "runtime.h", RUNTIME + "#define OFFSET 4\n"), (1e9, 1e9))
    hip.write("k.hip", SOURCE + "int offset = OFFSET;\n")
    assert_as_plain(hip, "draft", *command)
    assert len(headers(hip) - first) == len(headers(hip)) == 2

    hip.write(hip.root / "earlier/runtime.h", RUNTIME + "#define OFFSET 5\n")
    assert_as_plain(hip, "draft", *command)
    hip.write("shared.h", "#define SHARED 6\n")
    assert_as_plain(hip, "draft", *command)


def test_a_draft_takes_a_build_s_object_from_ccache_and_leaves_none_of_its_own(hip):
    command, found = (hip.hip(), "k.hip"), []
    for is_draft in (True, True, False, True):
        hip.configure(draft=is_draft)
        made = hip.compile(*command)
        found.append(f"{made.outcome} {made.method}")
    assert found == ["compiled draft", "compiled draft", "compiled kernels", "cached kernels"]


@pytest.mark.either_clang
@pytest.mark.slow
def test_the_real_runtime_under_cxx20_with_debug_info(hip):
    """With modules on, clang confuses host and device overloads in a header."""
    hip.write("own.h", "#include <string>\n#include <vector>\n")
    hip.write(
        "k.hip",
        '#include "own.h"\n#include <hip/hip_runtime.h>\n#include <new>\n\n'
        "__global__ void fill(int* x) { new (x) int(3); }\n"
        'std::vector<std::u32string> names(int* x) { new (x) int(4); return {U"a"}; }\n',
    )
    assert not assert_as_plain(hip, "draft", hip.hip(headers=True), "k.hip", "-std=gnu++20", "-g").notes


@pytest.mark.either_clang
@pytest.mark.slow
def test_what_does_not_compile_on_a_header_is_compiled_without(hip):
    late = "template <class T> struct Late { static const int is = 2; };\n"
    early = "template <class T> struct Late;\ntemplate <class T> int late() { return Late<T>::is; }\n"
    hip.write(hip.library / "late.h", early + "inline int early() { return late<int>(); }\n")
    hip.write("k.hip", "#include <late.h>\n" + SOURCE + late + "int host() { return early(); }\n")
    made = assert_as_plain(hip, "kernels", hip.hip(), "k.hip")
    assert "do not compile by themselves" in made.notes[0]

    trait = "template <class T> struct Size { static const int is = 1; };\n"
    trait += (
        "template <class T> int size() { return Size<T>::is; }\ninline int used() { return size<int>(); }\n"
    )
    hip.write(hip.library / "traits.h", trait)
    special = "template <> struct Size<int> { static const int is = 2; };\nint host() { return used(); }\n"
    hip.write("k.hip", "#include <traits.h>\n" + SOURCE + special)
    made = assert_as_plain(hip, "kernels", hip.hip(), "k.hip")
    assert "k.hip does not compile on" in made.notes[0]


@pytest.mark.every_clang
def test_an_error_of_the_source_reads_as_a_plain_compile_s(hip):
    hip.write("own.h", OWN + "#ifndef __HIP_DEVICE_COMPILE__\nint broken = typo, worse = typo2;\n#endif\n")
    ours, (theirs, _) = hip.run(hip.hip(), "k.hip"), hip.plain(hip.hip(), "k.hip")
    assert (ours.returncode, ours.stderr) == (1, theirs.stderr) and "typo2" in ours.stderr and headers(hip)


@pytest.mark.every_clang
@pytest.mark.parametrize("constructor", ["= default;", "{}"], ids=["trivial", "refused"])
@pytest.mark.slow
def test_shared_memory_that_is_marked_as_uninitialised_gives_the_same_code(hip, constructor):
    kernel = f"""struct Half {{ short bits; __device__ Half() {constructor} }};
    template <int N> __global__ void swap(Half* x, int i) {{
      __shared__ Half tile[N];
      extern __shared__ Half rest[];
      tile[i] = rest[i] = x[0];
      x[1] = tile[x[2].bits], x[3] = rest[x[4].bits];
    }}
    template __global__ void swap<64>(Half*, int);
    """
    hip.write("k.hip", SOURCE + kernel)
    assert not assert_as_plain(hip, "draft", hip.hip(), "k.hip", "-std=c++20").notes
    jobs = jobs_of(hip, hip.hip(), "k.hip", "-std=c++20")
    assert sum("-remap-file" in job for job in jobs) == 2, "a refusal is remembered"


def test_a_back_end_s_warning_is_shown_unless_it_is_switched_off(hip):
    loop = "#pragma clang loop unroll(full)\nfor (int i = 0; x[i] > 0; i += x[i]) x[i + 1] = 1;"
    hip.write("k.hip", SOURCE + f"__global__ void spin(int* x) {{\n{loop}\n}}\n")
    assert hip.compile(hip.hip(), "k.hip").method == "draft"
    assert "k.hip: warning: loop not unrolled" in hip.stderr
    assert hip.compile(hip.hip(), "k.hip", "-Wno-pass-failed").method == "draft" and not hip.stderr


@pytest.mark.slow
def test_a_damaged_header_is_made_again_and_trim_drops_the_least_recently_used(hip):
    hip.keep_own_facts()
    hip.precompile(hip.hip(), "k.hip")
    assert not hip.object.exists()
    for path in (damaged := headers(hip)):
        path.write_bytes(path.read_bytes()[:-40] + bytes(40))
    assert_as_plain(hip, "draft", hip.hip(), "k.hip")
    oldest, used = sorted(headers(hip) - damaged)
    for path in (
        *oldest.parent.glob(f"{oldest.stem}*"),
        used,
    ):  # A header's text tells when it was last used.
        os.utime(path, (1e9, 1e9))
    total = sum(path.stat().st_size for path in hip.cache.glob("*/*"))
    assert cache.trim(hip.cache, total) == 0
    assert cache.trim(hip.cache, total - oldest.stat().st_size) > 0 and used in headers(hip)
    assert_as_plain(hip, "draft", hip.hip(), "k.hip")
    assert cache.trim(hip.cache, 0) > 0 and not list(hip.cache.glob("*/*"))


@pytest.mark.parametrize("name", ["gcc", "clang"])
def test_cxx_with_large_headers(cxx, name):
    compiler = ["g++"] if name == "gcc" else cxx.clang[:1]
    assert_as_plain(cxx, "plain" if name == "gcc" else "draft", compiler, "a.cpp")
    cxx.compile(compiler, "a.cpp")  # Only a second draft is sure to wait for GCC's header.
    first = headers(cxx)
    cxx.write("a.cpp", CXX + "#warning below\n")
    made = assert_as_plain(cxx, "draft", compiler, "a.cpp")
    assert first and {str(cxx.src / "own.h"), str(cxx.library / "large.h")} <= made.reads.keys()
    assert not any("running" in path or str(cxx.cache) in path for path in made.reads)
    os.utime(cxx.write("own.h", CXX_OWN.replace("OWN 1", "OWN 2")), (1e9, 1e9))
    assert_as_plain(cxx, "draft", compiler, "a.cpp")
    assert headers(cxx) == first
    cxx.write("a.cpp", CXX + "int broken = typo;\n")
    ours, (theirs, _) = cxx.run(compiler, "a.cpp"), cxx.plain(compiler, "a.cpp")
    assert (ours.returncode, ours.stderr) == (1, theirs.stderr)


def test_gcc_s_header_waits_for_an_idle_core(cxx):
    cxx.configure(ccache=False, jobs=1, draft=True)
    assert cxx.compile(["g++"], "a.cpp").method == "plain" and not headers(cxx)
    cxx.precompile(["g++"], "a.cpp")
    assert not any("c++-header" in job for job in jobs_of(cxx, ["g++"], "a.cpp"))
    assert cxx.compile(["g++"], "a.cpp").method == "draft"


def test_a_first_draft_gives_up_on_a_slow_header_and_leaves_no_process(cxx):
    slow = f'case "$*" in *-DSLOW*c++-header*) sleep 600 & echo $! > "{cxx.log}"; wait;; esac'
    late = (
        f'case "$*" in *"-###"*) ;; *-DSLOW*-o\\ out.o*) until [ -s "{cxx.log}" ]; do sleep 0.05; done;; esac'
    )
    compiler = cxx.script("g++", f'{slow}\n{late}\nexec g++ "$@"')
    assert cxx.compile([compiler], "a.cpp", "-DSLOW").method == "plain" and not cxx.entries("headers")
    wait_for(lambda: not psutil.pid_exists(int(cxx.log.read_text())), 10)


NOISY_LIBRARY = """#pragma once
#include <large.h>
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wsign-compare"
template <class T> bool less(T a, unsigned b) { return a < b; }
#pragma GCC diagnostic pop
template <class T> void idle(T) { T unused; }
"""


@pytest.mark.parametrize("flags", [[], ["-fdiagnostics-color=always"]])
def test_gcc_s_warnings_about_headers(cxx, flags):
    cxx.write(cxx.root / "beside/noisy.h", NOISY_LIBRARY)
    cxx.write("own.h", "#include <noisy.h>\nint first;\n#warning in a header\n")
    cxx.write("a.cpp", '#include "own.h"\nint one(int x) { idle(x); return less(x, 2); }\n')
    command = (["g++"], "a.cpp", "-Wall", "-I", cxx.root / "beside", *flags)
    cxx.precompile(*command)
    assert cxx.compile(*command).method == "draft"
    assert "in a header" in cxx.stderr and "unused variable" in cxx.stderr
    assert "signedness" not in cxx.stderr and str(cxx.cache) not in cxx.stderr
    assert_same_code(cxx, *command)

    # The header forgets the library's pragma, so this fails on it.
    cxx.precompile(*command, "-Werror=sign-compare")
    made = cxx.compile(*command, "-Werror=sign-compare")
    assert made.method == "plain" and "does not compile on" in made.notes[0]


@pytest.mark.every_clang
def test_clang_loads_no_function_of_a_hidden_list(tmp_path, clang):
    (tmp_path / "many.h").write_text("".join(f"inline void f{number}() {{}}\n" for number in range(500)))
    front_end = [clang[0], "-cc1", "-x", "hip"]
    subprocess.run([*front_end, "-emit-pch", "many.h", "-o", "many.pch"], cwd=tmp_path, check=True)

    def loaded():
        command = [*front_end, "-include-pch", "many.pch", "-dump-deserialized-decls", "/dev/null"]
        done = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
        return done.stdout.count("Function")

    bitstream.hide(str(tmp_path / "many.pch"), b"NO_SUCH_RECORD")
    assert loaded() >= 500
    bitstream.hide(str(tmp_path / "many.pch"), clang_pass.TO_CHECK_AT_THE_END)
    assert loaded() < 50
