"""`kernels` gives the code of a plain compile, and compiles only the groups that changed."""

import itertools
import subprocess

import pytest

from tests.accelerate.checks import assert_as_plain, fat_binary
from tests.accelerate.generated.programs import INLINE_ALL


def family(name, statement):
    """Kernels with enough IR to be a group of their own."""
    body = "".join(f"  x[{i}] = helper(x[{i + 1}]) * T(N);\n" for i in range(30))
    kernel = f"template <class T, int N> __global__ void {name}(T* x) {{\n{body}  {statement}\n}}\n"
    return kernel + "".join(f"template __global__ void {name}<float, {n}>(float*);\n" for n in range(2, 6))


START = "#include <runtime.h>\n__device__ inline float helper(float x) { return x * x + 1; }\n"
SHARED = "static __shared__ T tile[64]; tile[int(x[0])] = x[2]; x[1] = tile[3];"
BESIDE_THE_KERNELS = 2  # The host's object, and the group of the unit's id.
KERNELS = (
    START
    + """__device__ __attribute__((noinline)) float apart(float x, int n) { return x * n; }
__device__ int counter;
__attribute__((constant)) float table[2];
__device__ int only_for_the_host;
"""
)
KERNELS += family("first", "x[40] = 7;")
KERNELS += family(
    "second", 'static __shared__ T tile[64]; tile[int(x[0])] = "abc"[int(x[2])]; x[1] = tile[3];'
)
KERNELS += family("third", "x[0] = apart(x[1], 2) + ++counter;") + family("fourth", "x[0] = apart(x[1], 3);")
KERNELS += family("fifth", 'x[0] = table[1]; asm("v_mov_b32 %0, 1 ; !7" : "=v"(x[1]));')


@pytest.mark.every_clang
@pytest.mark.slow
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


def test_an_edit_for_one_type_or_a_new_tile_size_spares_the_other_instances(work):
    work.configure("kernels", ccache=False)

    def new_objects(factor, tiles):
        before = work.entries("objects")
        text = f"{START}template <class T, int TILE, int N> __global__ void gemm(T* x) {{\n"
        text += "  { T unused = x[N] * T(TILE); }" * 100
        text += f"  if constexpr (sizeof(T) == 8) x[N] *= {factor}; else x[N] += TILE;\n}}\n"
        for n, tile, kind in itertools.product(range(1, 9), tiles, ("float", "double")):
            text += f"template __global__ void gemm<{kind}, {tile}, {n}>({kind}*);\n"
        work.write("k.hip", text)
        assert work.compile(work.hip(), "k.hip", "-std=c++17").method == "kernels"
        return len(work.entries("objects") - before)

    new_objects(3, [1, 2])  # Each type's tile size is a group.
    assert new_objects(5, [1, 2]) == 2
    assert new_objects(5, [1, 2, 3]) == 2 + 1  # And the host's code.


@pytest.mark.either_clang
@pytest.mark.slow
def test_kernels_with_the_real_runtime_printf_and_assert(work):
    work.configure("kernels", ccache=False)
    start = "#include <hip/hip_runtime.h>\n#include <cassert>\n"
    start += "__device__ inline float helper(float x) { return sinf(x); }\n"
    work.write("k.hip", start + family("loud", 'printf("%d\\n", N);') + family("strict", "assert(x[0] > 0);"))
    assert_as_plain(work, "kernels", work.hip(headers=True), "k.hip")


def test_a_call_through_a_pointer_falls_back_on_exact(work):
    work.configure("kernels", ccache=False)
    work.write("k.hip", KERNELS.replace("x[40] = 7;", "x[0] = (*reinterpret_cast<float (**)(float)>(x))(1);"))
    assert "through a pointer" in assert_as_plain(work, "exact", work.hip(), "k.hip").notes[0]


@pytest.mark.slow
def test_a_back_end_s_warning_is_left_to_a_compile_from_the_source(work):
    work.configure("kernels", ccache=False)
    loop = "\n#pragma clang loop unroll(full)\nfor (int i = 0; x[i] > 0; i += x[i]) x[i + 1] = 1;"
    work.write("k.hip", START + family("first", loop) + family("second", ""))
    for _ in range(2):
        assert "the back end has a message" in assert_as_plain(work, "exact", work.hip(), "k.hip").notes[0]
        assert "loop not unrolled" in work.stderr
    assert work.run(work.hip(), "k.hip", "-Werror=pass-failed").returncode == 1


@pytest.mark.either_clang
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (".set width, 5", "s_mov_b32 s0, width"),
        ("width = 6", "s_mov_b32 s0, width"),
        (r".ifndef seen\n.set seen, 1\ns_nop 1\n.endif", r".ifndef seen\ns_nop 2\n.endif"),
        (r".ifndef seen\n.set seen, 1\n.macro s_sleep n\ns_nop 7\n.endm\n.endif", "s_sleep 1"),
        ("s_mov_b32 s0, %=", "s_mov_b32 s1, %="),
    ],
    ids=["symbol", "assignment", "condition", "macro", "counter"],
)
@pytest.mark.slow
def test_kernels_whose_assembly_shares_state_are_one_group(work, first, second):
    work.configure("kernels", ccache=False)
    kernels = (family(name, f'asm volatile("{text}" ::);') for name, text in (("a", first), ("b", second)))
    work.write("k.hip", START + "".join(kernels) + family("apart", ""))
    command = work.hip(), "k.hip", *work.accepted("--no-offload-new-driver")
    assert not assert_as_plain(work, "kernels", *command).notes
    assert len(work.entries("objects")) == BESIDE_THE_KERNELS + 2


def test_assembly_that_is_only_instructions_keeps_its_groups(work):
    work.configure("kernels", ccache=False)
    statement = r'asm("s_nop 0 ; step: one\n\tv_add_f32 %0, %0, %0 row_ror:8 bound_ctrl:0" : "+v"(x[0]));'
    work.write("k.hip", START + family("a", statement) + family("b", statement))
    assert_as_plain(work, "kernels", work.hip(), "k.hip", *work.accepted("--no-offload-new-driver"))
    assert len(work.entries("objects")) == BESIDE_THE_KERNELS + 2


@pytest.mark.either_clang
@pytest.mark.slow
def test_assembly_that_names_a_function_of_another_group(work):
    work.configure("kernels", ccache=False)
    target = 'extern "C" { static __device__ __attribute__((used)) void target() asm("target"); }\n'
    target += "static __device__ void target() {}\n"
    work.write("k.hip", START + target + family("a", 'asm volatile("s_add_u32 s0, s0, target@rel32@lo");'))
    assert_as_plain(work, None, work.hip(), "k.hip")


@pytest.mark.either_clang
@pytest.mark.parametrize(
    "flags",
    [
        "-g",
        "-gline-tables-only -ffast-math",
        "--offload-new-driver --offload-compress -ffast-math",
        "--gpu-max-threads-per-block=512",
    ],
)
@pytest.mark.slow
def test_everyday_flags_keep_the_groups_of_an_edit_apart(work, flags):
    work.configure("kernels", ccache=False)
    command = (work.hip(), "k.hip", *work.accepted(flags))
    text = START + family("first", "x[40] = 7;") + family("second", SHARED)
    work.write("k.hip", text)
    work.compile(*command)
    before = work.entries("objects")
    work.write("k.hip", text.replace("= 7;", "= 8;"))
    assert not assert_as_plain(work, "kernels", *command).notes
    assert 0 < len(work.entries("objects") - before) <= len(before) - 1


def test_the_groups_debug_info_is_valid(work):
    work.configure("kernels", ccache=False)
    work.write("k.hip", START + family("first", "") + family("second", SHARED))
    assert work.compile(work.hip(), "k.hip", "-g").method == "kernels"
    (work.root / "device.o").write_bytes(fat_binary(work.object.read_bytes())[4096:])
    dump = ["llvm-dwarfdump-22", work.root / "device.o"]
    subprocess.run([*dump, "--verify", "--quiet"], check=True)
    assert 'DW_AT_name\t("tile")' in subprocess.check_output(dump, text=True)


@pytest.mark.slow
def test_sources_share_the_groups_that_they_have_in_common(work):
    work.configure("kernels", ccache=False)
    for name in ("one", "two"):
        before = work.entries("objects")
        work.write(f"{name}.hip", START + family("common", "") + family(name, ""))
        assert_as_plain(work, "kernels", work.hip(), f"{name}.hip")
    assert len(work.entries("objects") - before) < len(before)


@pytest.mark.either_clang
@pytest.mark.parametrize("inlining", [[], INLINE_ALL], ids=["calls", "all inlined"])
@pytest.mark.slow
def test_what_outlasts_the_optimiser_exists_once(work, inlining):
    work.configure("kernels", ccache=False)
    steps = "".join(f"a = a * x[k + {i}] / (x[{i}] + 2); " for i in range(150))
    start = START + "static __device__ const int table[2] = {1, 2};\n"
    start += "static __device__ float square(float a) { return a * a; }\n"
    start += f"__device__ inline float large(float* x, int k) {{ float a = 1; {steps} return a * a; }}\n"
    kernels = family("store", "*(const void**)x = table; ((const void**)x)[1] = (void*)square;")
    kernels += family("match", "x[0] = *(const void**)x == table || ((const void**)x)[1] == (void*)square;")
    for name in ("left", "right"):
        kernels += family(name, "if (N == 2) x[0] = large(x, x[1]) + x[2];")
    work.write("k.hip", start + kernels)
    assert_as_plain(work, "kernels", work.hip(), "k.hip", *inlining)


@pytest.mark.every_clang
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


@pytest.mark.every_clang
@pytest.mark.slow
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
    assert b"stand_in" not in work.root.joinpath("ours.o").read_bytes()


@pytest.mark.slow
def test_a_single_core_parses_the_device_code_first(work):
    work.configure("kernels", ccache=False, jobs=1)
    work.write("k.hip", START + "#ifdef __HIP_DEVICE_COMPILE__\n#error one\n#else\n#error two\n#endif\n")
    stderr = work.run(work.hip(), "k.hip").stderr
    assert "error: one" in stderr and "error: two" not in stderr
    work.write("k.hip", START + family("first", ""))
    assert_as_plain(work, "kernels", work.hip("gfx90a", "gfx906"), "k.hip")
