"""What is precompiled of a source, who shares it, and when it would change the program."""

import pytest

from tests.compile.checks import assert_as_plain, headers

LIBRARIES = "#include <runtime.h>\n#include <large.h>\n"
KERNEL = "template <int N> __global__ void fill(int* x) { *x = N + 1; }\nconst int line = __LINE__;\n"
USE = "template __global__ void fill<line>(int*);\nconst char* file() { return __FILE__; }\n"


@pytest.fixture
def hip(work):
    work.configure("exact", ccache=False)
    return work


def with_library(work, text):
    work.write(work.library / "extra.h", "#pragma once\n" + text)
    return LIBRARIES + "#include <extra.h>\n"


@pytest.mark.every_clang
def test_sources_share_the_opening_of_a_kernel_header_through_its_edits(hip):
    hip.write("include/kernels.h", "#pragma once\n" + LIBRARIES + KERNEL)
    hip.write("one.hip", '#include "kernels.h"\n' + USE)
    hip.write("deep/two.hip", "// Another.\n\n#include <kernels.h>\n#include <kernels.h>\n" + USE)
    assert_as_plain(hip, "exact", hip.hip(), "one.hip")
    first = headers(hip)
    commented = LIBRARIES.replace("\n", "  // needed\n")
    hip.write(
        "include/kernels.h", "/* New\nlines. */\n#pragma once\n" + commented + KERNEL.replace("+ 1", "+ 2")
    )
    assert_as_plain(hip, "exact", hip.hip(), "deep/two.hip")
    assert len(first) == 2 and headers(hip) == first


def test_a_forced_build_makes_each_header_anew_but_once(hip):
    hip.write("k.hip", LIBRARIES + KERNEL + USE)
    counts = []
    for recache in (False, True, None):
        if recache is not None:
            hip.configure("exact", ccache=False, recache=recache)
        hip.compile(hip.hip(), "k.hip")
        counts.append(len(headers(hip)))
    assert counts == [2, 4, 4]


@pytest.mark.parametrize(
    ("header", "precompiled"),
    [
        ('#include "runtime.h"\n#ifndef K_H\n#define K_H\n#include <large.h>\n' + KERNEL + "#endif", True),
        ("\ufeff" + ("#pragma once\n" + LIBRARIES + KERNEL).replace("\n", "\r\n"), True),
        ('#pragma once\n#include "macros.h"\n#include "macros.h"\n' + LIBRARIES + KERNEL, True),
        ("#pragma once\n// hidden \\ \n#include <missing.h>\n" + LIBRARIES + KERNEL, True),
        (("#pragma once\n" + LIBRARIES + KERNEL).replace("\n", "\r"), False),
        ('#pragma once\n#if __has_include("macros.h")\n' + LIBRARIES + "#endif\n" + KERNEL, False),
    ],
    ids=[
        "hipified guard",
        "Windows",
        "header of macros",
        "continued comment",
        "old Mac",
        "tied to its folder",
    ],
)
def test_headers_as_people_write_them(hip, header, precompiled):
    hip.write("macros.h", "#ifndef MACROS_H\n#define MACROS_H\n#define ONE 1\n#endif")
    hip.write("k.h", header)
    hip.write("k.hip", '#include "k.h"\n#include "k.h"\n' + USE)
    assert not assert_as_plain(hip, "exact", hip.hip(), "k.hip", "-w").notes
    assert bool(headers(hip)) == precompiled


def test_a_note_about_a_library_names_the_lines_that_included_it(hip):
    hip.write("k.h", "\n\n" + with_library(hip, "int twice(int);\n"))
    hip.write("k.hip", '\n#include "k.h"\n#ifndef __HIP_DEVICE_COMPILE__\nint wrong = twice();\n#endif\n')
    ours, (theirs, _) = hip.run(hip.hip(), "k.hip"), hip.plain(hip.hip(), "k.hip")
    assert headers(hip) and "extra.h:2" in ours.stderr and ours.stderr == theirs.stderr


@pytest.mark.either_clang
@pytest.mark.parametrize(
    ("variable", "place"),
    [
        ("static __attribute__((constant))", "project"),
        ("static __attribute__((constant))", "library"),
        ("inline __device__", "library"),
    ],
)
def test_a_device_variable_that_only_a_header_sets(hip, variable, place):
    text = f'{variable} float scale[4];\nextern "C" int hipMemcpyToSymbol(const void*, const void*);\n'
    text += "inline void set(float* from) { hipMemcpyToSymbol(scale, from); }\n"
    hip.write("own.h", with_library(hip, text) if place == "library" else LIBRARIES + text)
    use = "__global__ void times(float* x, int i) { x[i] *= scale[i]; }\nvoid host(float* x) { set(x); }\n"
    hip.write("k.hip", '#include "own.h"\n' + use)
    made = assert_as_plain(hip, "exact", hip.hip(), "k.hip", "-std=c++17")
    assert not made.notes if place == "project" else "scale" in made.notes[0]


@pytest.mark.parametrize("name", ["gcc", "clang"])
@pytest.mark.parametrize(
    ("library", "source"),
    [
        (
            "struct Tag {};\ntemplate <class T> int name(T, long) { return 1; }\n"
            "template <class T> int pick(T t) { return name(t, 0); }\ninline int use() { return pick(Tag()); }\n",
            "int name(Tag, int) { return 2; }\nint host() { return use(); }\n",
        ),
        ("#pragma pack(push, 1)\n", "struct S { char c; int i; };\nint host() { return sizeof(S); }\n"),
        (
            '#define M 1\n#pragma push_macro("M")\n#undef M\n',
            '#pragma pop_macro("M")\n#ifdef M\nint one = 1;\n#endif\nint host() { return 0; }\n',
        ),
        ("inline const char* base() { return __BASE_FILE__; }\n", "const char* host() { return base(); }\n"),
    ],
    ids=["later overload", "open pack", "pushed macro", "base file"],
)
def test_what_a_library_leaves_to_the_source(hip, name, library, source):
    hip.write("a.cpp", with_library(hip, library) + source)
    command = (["g++"] if name == "gcc" else hip.clang[:1], "a.cpp", "-w")
    hip.compile(*command)
    hip.work_ahead()
    assert_as_plain(hip, None, *command)
