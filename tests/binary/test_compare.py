"""Two libraries hold the same code or they do not, wherever the linker put things."""

import shutil
import subprocess

import pytest
from cmake import CMAKE_BIN_DIR

from buildkit.base import elf
from buildkit.binary.compare import compare

MAIN = """
    #define KEEP __attribute__((noinline))
    extern "C" int puts(const char*);
    extern "C" int atoi(const char*);
    extern "C" int putchar(int);
    struct Low {}; struct High {};
    void risky(int);
    static KEEP int first(int x) { return puts("unsigned int32") + x; }
    static KEEP int second(int x) { return puts("int64") + puts("int32") - x; }
    static int primes[] = {2, 3, 5, 7};
    int (*chosen)(int) = first;
    int both(int x) { return first(x) * second(x) + primes[x]++; }
    int calls(int x) { return first(x + 1) + 1; }
    int imports(const char* x) { return atoi(x) + 1; }
    double scale(double x) { return x * 1.2345; }
    const char* word(int x) { switch (x) { case 0: return "zero"; case 1: return "one"; case 2: return "two";
                                           case 3: return "three"; case 4: return "four"; } return "many"; }
    int jumps(int x) { switch (x) { case 0: return puts("a") + 2; case 1: return putchar(3) * 3;
      case 2: return atoi("7") - 1; case 3: return first(9) + 4; case 4: return second(2) ^ 6; } return 0; }
    int catches(int x) { try { risky(x); } catch (Low&) { return 1; } return 0; }
    int catches_both(int x) { try { risky(x); } catch (Low) { return 2; }
      catch (High) { return 3; } return 0; }
"""
OTHER = """
    extern "C" int puts(const char*);
    static int total;
    int other(int x) { return puts("another file's text") + (total += x); }
    float halve(float x) { return x * 0.4321f; }
"""
KERNELS = "__device__ int unused = 1; __global__ void scale(float* p) { p[LANE] *= 3.5f; }"


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    "flags",
    [
        ("-g", "-Wl,-rpath,/a/long/path/that/moves/all/else", "-Wl,--build-id"),
        ("-s",),
        ("-Wl,-z,pack-relative-relocs",),
    ],
)
def test_layout_does_not_matter(compile_library, compiler, flags):
    result = compare(
        compile_library(compiler, (MAIN, OTHER)), compile_library(compiler, (OTHER, MAIN), *flags)
    )
    assert (result.differences, result.unproven) == ([], [])
    assert result.functions > 12


@pytest.mark.parametrize("compiler", ["gcc", pytest.param("clang", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("1.2345", "1.2346", "scale(double)"),
        ('"many"', '"lots"', "lots"),
        ("unsigned int32", "unsigned int64", "unsigned int64"),
        ("return first(x + 1)", "return second(x + 1)", "calls(int)"),
        ("return atoi(x)", "return puts(x)", "imports(char const*)"),
        ("5, 7", "5, 8", "primes"),
        ("= first;", "= second;", "chosen"),
        ("catch (Low&)", "catch (High&)", "host"),
        ('0: return "zero"; case 1:', '1: return "zero"; case 0:', "host"),
        ('0: return puts("a") + 2; case 1:', '1: return puts("a") + 2; case 0:', "host"),
    ],
)
def test_an_edit_is_caught(compile_library, compiler, old, new, named):
    assert old in MAIN
    result = compare(compile_library(compiler, MAIN), compile_library(compiler, MAIN.replace(old, new)))
    assert not result.same
    assert named in "\n".join(result.differences)


def test_device_code(compile_library):
    plain = compile_library("hip", KERNELS)
    result = compare(plain, compile_library("hip", KERNELS, "--offload-compress"))
    assert (result.same, result.kernels) == (True, 1)
    for old, new, difference in [
        ("3.5f", "4.5f", "kernel scale (gfx90a): its code differs"),
        ("unused = 1", "unused = 2", "device unused (gfx90a) differs"),
    ]:
        assert compare(plain, compile_library("hip", KERNELS.replace(old, new))).differences == [difference]
    elsewhere = compile_library("hip", KERNELS, "--offload-arch=gfx906")
    assert "arch gfx906 is only in the second" in compare(plain, elsewhere).differences


def test_unreadable_device_code_is_unproven_unless_identical(with_section):
    one, twin, other = (with_section(".cn_fatbin", content) for content in (b"CNFB1", b"CNFB1", b"CNFB2"))
    assert compare(one, twin).same
    result = compare(one, other)
    assert (result.same, result.differences, len(result.unproven)) == (False, [], 1)


def test_without_objdump_host_code_is_unproven(compile_library, monkeypatch):
    a, b = compile_library("gcc", MAIN), compile_library("gcc", MAIN.replace("1.2345", "1.2346"))
    monkeypatch.setenv("PATH", "/nonexistent")
    assert "objdump" in compare(a, b).unproven[0]
    assert compare(a, a).same


def test_code_digest_survives_install_and_strip(compile_library, tmp_path):
    built = compile_library("gcc", MAIN, "-Wl,-rpath,/build/tree")
    installed = shutil.copy(built, tmp_path / "installed.so")
    (tmp_path / "install.cmake").write_text(f'file(RPATH_REMOVE FILE "{installed}")')
    subprocess.run([f"{CMAKE_BIN_DIR}/cmake", "-P", tmp_path / "install.cmake"], check=True)
    subprocess.run(["strip", installed], check=True)
    assert b"/build/tree" not in installed.read_bytes()
    assert elf.code_digest(installed) == elf.code_digest(built)
    edited = compile_library("gcc", MAIN.replace("1.2345", "1.2346"), "-Wl,-rpath,/build/tree")
    assert elf.code_digest(edited) != elf.code_digest(built)
    assert elf.is_elf(built) and not elf.is_elf(tmp_path / "install.cmake")
