"""An instance that is drafted alone has the code and the descriptor that a plain compile of all gives it."""

import re
import subprocess

import pytest

from buildkit.accelerate.draft import instances
from buildkit.binary import device, names
from tests.accelerate.conftest import NVCC

KERNELS = """#include <large.h>
enum class Mode { kFast, kExact };
template <class T> __attribute__((host, device)) T twice(const T& value) { return value + value; }
static __device__ __attribute__((noinline)) int checked(int* at, int line) { return at[line] ? line : at[1]; }

template <class T, T (*F)(const T&), Mode M>
__global__ void apply(T* out, int count) {
  if (count < 0) return;
#ifdef BY_PAIRS
  for (int at = 0; at < count; at += 2) {
#else
  for (int at = 0; at < count; ++at) {  // }
#endif
    out[at] = F(out[at]) + (M == Mode::kFast ? '}' : 1'000);
  }
}
namespace { template <int N> __global__ void hidden(int* out) { out[N] = out[1] * N; } }
template <int N> static __global__ void guarded(int* out) { *out = checked(out, N); }
extern "C" __global__ void plain(int* out) { *out += 7; }
#define DEFINE(name) __global__ void name(int* out) { *out = 9; }
DEFINE(from_a_macro)
"""
SOURCE = """#include "kernels.h"
void* used[] = {(void*)apply<float, twice<float>, Mode::kFast>, (void*)apply<int, twice<int>, Mode::kExact>,
               (void*)hidden<3>, (void*)hidden<4>, (void*)guarded<5>, (void*)guarded<6>};
"""


def short_name(symbol):
    """Older demanglers cannot read how clang 18 and later spell a function among a template's arguments."""
    return "apply<float" if symbol.startswith("_Z5applyIf") else names.keys([symbol])[0]


def kernels_in(work):
    return {short_name(each.name): each for each in device.read(work.object).kernels}


def assert_drafts_as_plain(work, command, compiled_with):
    work.write("kernels.h", KERNELS)
    assert work.plain(*command)[0].returncode == 0
    whole = kernels_in(work)
    for wanted, others in compiled_with.items():
        for needs_host in (True, False) if wanted == "apply<float" else (False,):
            work.configure(ccache=False, draft=True, instances=[whole[wanted].name], needs_host=needs_host)
            part = work.compile(*command).part
            drafted, expected = kernels_in(work), [wanted, *others]
            assert drafted.keys() == whole.keys()
            assert (part.compiled, part.has_host) == (
                sorted(whole[each].name for each in expected),
                needs_host,
            )
            assert [drafted[each] for each in expected] == [whole[each] for each in expected]


@pytest.mark.slow
@pytest.mark.every_clang
def test_under_clang(work):
    work.write("k.hip", f"#include <runtime.h>\n{SOURCE}")
    work.write("kernels.h", KERNELS)
    command = work.hip(), "k.hip", "-std=c++17", "-Wall", "-Werror"
    work.configure(ccache=False)
    work.compile(*command)
    always = ["from_a_macro"]
    cases = {"apply<float": always, "hidden<4>": always, "guarded<5>": [*always, "guarded<6>"]}
    assert_drafts_as_plain(work, command, cases)


@pytest.mark.slow
def test_under_nvcc(new_work):
    work = new_work("work")
    work.write("k.cu", SOURCE)
    assert_drafts_as_plain(
        work, ([NVCC, "-forward-unknown-to-host-compiler"], "k.cu"), {"apply<float": [], "hidden<4>": []}
    )


@pytest.mark.parametrize(
    "text",
    [
        b"__global__ void declared(int* out);\nvoid other() { }",
        b'// __global__ void a() { }\nauto text = R"(\n__global__ void b() { })";',
        b"__global__ void a() {\n#if EARLY\n}\nvoid b() {\n#endif\n}",
        b"#if A\n__global__ void a(int)\n#else\n__global__ void a(long)\n#endif\n{ }",
    ],
)
def test_what_is_not_plainly_a_body_is_left_alone(text):
    assert instances.guarded(text, b"") == text


PRESSURE = """#include <runtime.h>
template <int N, int LDS> __global__ __attribute__((amdgpu_flat_work_group_size(1, 256))) void k(float* out) {
  static __shared__ float tile[LDS];
  float held[N];
  _Pragma("unroll") for (int at = 0; at < N; ++at) asm volatile("" : "=v"(held[at]));
  tile[int(out[0])] = out[1];
  _Pragma("unroll") for (int at = 0; at < N; ++at) asm volatile("" :: "v"(held[at]), "v"(tile[int(out[2])]));
}
void* used[] = {(void*)k<4, 2>, (void*)k<70, 2>, (void*)k<130, 2>, (void*)k<4, 5000>, (void*)k<40, 16000>};
"""


@pytest.mark.parametrize("arch", ["gfx906", "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1102"])
def test_occupancy_is_what_the_compiler_reports(work, arch):
    source = work.write("k.hip", PRESSURE)
    flags = ["-nogpulib", "-O2", f"-I{work.library}", "-Rpass-analysis=kernel-resource-usage", "-fPIC"]
    done = subprocess.run(
        [*work.hip(arch), *flags, "-c", source, "-o", work.object], capture_output=True, text=True
    )
    reported = dict(
        re.findall(r"Function Name: (\w+).*?Occupancy \[waves/SIMD\]: (\d+)", done.stderr, re.DOTALL)
    )
    found = {each.name: str(each.occupancy) for each in device.read(work.object).kernels}
    assert found == reported and len(set(found.values())) > 2
