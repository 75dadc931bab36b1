"""A build is the bare compiler's program, also where a precompiled header or a group of kernels would give another."""

from typing import NamedTuple

import pytest

from tests.accelerate.generated import programs
from tests.accelerate.generated.runner import Runner


class Case(NamedTuple):
    """The source is built with `old` for EDIT, and then with `new`."""

    library: str
    source: str
    old: str = "1"
    new: str = "2"
    is_error: bool = False
    # Whether a draft comes out otherwise than the bare compiler's object, which shows that the case is a trap.
    fools_a_draft: bool = True
    compiler: str = "hip"
    flags: tuple = ()


LABELLED = '__device__ inline void wait() { asm volatile("EDIT s_nop 1" ::); }\n'
UNROLLED = """#pragma clang diagnostic error "-Wpass-failed"
__global__ void loop(int* x, int n) {
#pragma clang loop unroll(full)
  for (int i = 0; i < EDIT; ++i) x[i] += x[i + 1];
}"""
CASES = {
    "two lambdas": Case(
        "constexpr auto twice = [](int x) { return 2 * x; };",
        "constexpr auto shifted = [](int x) { return x + 0x5eed + EDIT; };\n"
        "KERNEL(both, twice(x[1]) * shifted(x[2]))\nint host(int x) { return twice(x) * shifted(x); }",
    ),
    "a constexpr function chooses what is specialised": Case(
        """#define HD_CONSTEXPR BOTH constexpr
        template <class T> struct Width { static const int is = 1; };
        template <bool, class A, class B> struct If { using is = A; };
        template <class A, class B> struct If<false, A, B> { using is = B; };
        template <class T, class U> struct Pair {};
        template <class T> BOTH int width() { return Width<Pair<T, int>>::is; }
        BOTH inline int half_width() { return width<short>(); }""",
        """HD_CONSTEXPR bool native_half() { return EDIT; }
        using Half = If<native_half(), short, float>::is;
        template <class U> struct Width<Pair<Half, U>> { static const int is = 8; };
        KERNEL(fill, half_width())""",
        "false",
        "true",
    ),
    "a macro that a pair of headers pushes and pops": Case(
        "",
        "#define TILE 64\n#include <open.h>\nint first = TILE;\n#include <close.h>\n"
        "#include <open.h>\nint second = TILE;\n#include <close.h>\nKERNEL(fill, TILE + EDIT)",
    ),
    "a library makes a warning of GCC's an error": Case(
        '#pragma GCC diagnostic error "-Wreturn-type"',
        "int one(int x) { if (x) return 1; EDIT }",
        "return 0;",
        "",
        is_error=True,
        compiler="gcc",
    ),
    "a kernel reaches a member that is only for the host": Case(
        "struct Table { int size() const { return 3; } };\nBOTH inline int size_of(Table t) { return t.size(); }",
        "KERNEL(fill, EDIT)",
        "1",
        "size_of(Table())",
        is_error=True,
    ),
    "an unused kernel reads a variable that is specialised below": Case(
        "",
        "template <class T> constexpr int lanes = 1;\n"
        "template <class T> __global__ void unused(T* x) {\n  *x = EDIT;\n}\n"
        "template <> constexpr int lanes<int> = 2;\nKERNEL(fill, lanes<int>)",
        "1",
        "lanes<int>",
        is_error=True,
        fools_a_draft=False,
    ),
    "two kernels inline a named label": Case(
        "",
        LABELLED + "__global__ void one() { wait(); }\n__global__ void two(int* x) { wait(); *x = 1; }",
        "",
        "again:",
        is_error=True,
        fools_a_draft=False,
    ),
    "a pragma makes a loop that is not unrolled an error": Case("", UNROLLED, "4", "n", is_error=True),
    "the same, although the command silences it": Case(
        "", UNROLLED, "4", "n", is_error=True, flags=("-Wno-pass-failed",)
    ),
}
PAIR = {
    "../library/open.h": '#pragma push_macro("TILE")\n#undef TILE\n#define TILE 16\n',
    "../library/close.h": '#pragma pop_macro("TILE")\n',
}


# The others are no trap of one clang's headers, so the compiler's version plays no part in them.
TRAPS = [name for name, case in CASES.items() if case.fools_a_draft and case.compiler == "hip"]


@pytest.mark.slow
@pytest.mark.every_clang
@pytest.mark.parametrize("name", TRAPS)
def test_a_build_after_misled_drafts_is_the_bare_compiler_s(tmp_path, clang, facts, name):
    check(CASES[name], Runner(tmp_path, clang, facts))


@pytest.mark.slow
@pytest.mark.either_clang
@pytest.mark.parametrize("name", [name for name in CASES if name not in TRAPS])
def test_a_build_after_drafts_is_the_bare_compiler_s(tmp_path, clang, facts, name):
    check(CASES[name], Runner(tmp_path, clang, facts))


def check(case, runner):
    clang = runner.clang
    hip = [*clang, "-nogpuinc", "-cuid=same", "--offload-arch=gfx90a"]
    compiler, source = (["g++"], "main.cpp") if case.compiler == "gcc" else (hip, "main.hip")
    compiler += ["-std=gnu++17", "-O2", "-fPIC", *case.flags]
    for edit in (case.old, case.new):
        files = PAIR | {
            "../library/library.h": f"{programs.RUNTIME}{case.library}\n",
            f"src/{source}": f"#include <library.h>\n{case.source.replace('EDIT', edit)}\n",
        }
        refused = runner.methods["refused by both"]
        differences = runner.check(files, compiler, source, ["draft", "kernels", "exact"], [])
        assert all(each.startswith("draft: ") for each in differences), differences
        assert (runner.methods["refused by both"] > refused) == (case.is_error and edit == case.new)
    is_later = case.compiler == "hip" and "-19" not in clang[0]  # It may have mended its headers.
    assert bool(differences) == case.fools_a_draft or is_later, differences
