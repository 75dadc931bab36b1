"""`exact` and `kernels` give the code and the messages of a plain compile, or leave it to one."""

import os
import signal
import subprocess
import time

import pytest

from buildkit.binary.compare import compare
from buildkit.compile import cache, elf, vtables

SOURCE = """// Comments, conditions and macros belong to the preamble too.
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
CXX = """#include <large.h>
#include "own.h"
static int counter = start();
int next() { return ++counter + OWN; }
const char* where(int i) { return i ? __FILE__ : here(); }
"""
CXX_OWN = "#pragma once\n#define OWN 1\nint start();\ninline const char* here() { return __FILE__; }\n"


@pytest.fixture
def hip(work):
    work.configure("exact", ccache=False)
    work.write("k.hip", SOURCE)
    work.write("own.h", OWN)
    work.write("include/shared.h", "#define SHARED 1\n")
    return work


def fat_binary(image):
    return elf.section(image, b".hip_fatbin").content


def assert_as_plain(work, method, *command):
    """Compiles, and holds code and messages against a plain compile's. Returns the receipt."""
    made = work.compile(*command)
    ours = work.object.read_bytes()
    done, theirs = work.plain(*command)
    assert (made.method, work.stderr) == (method, done.stderr), made.notes
    for name, image in (("ours", ours), ("theirs", theirs)):
        (work.root / f"{name}.o").write_bytes(image)
        subprocess.run(["g++", "-shared", "-o", f"{name}.so", f"{name}.o"], cwd=work.root, check=True)
    comparison = compare(work.root / "ours.so", work.root / "theirs.so")
    assert comparison.same and comparison.functions, comparison
    if method == "exact" and b".hip_fatbin" in theirs:
        assert fat_binary(ours) == fat_binary(theirs)
    return made


def headers(work):
    return work.entries("headers", "*.gch")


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
    assert len(headers(work)) == 3 and not made.notes
    hit = work.compile(*command)
    assert (hit.outcome, hit.method, hit.reads, hit.absent) == ("cached", "exact", made.reads, made.absent)


def test_exact_under_cxx20_keeps_host_and_device_overloads_apart(work):
    work.configure("exact")
    work.write("own.h", "#include <string>\n#include <vector>\n")
    work.write(
        "k.hip",
        '#include "own.h"\n#include <hip/hip_runtime.h>\n#include <new>\n\n'
        "__global__ void fill(int* x) { new (x) int(3); }\n"
        'std::vector<std::u32string> names(int* x) { new (x) int(4); return {U"a"}; }\n',
    )
    assert not assert_as_plain(work, "exact", work.hip(headers=True), "k.hip", "-std=gnu++20").notes


def test_headers_follow_content_not_time(hip):
    command = (hip.hip(), "k.hip")
    made = assert_as_plain(hip, "exact", *command)
    assert {str(hip.src / "own.h"), str(hip.library / "large.h")} <= made.reads.keys()
    assert not any(path.startswith(str(hip.cache)) for path in made.reads)
    first, host_objects = headers(hip), hip.entries("objects")
    assert (len(first), len(host_objects)) == (4, 1)

    hip.write("k.hip", SOURCE.replace("out[1]", "out[2]"))
    os.utime(hip.src / "own.h", (1e9, 1e9))
    assert_as_plain(hip, "exact", *command)
    assert (headers(hip), hip.entries("objects")) == (first, host_objects)

    os.utime(hip.write("own.h", OWN.replace("+ 1", "+ 2")), (1e9, 1e9))
    assert_as_plain(hip, "exact", *command)
    assert len(headers(hip)) == 4 and len(headers(hip) & first) == 2  # The libraries' layer stays.

    for shadow, value in (("first/shared.h", 5), ("shared.h", 6)):
        hip.write(shadow, f"#define SHARED {value}\n")
        assert_as_plain(hip, "exact", *command)


def test_warnings_are_those_of_a_plain_compile_every_time(hip):
    hip.write("own.h", "#warning in the preamble\n" + OWN)
    hip.write("include/shared.h", "#define SHARED 1\ntemplate <class T> void idle() { T unused; }\n")
    hip.write(
        "k.hip", "\ufeff" + (SOURCE + "template void idle<int>();\n#warning below\n").replace("\n", "\r\n")
    )
    for _ in range(2):
        assert_as_plain(hip, "exact", hip.hip(), "k.hip", "-Wall", "-Wno-unused-command-line-argument")
        assert "in the preamble" in hip.stderr and "below" in hip.stderr and headers(hip)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("k.hip", SOURCE + "#ifdef __HIP_DEVICE_COMPILE__\nint broken = typo;\n#endif\n"),
        ("own.h", OWN + "#ifndef __HIP_DEVICE_COMPILE__\nint broken = typo;\n#endif\n"),
        ("k.hip", SOURCE + "__device__ int typo();\n__global__ void call(int* x) { *x = typo(); }\n"),
    ],
    ids=["source", "header", "link"],
)
def test_errors_are_those_of_a_plain_compile(hip, name, text):
    hip.write(name, text)
    ours, (theirs, _) = hip.run(hip.hip(), "k.hip"), hip.plain(hip.hip(), "k.hip")
    assert ours.returncode == theirs.returncode == 1 and "typo" in ours.stderr
    ours, theirs = (
        [line for line in done.stderr.splitlines() if ">>>" not in line] for done in (ours, theirs)
    )
    assert ours == theirs and not hip.object.exists()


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


def test_a_header_that_cannot_be_frozen_is_not_precompiled(hip):
    hip.write("own.h", OWN + "const char* base() { return __BASE_FILE__; }\n")
    assert_as_plain(hip, "exact", hip.hip(), "k.hip")
    assert len(headers(hip)) == 2


def test_an_overload_below_the_preamble_is_found_by_a_template_in_it(hip):
    hip.write(
        "own.h",
        OWN + "struct Tag {};\ntemplate <class T> int pick(T) { return 1; }\n"
        "template <class T> int relay(T tag) { return pick(tag); }\nint chosen() { return relay(Tag()); }\n",
    )
    hip.write("k.hip", SOURCE + "int pick(Tag) { return 2; }\n")
    assert_as_plain(hip, "exact", hip.hip(), "k.hip")


VIRTUAL = """template <class T> int helper() { return 1; }
template <class T> struct Shape { virtual int area() { BODY } };
struct Tag;
struct Square : Shape<Tag> {};
inline Shape<Tag>* square() { return new Square; }
"""


@pytest.mark.parametrize(
    ("body", "below", "method", "layers"),
    [
        ("return 1;", "", "exact", 2),
        ("return sizeof(T);", "struct Tag { int a, b; };", "exact", 1),
        ("return 1;", "template <> int Shape<Tag>::area() { return 2; }", "exact", 1),
        ("return 1;", 'int above;\n#include "own.h"', "exact", 1),
        ("return helper<T>();", "template <> int helper<Tag>() { return 2; }", "plain", 2),
    ],
    ids=["early", "needs the source", "specialised", "specialised elsewhere", "its helper specialised"],
)
def test_virtual_members_of_a_large_library(work, body, below, method, layers):
    work.configure("exact", ccache=False)
    work.write("own.h", "template <>\nint Shape<Tag>::area();\n")
    parts = [work.write(work.library / f"{n}.h", "") for n in range(vtables.WORTHWHILE)]
    includes = "".join(f"#include <{part.name}>\n" for part in [*parts, work.library / "large.h"])
    work.write(work.library / "shapes.h", includes + VIRTUAL.replace("BODY", body))
    for value in (1, 2):
        work.write(
            "a.cpp", f"#include <shapes.h>\n{below}\nint f() {{ return square()->area() + {value}; }}\n"
        )
        assert_as_plain(work, method, ["clang++-19"], "a.cpp")
        assert len(headers(work)) == layers


def test_debug_info_and_fast_math_are_accelerated(hip):
    hip.configure("kernels", ccache=False)
    made = assert_as_plain(hip, "exact", hip.hip(), "k.hip", "-ffast-math")
    assert "not split" in made.notes[0]
    made = hip.compile(hip.hip(), "k.hip", "-g")
    assert made.method == "exact" and "-debug-info-kind" in made.notes[0]
    assert os.fsencode(hip.path) not in hip.object.read_bytes()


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
    assert made.method == "plain" and reason in made.notes[0] and not headers(hip)


def test_a_compiler_that_does_not_run_the_jobs_it_lists_fails_the_proof(hip):
    compiler, *flags = hip.hip()
    body = f'case "$*" in *"-###"*) exec "{compiler}" "$@";; *proof*) echo >> "{hip.log}";; esac\n'
    fork = hip.script("fork", body + f'exec "{compiler}" "$@" -O0')
    for _ in range(2):
        made = hip.compile([fork, *flags], "k.hip")
        assert made.method == "plain" and "self-test" in made.notes[0]
    assert hip.log.read_text() == "\n"


def test_a_damaged_or_unusable_cache_costs_only_time(hip):
    good = hip.compile(hip.hip(), "k.hip").object_digest
    for kinds in (["headers", "objects"], ["facts"]):
        for path in (path for kind in kinds for path in hip.entries(kind)):
            content = path.read_bytes()
            path.write_bytes(content[:-40] + bytes(40))
        again = hip.compile(hip.hip(), "k.hip")
        assert (again.method, again.object_digest) == ("exact", good)
    hip.cache = hip.write("not a folder", "")
    hip.configure("exact", ccache=False)
    assert "compiled plainly" in assert_as_plain(hip, "plain", hip.hip(), "k.hip").notes[0]


def test_kills_at_any_moment_leave_a_sound_cache(hip):
    for delay in (0.3, 0.5, 0.7, 0.9):
        shim = hip.start(hip.hip(), "k.hip", start_new_session=True)
        time.sleep(delay)
        os.killpg(shim.pid, signal.SIGKILL)
        shim.wait()
    assert_as_plain(hip, "exact", hip.hip(), "k.hip")


def test_trim_drops_the_least_recently_used(hip):
    hip.compile(hip.hip(), "k.hip")
    oldest = min(headers(hip))
    os.utime(oldest, (1e9, 1e9))
    size, total = oldest.stat().st_size, sum(path.stat().st_size for path in hip.cache.glob("*/*"))
    assert cache.trim(hip.cache, total) == 0
    assert cache.trim(hip.cache, total - 1) == size and not oldest.exists()
    assert_as_plain(hip, "exact", hip.hip(), "k.hip")
    assert cache.trim(hip.cache, 0) > 0 and not list(hip.cache.glob("*/*"))


@pytest.mark.parametrize("compiler", ["g++", "clang++-19"])
def test_cxx_with_large_headers(work, compiler):
    work.configure("exact", ccache=False)
    work.write("own.h", CXX_OWN)
    work.write("a.cpp", CXX)
    assert_as_plain(work, "plain" if compiler == "g++" else "exact", [compiler], "a.cpp")
    work.write("a.cpp", CXX + "#warning below\n")
    made = assert_as_plain(work, "exact", [compiler], "a.cpp")
    assert headers(work) and {str(work.src / "own.h"), str(work.library / "large.h")} <= made.reads.keys()
    assert not any("running" in path or str(work.cache) in path for path in made.reads)
    os.utime(work.write("own.h", CXX_OWN.replace("OWN 1", "OWN 2")), (1e9, 1e9))
    assert_as_plain(work, "plain" if compiler == "g++" else "exact", [compiler], "a.cpp")
    work.write("a.cpp", CXX + "int broken = typo;\n")
    ours, (theirs, _) = work.run([compiler], "a.cpp"), work.plain([compiler], "a.cpp")
    assert (ours.returncode, ours.stderr) == (1, theirs.stderr)


def test_small_cxx_is_left_alone(work):
    work.configure("kernels")
    work.write("a.cpp", "#include <runtime.h>\nint one() { return 1; }\n")
    made = work.compile(["g++"], "a.cpp")
    assert (made.method, made.notes, headers(work)) == ("plain", [], set())


def family(name, statement):
    """Kernels with enough IR to be a group of their own."""
    body = "".join(f"  x[{i}] = helper(x[{i + 1}]) * T(N);\n" for i in range(30))
    kernel = f"template <class T, int N> __global__ void {name}(T* x) {{\n{body}  {statement}\n}}\n"
    return kernel + "".join(f"template __global__ void {name}<float, {n}>(float*);\n" for n in range(2, 6))


KERNELS = """#include <runtime.h>
__device__ inline float helper(float x) { return x * x + 1; }
__device__ __attribute__((noinline)) float apart(float x, int n) { return x * n; }
__device__ int counter;
__attribute__((constant)) float table[2];
__device__ int only_for_the_host;
"""
KERNELS += family("first", "x[40] = 7;")
KERNELS += family(
    "second", 'static __shared__ T tile[64]; tile[int(x[0])] = "abc"[int(x[2])]; x[1] = tile[3];'
)
KERNELS += family("third", "x[0] = apart(x[1], 2) + ++counter;") + family("fourth", "x[0] = apart(x[1], 3);")
KERNELS += family("fifth", 'x[0] = table[1]; asm("v_mov_b32 %0, 1 ; !7" : "=v"(x[1]));')


def test_kernels_recompiles_only_the_groups_that_changed(work):
    work.configure("kernels", ccache=False)

    def new_objects(text):
        before = work.entries("objects")
        work.write("k.hip", text)
        assert_as_plain(work, "kernels", work.hip(), "k.hip")
        return len(work.entries("objects") - before)

    assert new_objects(KERNELS) >= 5
    assert fat_binary((work.root / "ours.o").read_bytes()).count(b"amdhsa.kernels") == 1
    # New lines, a new loop and a new string renumber what the later kernels refer to.
    assert (
        new_objects(KERNELS.replace("x[40] = 7;", '\nfor (int i = 0; i < x[0]; ++i) x[i] = "xyz"[i];\n')) == 1
    )
    assert new_objects(KERNELS.replace('"abc"', '"abd"')) == 1
    assert new_objects(KERNELS.replace("%0, 1 ; !7", "%0, 2 ; !7")) == 1
    assert new_objects(KERNELS.replace("x * x + 1", "x * x + 2")) >= 4
    assert new_objects(KERNELS) == 0


def test_kernels_with_the_real_runtime_printf_and_assert(work):
    work.configure("kernels", ccache=False)
    start = "#include <hip/hip_runtime.h>\n#include <cassert>\n"
    start += "__device__ inline float helper(float x) { return sinf(x); }\n"
    work.write("k.hip", start + family("loud", 'printf("%d\\n", N);') + family("strict", "assert(x[0] > 0);"))
    assert_as_plain(work, "kernels", work.hip(headers=True), "k.hip")


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        (
            "\n#pragma clang loop unroll(full)\nfor (int i = 0; x[i] > 0; i += x[i]) x[i + 1] = 1;",
            "back end gave a warning",
        ),
        ("x[0] = (*reinterpret_cast<float (**)(float)>(x))(1);", "through a pointer"),
    ],
    ids=["warning", "pointer"],
)
def test_kernels_falls_back_on_exact(work, statement, reason):
    work.configure("kernels", ccache=False)
    work.write("k.hip", KERNELS.replace("x[40] = 7;", statement))
    assert reason in assert_as_plain(work, "exact", work.hip(), "k.hip").notes[0]


def test_a_group_sees_the_constants_that_other_kernels_pass(work):
    work.configure("kernels", ccache=False)
    start = """#include <runtime.h>
    __device__ inline float helper(float x) { return x * x + 1; }
    __device__ inline float sum(const float* x, int n, int step) {
      float total = 0;
      for (int i = 0; i < n; ++i) total = total * x[i * step] + 1;
      return total;
    }
    """
    work.write(
        "k.hip", start + family("few", "x[0] = sum(x, 8, 2);") + family("many", "x[0] = sum(x, 40, 1);")
    )
    assert_as_plain(work, "kernels", work.hip(), "k.hip")


def test_a_group_is_allocated_as_after_the_kernels_before_it(work):
    work.configure("kernels", ccache=False)
    start = """#include <runtime.h>
    __device__ inline float helper(float x) { return x * x + 1; }
    typedef float four __attribute__((ext_vector_type(4)));
    typedef _Float16 halves __attribute__((ext_vector_type(4)));
    struct alignas(16) Pair { halves xy[2]; };
    """
    products = """Pair *v = (Pair*)x + __builtin_amdgcn_workitem_id_x(), held[16];
    four sum = 0;
    for (int i = 0; i < 16; ++i) held[i] = v[64 * i];
    for (int j = 0; j < x[50]; ++j)
      for (int i = 0; i < 16; ++i)
        for (int k = 0; k < 2; ++k)
          sum = __builtin_amdgcn_mfma_f32_16x16x16f16(held[i].xy[k], held[(i + 1) % 16].xy[k], sum, 0, 0, 0);
    *(four*)v = sum;"""

    def bounded(name, waves):
        bounds = f"__attribute__((amdgpu_flat_work_group_size(1, 256), amdgpu_waves_per_eu({waves})))"
        return family(name, products).replace("__global__", f"__global__ {bounds}", 1)

    work.write("k.hip", start + bounded("roomy", 1) + bounded("tight", 5))
    assert_as_plain(work, "kernels", work.hip(), "k.hip")
    assert b"primer" not in work.root.joinpath("ours.o").read_bytes()
