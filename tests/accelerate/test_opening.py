"""What a draft precompiles of a source, and who shares it."""

from pathlib import Path

import pytest

from buildkit.shim import receipt
from tests.accelerate.checks import assert_as_plain, assert_same_code, headers, jobs_of

LIBRARIES = "#include <runtime.h>\n#include <large.h>\n"
KERNEL = "template <int N> __global__ void fill(int* x) { *x = N + 1; }\nconst int line = __LINE__;\n"
USE = "template __global__ void fill<line>(int*);\nconst char* file() { return __FILE__; }\n"


@pytest.fixture
def hip(work):
    work.configure(ccache=False, draft=True)
    return work


def with_library(work, text):
    work.write(work.library / "extra.h", "#pragma once\n" + text)
    return LIBRARIES + "#include <extra.h>\n"


@pytest.mark.either_clang
def test_sources_share_the_opening_of_a_kernel_header_through_its_edits(hip):
    hip.write("include/kernels.h", "#pragma once\n" + LIBRARIES + KERNEL)
    hip.write("one.hip", '#include "kernels.h"\n' + USE)
    hip.write("deep/two.hip", "// Another.\n\n#include <kernels.h>\n#include <kernels.h>\n" + USE)
    assert_as_plain(hip, "draft", hip.hip(), "one.hip")
    first = headers(hip)
    commented = LIBRARIES.replace("\n", "  // needed\n")
    hip.write(
        "include/kernels.h", "/* New\nlines. */\n#pragma once\n" + commented + KERNEL.replace("+ 1", "+ 2")
    )
    assert_as_plain(hip, "draft", hip.hip(), "deep/two.hip")
    assert len(first) == 2 and headers(hip) == first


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
@pytest.mark.slow
def test_headers_as_people_write_them(hip, header, precompiled):
    hip.write("macros.h", "#ifndef MACROS_H\n#define MACROS_H\n#define ONE 1\n#endif")
    hip.write("k.h", header)
    hip.write("k.hip", '#include "k.h"\n#include "k.h"\n' + USE)
    assert not assert_as_plain(hip, "draft" if precompiled else "kernels", hip.hip(), "k.hip", "-w").notes
    assert bool(headers(hip)) == precompiled


def test_a_note_about_a_library_names_the_lines_that_included_it(hip):
    hip.write("k.h", "\n\n" + with_library(hip, "int twice(int);\n"))
    hip.write("k.hip", '\n#include "k.h"\n#ifndef __HIP_DEVICE_COMPILE__\nint wrong = twice();\n#endif\n')
    ours, (theirs, _) = hip.run(hip.hip(), "k.hip"), hip.plain(hip.hip(), "k.hip")
    assert headers(hip) and "extra.h:2" in ours.stderr and ours.stderr == theirs.stderr


@pytest.mark.either_clang
@pytest.mark.slow
def test_a_late_library_joins_the_header_unless_the_project_sets_it_up(hip):
    ballast = (hip.library / "large.h").read_text()
    scale = "#ifndef SCALE\n#define SCALE 2\n#endif\ninline int scale() { return SCALE; }\n"
    hip.write(hip.library / "late.h", ballast + scale)
    hip.write(hip.library / "needy.h", ballast + "inline int needy() { return line; }\n")

    def moved(between, name="late.h"):
        hip.write("own.h", f"#pragma once\n{between}\n#include <{name}>\n")
        use = "int host() { return scale(); }\n" * (name == "late.h")
        hip.write("k.hip", LIBRARIES + KERNEL + '#include "own.h"\n' + USE + use)
        jobs = jobs_of(hip, hip.hip(), "k.hip")
        assert receipt.load(hip.object).method == "draft"
        assert_same_code(hip, hip.hip(), "k.hip")
        own = [job for job in jobs if job[-1].endswith("k.hip")]  # Not those of a self-test.
        devices = [job for job in own if "-remap-file" in job and "-fcuda-is-device" in job]
        (used,) = {job[job.index("-include-pch") + 1] for job in devices}
        return name in Path(used).with_suffix("").read_text()

    assert [moved(text) for text in ("#define TILE 1", "#define SCALE 3", "#define SCALE 4")] == [
        True,
        False,
        False,
    ]
    assert not moved("", "needy.h")
