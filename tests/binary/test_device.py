"""Archs and kernels, read from what real compilers wrote."""

import struct
import subprocess
import tracemalloc
import zlib
from pathlib import Path

import msgspec
import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from buildkit.base import elf
from buildkit.binary import codeobject, device, fatbin, kernels
from buildkit.binary.names import demangle, family
from buildkit.model.kernel import Kernel

DATA = Path(__file__).parent / "data"
SOURCE = """
    static __device__ __attribute__((noinline)) float helper(float x) { return x * 3.5f; }
    __device__ int counter = 5;
    __global__ void calls(float* p) { p[LANE] = helper(p[0]); }
    __global__ void looks_up(float* p) { const float table[8] = {1, 5, 7, 9, 11, 13, 17, 19};
      p[0] = table[LANE & 7]; }
    __global__ void spells(char* p) { p[0] = "hello, world"[LANE]; }
    __global__ void counts(int* p) { p[0] = counter++; }
    __global__ void shares(float* p) { __shared__ volatile float tile[64];
      tile[LANE] = p[0]; p[1] = tile[3]; }
"""
# Moves every function, constant and variable of SOURCE.
AHEAD = """
    __device__ int first[40] = {1};
    static __device__ __attribute__((noinline)) int other(int x) { return x * x + "some more text"[x]; }
    __global__ void ahead(int* p) { p[LANE] = other(p[1]) + first[LANE]++; }
"""


def changed(before, after):
    changes = kernels.diff(device.read(before).kernels, device.read(after).kernels)
    return sorted(map(family, demangle(change.kernel.name for change in changes)))


def section_of(library):
    loaded = elf.load(library)
    return bytes(loaded.content(next(each for each in loaded.sections if each.name == ".hip_fatbin")))


def bundle(*entries):
    header = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(entries))
    offset = len(header) + sum(24 + len(name) for name, _ in entries)
    for name, content in entries:
        header += struct.pack("<QQQ", offset, len(content), len(name)) + name
        offset += len(content)
    return header + b"".join(content for _, content in entries)


def compressed(plain, version, method, claimed=None):
    stream = zstandard.compress(plain) if method else zlib.compress(plain)
    size = claimed or len(plain)
    sizes = {
        1: struct.pack("<I", size),
        2: struct.pack("<II", 24 + len(stream), size),
        3: struct.pack("<QQ", 32 + len(stream), size),
    }
    return b"CCOB" + struct.pack("<HH", version, method) + sizes[version] + bytes(8) + stream


@pytest.fixture(scope="module")
def library(compile_library):
    return compile_library("hip", SOURCE)


@pytest.fixture(scope="module")
def code_object(library):
    return bytes(next(fatbin.offload_images(memoryview(section_of(library)))).data)


def test_figures_agree_with_llvm(library, code_object, tmp_path):
    (tmp_path / "code").write_bytes(code_object)
    notes = subprocess.check_output(["llvm-readelf-19", "--notes", tmp_path / "code"], text=True)
    stated = [int(line.split()[1]) for line in notes.splitlines() if ".vgpr_count" in line]
    code = device.read(library)
    assert (code.archs, code.unreadable) == (("gfx90a",), None)
    assert sorted(kernel.registers for kernel in code.kernels) == sorted(stated)
    assert {kernel.name: kernel.lds for kernel in code.kernels if kernel.lds} == {"_Z6sharesPf": 256}


def test_several_files_and_archs_with_features_compressed_by_clang(compile_library):
    flags = "--offload-arch=gfx90a:xnack-", "--offload-arch=gfx906", "--offload-compress"
    library = compile_library("hip", (SOURCE, AHEAD), *flags)
    assert section_of(library).startswith(b"CCOB")
    code = device.read(library)
    assert (code.archs, len(code.kernels)) == (("gfx906", "gfx90a"), 12)


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("method", [0, 1])
def test_compressed_and_plain_bundles_mix(library, code_object, with_section, version, method):
    packed = compressed(
        bundle((b"hipv4-amdgcn-amd-amdhsa--gfx936:sramecc+:xnack-", code_object)), version, method
    )
    code = device.read(with_section(".hip_fatbin", packed + packed + bytes(99) + section_of(library)))
    assert (code.archs, len(code.kernels)) == (("gfx90a", "gfx936"), 15)


def test_metax_bundle(code_object, with_section):
    prefix = b"maca-mxc-metax-macahca--xcore1000"
    content = bundle(
        (b"host-x86_64-unknown-linux", b""), (prefix, code_object), (prefix + b"-bc", b"BC\xc0\xde")
    )
    assert device.read(with_section(".mc_fatbin", content)).archs == ("xcore1000",)


def test_no_device_code(compile_library):
    assert device.read(compile_library("gcc", "int answer() { return 42; }")) == device.DeviceCode()


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        (".cn_fatbin", b"CNFB....", "format is not known"),
        (".hip_fatbin", b"a vendor's own", "unknown bundle format"),
        (".hip_fatbin", b"CCOB\x09\0\1\0" + bytes(40), "version 9"),
        (".hip_fatbin", b"CCOB\x02\0\7\0" + bytes(40), "method 7"),
        (".hip_fatbin", bytes(64), "holds no code"),
        (".hip_fatbin", compressed(b"x", 3, 1, claimed=1 << 31), "over the limit of 1.0 GB"),
        (".nv_fatbin", b"not a fat binary", "unknown CUDA fat binary"),
    ],
)
def test_unreadable_says_why(with_section, name, content, reason):
    code = device.read(with_section(name, content))
    assert reason in code.unreadable
    assert not code.archs


@pytest.mark.parametrize(
    "arch",
    ["gfx90a", *(pytest.param(arch, marks=pytest.mark.slow) for arch in ("gfx1030", "gfx1100", "gfx1200"))],
)
def test_placement_does_not_change_a_hash(compile_library, arch):
    flag = f"--offload-arch={arch}"
    before, after = (compile_library("hip", source, flag) for source in (SOURCE, AHEAD + SOURCE))
    assert changed(before, after) == ["ahead"]


@pytest.mark.parametrize(
    ("old", "new", "kernel"),
    [
        ("3.5f", "4.5f", "calls"),
        ("17, 19", "17, 23", "looks_up"),
        ("world", "wordl", "spells"),
        ("counter = 5", "counter = 6", "counts"),
        ("tile[64]", "tile[128]", "shares"),
        ("void spells", "__attribute__((amdgpu_flat_work_group_size(1, 512))) void spells", "spells"),
    ],
)
def test_an_edit_changes_only_its_kernel(compile_library, library, old, new, kernel):
    assert changed(library, compile_library("hip", SOURCE.replace(old, new))) == [kernel]


def test_every_metadata_note_is_read(code_object):
    loaded = elf.Elf(memoryview(code_object))
    ((owner, kind, note),) = loaded.notes()
    listed = msgspec.msgpack.decode(note)["amdhsa.kernels"]
    whole = codeobject.read("gfx90a", loaded)
    loaded.notes = lambda: [
        (owner, kind, msgspec.msgpack.encode({"amdhsa.kernels": [one]})) for one in listed
    ]
    assert codeobject.read("gfx90a", loaded) == whole
    loaded.notes = list
    assert [(each.name, each.lds) for each in codeobject.read("gfx90a", loaded)[0]] == [
        (each.name, None) for each in whole[0]
    ]


def test_cuda(with_section):
    zstd, lz4, edited = (
        with_section(".nv_fatbin", (DATA / f"{name}.fatbin").read_bytes())
        for name in ("zstd", "lz4", "edited")
    )
    code = device.read(zstd)
    assert code.archs == ("compute_90", "sm_80", "sm_90a")
    # As `-Xptxas -v` printed them.
    figures = [
        (kernel.name, kernel.registers, kernel.lds) for kernel in code.kernels if kernel.arch == "sm_80"
    ]
    assert figures == [("_Z5scalePf", 10, 0), ("_Z7reversePf", 10, 256)]
    assert device.read(lz4).kernels == code.kernels[:2]
    assert changed(lz4, edited) == ["scale"]


def test_description(compile_library, library):
    before = device.read(library).kernels
    assert kernels.describe(before, before) == [("kernels", "none of 5 changed")]
    assert "a.cu changed, but no device code did" in kernels.describe(before, before, ["a.cu"])[1][1]
    hungry = """
        template <int N> __global__ __attribute__((amdgpu_num_vgpr(LIMIT))) void hungry(volatile float* p) {
          float held[N];
          _Pragma("unroll") for (int i = 0; i < N; i++) held[i] = p[LANE + i];
          _Pragma("unroll") for (int i = 0; i < N; i++) p[LANE + i] = held[N - 1 - i];
        }
        template __global__ void hungry<60>(volatile float*);
    """
    roomy, tight = (
        device.read(compile_library("hip", SOURCE + hungry, f"-DLIMIT={n}")).kernels for n in (128, 16)
    )
    (_, line), (label, warning) = kernels.describe(roomy, tight)
    assert line.startswith("1 of 6 changed: hungry<…> VGPRs ")
    assert label == "warning"
    assert warning.startswith("new spills in 1 kernel of hungry<…>") and "spills 0 → " in warning
    assert len(kernels.describe(tight, roomy)) == 1


def test_a_figure_is_said_of_the_kernels_that_have_it():
    def built(*registers):
        return [
            Kernel("gfx90a", f"_Z1kILi{n}EEvv", str(registers), count) for n, count in enumerate(registers)
        ]

    for after, said in (
        ((38, 38, 38), "k<…> VGPRs 34 → 38 in all 3"),
        ((34, 35, 38), "k<…> VGPRs 34 → 38 in k<2>, and other figures in 1 more of 3"),
    ):
        assert kernels.describe(built(34, 34, 34), built(*after)) == [("kernels", f"3 of 3 changed: {said}")]


def test_demangle():
    names = ["_Z1kIDF16_EvPT_S1_", "plain_c", "_Znonsense", "_ZN12_GLOBAL__N_11kEPf"]
    plain = demangle(names)
    assert plain[:3] == ["void k<_Float16>(_Float16*, _Float16*)", "plain_c", "_Znonsense"]
    assert [family(name) for name in plain] == ["k", "plain_c", "_Znonsense", "k"]


@pytest.fixture(scope="module")
def samples(library, code_object, with_section):
    plain = bundle((b"hipv4-amdgcn-amd-amdhsa--gfx90a", code_object))
    sections = [(".hip_fatbin", each) for each in (plain, compressed(plain, 1, 0), compressed(plain, 1, 1))]
    sections += [(".nv_fatbin", path.read_bytes()) for path in sorted(DATA.glob("*.fatbin"))]
    return [(with_section(name, content).read_bytes(), content) for name, content in sections]


@pytest.mark.slow
@settings(max_examples=600, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_garbled_input_is_read_or_refused_in_bounded_memory(samples, tmp_path, data):
    whole, content = samples[data.draw(st.integers(0, len(samples) - 1))]
    start = whole.index(content)
    garbled = bytearray(whole)
    places = st.integers(start, start + len(content) - 1) | st.integers(0, len(whole) - 1)
    junk = st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, bytes(8), b"\xff\xff\xff\x2f"])
    for place, replacement in data.draw(st.lists(st.tuples(places, junk), max_size=6)):
        garbled[place : place + len(replacement)] = replacement
    path = tmp_path / "garbled.so"
    path.unlink(missing_ok=True)
    path.write_bytes(garbled[: data.draw(st.none() | st.integers(0, len(whole)))])
    tracemalloc.start()
    try:
        code = device.read(path)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert not (code.archs and code.unreadable)


def test_a_section_cut_at_any_byte_is_unreadable(code_object):
    plain = bundle((b"hipv4-amdgcn-amd-amdhsa--gfx90a", code_object))
    packed = [compressed(plain, version, method) for version in (1, 2) for method in (0, 1)]
    cases = [(fatbin.offload_images, each) for each in (plain, *packed)]
    for read, content in [*cases, (fatbin.cuda_images, (DATA / "zstd.fatbin").read_bytes())]:
        for length in range(1, len(content)):
            with pytest.raises(elf.Malformed):
                list(read(memoryview(content)[:length]))
