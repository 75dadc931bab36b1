"""A pass is left out when an edit lies in code that it makes nothing of, and only then."""

import pytest

from buildkit.compile.methods.clang import unaffected
from tests.compile.checks import assert_as_plain, assert_same_code, jobs_of

HEADER = """#pragma once
#include <runtime.h>
#include <large.h>
template <int N> struct Tile { static const int size = N; };
static const int spare = 4;
#ifdef __HIP_DEVICE_COMPILE__
template <class T>
__global__ void used(T* x) {
  x[0] = 11;
}
#else
template <class T> __global__ void used(T* x) {}
#endif
template <class T>
__global__ void unused(T* x) {
  x[0] = 22; // first
  x[1] = Tile<8>::size + spare;
}
"""
SOURCE = """#include "kernels.h"
#define JOIN(a, b) a##b
template __global__ void used(int*);
int counter() { return __COUNTER__; }
"""


@pytest.fixture
def hip(work, monkeypatch):
    monkeypatch.setattr(unaffected, "WORTH_PROVING", 0)
    work.configure("kernels", ccache=False)
    work.write("include/kernels.h", HEADER)
    work.write("k.hip", SOURCE)
    return work


def build(hip, source, *flags):
    hip.compile(hip.hip(), source, *flags)
    hip.work_ahead()


def passes_after(hip, old, new):
    """Which passes compile the source after this edit of the header."""
    header = hip.src / "include/kernels.h"
    assert old in header.read_text()
    header.write_text(header.read_text().replace(old, new))
    jobs = jobs_of(hip, hip.hip(), "k.hip")
    assert_same_code(hip, hip.hip(), "k.hip")
    compiles = [job for job in jobs if job[-2] == "hip" and "-disable-llvm-passes" in job]
    return {"device" if "-fcuda-is-device" in job else "host" for job in compiles}


@pytest.mark.every_clang
def test_edits_that_a_pass_makes_nothing_of(hip):
    build(hip, "k.hip")
    assert passes_after(hip, "11", "12") == {"device"}
    assert passes_after(hip, "22", "23 * x[2]") == set()
    assert passes_after(hip, "first", "second") == set()
    assert passes_after(hip, "x[0] = 12;", "x[0] = 12;\n  x[1] = 13;") == {"device"}
    assert passes_after(hip, "// second", "\n  if (x[3])\n    return;") == set()
    assert passes_after(hip, "  x[1] = 13;\n", "") == {"device"}
    assert passes_after(hip, "static const int spare", "// Why.\n\nstatic const int spare") == set()


def test_a_small_source_is_compiled_rather_than_parsed_twice(hip, monkeypatch):
    monkeypatch.undo()
    build(hip, "k.hip")
    assert passes_after(hip, "22", "23") == {"device", "host"}


PLACE = "struct Place { int line; static Place current(int line = __builtin_LINE()) { return {line}; } };\n"
# What a library declares, and a value that changes when the code that takes it moves.
TELLS_ITS_LINE = {
    "a macro": ("#define HERE __LINE__", "HERE"),
    "the builtin": ("#define HERE __builtin_LINE()", "HERE"),
    "a source location": (PLACE, "Place::current().line"),
    "a default argument": ("inline int here(int line = __builtin_LINE()) { return line; }", "here()"),
    "one that is passed on": (
        PLACE + "inline int here(Place at = Place::current()) { return at.line; }",
        "here()",
    ),
    "a member's initialiser": ("struct Here { int line = __builtin_LINE(); };", "Here{}.line"),
    "one in braces": (PLACE + "struct Here { int first; Place at{(Place::current)()}; };", "Here{}.at.line"),
    "a lambda's name": ("template <class T> auto name(T) { return __PRETTY_FUNCTION__; }", "name([] {})"),
    "an unnamed type's": (
        "template <class T> auto name(T) { return __PRETTY_FUNCTION__; }\n#define NEW(x) struct {} x",
        "({ NEW(x); name(x); })",
    ),
}


@pytest.mark.parametrize("way", TELLS_ITS_LINE)
def test_code_that_can_tell_that_it_has_moved(hip, way):
    library, value = TELLS_ITS_LINE[way]
    hip.configure("exact", ccache=False)
    hip.write("k.hip", f'{library}\n#include "kernels.h"\n')
    hip.write(
        "include/kernels.h", HEADER.replace("#include <large.h>", "") + f"auto below() {{ return {value}; }}"
    )
    hip.compile(hip.hip(), "k.hip")
    before = hip.object.read_bytes()
    assert "host" in passes_after(hip, "// first", "\n  x[2] = 1;")
    assert hip.object.read_bytes() != before


def test_a_library_that_takes_only_its_own_lines(hip):
    hip.write("k.hip", PLACE + "int log() { if (Place::current().line >= 1) return 1; return 0; }\n" + SOURCE)
    build(hip, "k.hip")
    assert passes_after(hip, "// first", "\n  x[2] = 1;") == set()


def test_edits_that_reach_beyond_an_unused_kernel(hip):
    build(hip, "k.hip")
    for old, new in [
        ("22", "__COUNTER__"),
        ("Tile<8>", "Tile<9>"),
        (" + spare", ""),
        ("// first", "} __global__ void more(int* x) {"),
        ("x[0] = 11;", "x[0] = 11;\n#define MORE\n"),
    ]:
        assert passes_after(hip, old, new) == {"device", "host"}, new


def test_a_number_that_a_macro_makes_more_of(hip):
    """The same line stands twice in the kernel, and the one that is edited is an argument of a macro."""
    macros = "#define PICK(n) PICK_##n\n#define PICK_1 __COUNTER__\n#define PICK_2 0\n"
    lines = "x[2] =\n  2\n  ;\n  x[3] = PICK(\n  1 // picked\n  );"
    hip.write("include/kernels.h", macros + HEADER.replace("x[0] = 22;", lines))
    build(hip, "k.hip")
    assert passes_after(hip, "1 // picked", "2 // picked") == {"device", "host"}


def test_sources_that_read_alike_share_the_proof(hip):
    hip.write("other.hip", "// Another.\n" + SOURCE)
    hip.write("special.hip", "#define spare other\n" + SOURCE)
    sources = ("k.hip", "other.hip", "special.hip")
    for source in sources:
        build(hip, source)
    hip.write("include/kernels.h", HEADER.replace("22", "23"))
    jobs = [jobs_of(hip, hip.hip(), source) for source in sources]
    assert [sum("-E" in job for job in each) for each in jobs] == [2, 2, 2]
    assert [sum("-fsyntax-only" in job for job in each) for each in jobs] == [4, 0, 4]


def test_a_kernel_that_a_macro_names(hip):
    hip.write("k.hip", SOURCE + "template __global__ void JOIN(un, used)(int*);\n")
    build(hip, "k.hip")
    assert passes_after(hip, "22", "23") == {"device", "host"}


def test_messages_from_an_unused_kernel(hip):
    hip.configure("exact", ccache=False)
    build(hip, "k.hip")
    hip.write("include/kernels.h", HEADER.replace("22", "22 + 1 / 0"))
    assert_as_plain(hip, "exact", hip.hip(), "k.hip")
    assert "division by zero" in hip.stderr
    hip.write("include/kernels.h", HEADER.replace("22", "22 + typo"))
    assert "typo" in hip.run(hip.hip(), "k.hip").stderr


def test_a_header_that_comes_to_shadow_another(hip):
    hip.write("k.hip", SOURCE + "#include <late.h>\n")
    hip.write("include/late.h", "int late() { return 1; }\n")
    build(hip, "k.hip")
    hip.write("first/late.h", "int late() { return 2; }\n")
    assert passes_after(hip, "11", "12") == {"device", "host"}


@pytest.mark.parametrize("has_opening", [True, False])
def test_a_comment_in_a_file_that_is_embedded(hip, has_opening):
    source = "int first;\n" * (not has_opening) + SOURCE
    hip.write("k.hip", source + 'extern const char text[] = {\n#embed "include/kernels.h"\n};\n')
    build(hip, "k.hip", "-w")
    hip.write("include/kernels.h", HEADER.replace("first", "other"))
    assert_as_plain(hip, "plain" if has_opening else "kernels", hip.hip(), "k.hip", "-w")
