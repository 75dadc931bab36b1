"""Two object files are compared as libraries are, down to each device symbol and its registration."""

import itertools
import subprocess

import pytest

from buildkit.binary.compare import compare

HEAD = """
    #define __global__ __attribute__((global))
    #define __device__ __attribute__((device))
    #define LANE __builtin_amdgcn_workitem_id_x()
    struct dim3 { unsigned x, y, z; };
    extern "C" int hipLaunchKernel(const void*, dim3, dim3, void**, unsigned long, void*);
    #pragma GCC visibility push(hidden)
    extern int elsewhere[], nowhere[];
    extern thread_local int mine;
    struct Held { ~Held(); } held;
    #pragma GCC visibility pop
    int host() { return elsewhere[9] + nowhere[0] * mine; }
"""
# A second name that differs by a label's number is what a copy looks like after a link.
SHARED = """
    static __device__ const float table[] = {1, 2, 3, 5}, twin[] asm("_ZL5table.1") = {1, 2, 3, 5};
    static __device__ float copy(float) asm("_ZL6helperf.1");
    static __device__ __attribute__((noinline)) float helper(float x) { return x * x + 3; }
    static __device__ __attribute__((noinline)) float copy(float x) { return x * x + 3; }
"""
PARTS = [
    '__global__ void stores(const void** p) { p[0] = table; p[1] = (void*)helper; p[2] = "one"; }',
    '__global__ void loads(const void** p) { p[3] = table; p[4] = (void*)helper; p[5] = "two"; }',
    "__device__ int counter;",
    "__attribute__((constant)) float scale[4];",
]
SOURCE = HEAD + SHARED + "\n".join(PARTS)
COMPILERS = {
    "19": ["clang++-19", "--offload-compress", "-fno-plt"],
    "22": ["clang++-22", "--offload-new-driver", "--offload-compress"],
}


@pytest.fixture(params=["19", pytest.param("22", marks=pytest.mark.slow)])
def compile_object(request, tmp_path):
    numbers = itertools.count()

    def compile_object(source, *flags):
        path = tmp_path / str(next(numbers)) / "unit.hip"
        path.parent.mkdir()
        path.write_text(source)
        command = [
            *COMPILERS[request.param],
            "--offload-arch=gfx90a",
            "-nogpuinc",
            "-nogpulib",
            "-O2",
            "-fPIC",
        ]
        subprocess.run([*command, *flags, "-c", path, "-o", path.with_suffix(".o")], check=True)
        return path.with_suffix(".o")

    return compile_object


def test_only_a_change_in_the_program_is_a_difference(compile_object):
    plain = compile_object(SOURCE)
    reordered = compare(plain, compile_object(HEAD + SHARED + "\n".join(reversed(PARTS)), "-g"))
    assert (reordered.differences, reordered.unproven, reordered.kernels) == ([], [], 2)
    assert reordered.functions >= 5

    def differences(old, new):
        assert old in SOURCE
        return compare(plain, compile_object(SOURCE.replace(old, new))).differences

    def hidden_from(side, part):
        return differences(
            part, f"\n#if{'n' * (side == 'device')}def __HIP_DEVICE_COMPILE__\n{part}\n#endif\n"
        )

    assert differences("p[3] = table; p[4] = (void*)helper", "p[3] = twin; p[4] = (void*)copy") == [
        "device constant table (gfx90a) has 2 copies in one code object of the second, not 1",
        "device function helper(float) (gfx90a) has 2 copies in one code object of the second, not 1",
    ]
    assert hidden_from("device", PARTS[2]) == ["device variable counter (gfx90a) is missing from the second"]
    assert {
        "kernel loads is not registered by the host code of the second",
        "variable counter is not registered by the host code of the second",
    } <= set(hidden_from("host", "\n".join(PARTS[1:3])))
    assert differences("elsewhere[9] + nowhere", "nowhere[9] + elsewhere") == ["host function host() differs"]


@pytest.mark.slow
@pytest.mark.parametrize("compile_object", ["19"], indirect=True)
@pytest.mark.parametrize(
    "flags", [("-fgpu-rdc",), ("-fgpu-rdc", "--offload-new-driver"), ("-Xoffload-linker", "--strip-all")]
)
def test_device_code_that_cannot_be_read_is_not_taken_for_the_same(compile_object, flags):
    one, other = (
        compile_object(text, *flags) for text in (SOURCE, SOURCE.replace("= table; p[4]", "= twin; p[4]"))
    )
    assert compare(one, other).unproven
    assert compare(one, one).same
