"""Edits that a bare CMake build misses, judged by the installed bytes, plain and accelerated."""

import os
import shutil
import subprocess
import time

import pytest

from tests.workspace import wait_for

GEMM, ATTENTION = "csrc/rocm/gemm.cu", "csrc/rocm/attention.cu"
BASE = {1, 2, 10, 20, 30, 40}


@pytest.fixture
def ready(request, workspace, hip_sdk):
    """By default in the mode that reuses the most. `off` is slow, as hipify then imports torch in every rebuild."""
    return workspace(sdk=hip_sdk, accelerate=getattr(request, "param", "kernels"))


@pytest.fixture
def built(ready):
    shown = ready.json("show", ready.rebuild()["build"])
    methods = {unit["method"] for unit in shown["targets"]["_rocm_C"]["compiles"] if unit["source"] == GEMM}
    assert methods == {ready.settings["accelerate"].replace("off", "plain")}
    return ready


def replace_unnoticed(path, old, new):
    """Same size, same mtime, same inode."""
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.mark.parametrize(
    "ready",
    [*(pytest.param(mode, marks=pytest.mark.slow) for mode in ("off", "exact")), "kernels"],
    indirect=True,
)
def test_header_edits(built):
    """A plain header, one that hipify translates, and one that only the device pass includes."""
    expected = set(BASE)
    for header, mark in (("tuning.h", 10), ("cuda_compat.h", 30), ("device_only.h", 20)):
        built.edit(f"csrc/{header}", f"MARK({mark})", f"MARK({mark + 100})")
        assert built.rebuild()["compiled"] == [GEMM]
        expected ^= {mark, mark + 100}
        assert built.marks() == expected


def test_edits_that_times_do_not_show_and_a_header_that_is_gone(built):
    built.edit("csrc/tuning.h", "MARK(10)", "MARK(110)")
    os.utime(built.checkout / "csrc/tuning.h", (1e9, 1e9))
    built.rebuild()
    assert built.marks() == BASE ^ {10, 110}

    assert built.rebuild()["up_to_date"]
    replace_unnoticed(built.checkout / "csrc/tuning.h", "MARK(110)", "MARK(111)")
    built.rebuild()
    assert built.marks() == BASE ^ {10, 111}

    (built.checkout / GEMM).touch()
    assert built.rebuild()["up_to_date"]

    # A deleted or renamed header is gone from the build tree too.
    (built.checkout / "csrc/cuda_compat.h").rename(built.checkout / "csrc/compat.h")
    assert "cuda_compat.h' file not found" in built.rebuild(code=1)["error"]["message"]
    built.edit(GEMM, "cuda_compat.h", "hip_compat.h")
    assert "hip_compat.h' file not found" in built.rebuild(code=1)["error"]["message"]
    assert built.marks() == BASE ^ {10, 111}


@pytest.mark.slow
def test_a_new_header_that_shadows_another_and_a_source_with_nothing_left_to_translate(built):
    built.write("csrc/rocm/tuning.h", "#define TILE MARK(110)\n")
    built.write("csrc/rocm/vector", "#error never included\n")
    assert built.rebuild()["compiled"] == [GEMM]
    assert built.marks() == BASE ^ {10, 110}

    # The cache has an object for these very sources, made before the shadow was there.
    built.write("csrc/sdk.h", "#include_next <sdk.h>\n#undef SDK_VALUE\n#define SDK_VALUE MARK(140)\n")
    built.rebuild("--clean")
    assert built.marks() == BASE ^ {10, 110, 40, 140}

    built.write(
        ATTENTION, '#include <sdk.h>\nextern "C" void plain(volatile int* out) { *out = MARK(102); }\n'
    )
    assert built.rebuild()["compiled"] == [ATTENTION]
    assert built.marks() == BASE ^ {10, 110, 40, 140, 2, 102}


@pytest.mark.slow
def test_a_source_that_gitignore_hides(ready):
    ready.write("csrc/extra_hip.h", "#define HIDDEN MARK(150)\n")
    ready.write("csrc/extra.hip", '#include <hip/hip_runtime.h>\n#include <sdk.h>\n#include "extra_hip.h"\n')
    ready.append("csrc/extra.hip", "__global__ void hidden(volatile int* out) { *out = HIDDEN; }")
    ready.append("CMakeLists.txt", "target_sources(_rocm_C PRIVATE csrc/extra.hip)")
    ready.write("tiny/utils_hip.py", "HIDDEN = True\n")
    assert ready.git("status", "--porcelain") == " M CMakeLists.txt\n"
    ready.rebuild()
    assert 150 in ready.marks() and ready.service("from tiny.utils_hip import *; print(HIDDEN)") == "True"


@pytest.mark.slow
def test_neither_a_save_during_the_build_nor_an_edit_in_the_work_dir_poisons_anything(built):
    built.write("hold.sh", built.hold)
    built.append(
        "CMakeLists.txt",
        "add_custom_target(hold sh ${CMAKE_SOURCE_DIR}/hold.sh)\nadd_dependencies(_rocm_C hold)",
    )
    built.edit("csrc/tuning.h", "MARK(10)", "MARK(110)")
    (built.root / "hold").touch()
    with built.start("rebuild", "--json") as child:
        wait_for((built.root / "held").exists)
        built.edit("csrc/tuning.h", "MARK(110)", "MARK(111)")
        (built.root / "hold").unlink()
        assert '"superseded": true' in child.communicate()[0]
    assert built.marks() == BASE ^ {10, 110}
    built.rebuild()
    assert built.marks() == BASE ^ {10, 111}
    built.edit("csrc/tuning.h", "MARK(111)", "MARK(110)")
    cleaned = built.rebuild("--clean")
    assert GEMM in cleaned["cached"]
    assert built.marks() == BASE ^ {10, 110}

    for copy in ("src/csrc/tuning.h", "build/csrc/rocm/attention.hip"):
        with open(f"{cleaned['work_dir']}/{copy}", "a") as file:
            file.write("#error edited in the work dir\n")
    built.edit(GEMM, "MARK(1)", "MARK(101)")
    built.rebuild()
    assert built.marks() == BASE ^ {10, 110, 1, 101}


@pytest.mark.slow
def test_a_replaced_sdk_header_compiler_or_device_library(ready, hip_sdk):
    sdk = shutil.copytree(hip_sdk, ready.root / "sdk", symlinks=True)
    compiler, bitcode = sdk / "lib/llvm/bin/clang++", sdk / "amdgcn/bitcode"
    clang = os.readlink(compiler)
    compiler.unlink()
    compiler.write_text(f'#!/bin/sh\nexec {clang} --rocm-path={sdk} "-DVENDOR=MARK(50)" "$@"\n')
    compiler.chmod(0o755)
    bitcode.unlink()
    shutil.copytree(hip_sdk / "amdgcn/bitcode", bitcode)

    def write_device_library(mark):
        source = f"define linkonce_odr i32 @library() {{ ret i32 {0x5EEDA100 + mark} }}\n"
        source = f'target triple = "amdgcn-amd-amdhsa"\n{source}'
        subprocess.run(["llvm-as-19", "-o", bitcode / "hip.bc"], input=source, text=True, check=True)
        os.utime(bitcode / "hip.bc", (1e9, 1e9))

    write_device_library(60)
    ready.append(ATTENTION, 'extern "C" __device__ int library();')
    ready.append(
        ATTENTION, "__global__ void more(volatile int* out) { out[0] = VENDOR; out[2] = library(); }"
    )
    ready.configure(sdk_root=str(sdk))
    ready.rebuild()
    assert ready.marks() == BASE | {50, 60}

    replace_unnoticed(ready.outside / "sdk.h", "MARK(40)", "MARK(41)")
    ready.rebuild()
    assert ready.marks() == BASE ^ {40, 41} | {50, 60}
    write_device_library(61)
    ready.rebuild()
    assert ready.marks() == BASE ^ {40, 41} | {50, 61}
    replace_unnoticed(compiler, "MARK(50)", "MARK(51)")
    ready.rebuild()
    assert ready.marks() == BASE ^ {40, 41} | {51, 61}


def test_a_header_outside_the_checkout_that_changes_during_its_compile(cpu):
    once = f'[ -e {cpu.root}/done ] || case "$*" in *norm*) touch {cpu.root}/done'
    cpu.wrap_compiler(f"{once}; \"$@\"; sed -i 's/MARK(40)/MARK(41)/' {cpu.outside}/sdk.h; exit;; esac")
    cpu.rebuild()
    assert 41 in cpu.marks() and 40 not in cpu.marks()


def test_a_cmakelists_from_the_future_and_a_file_reached_through_a_link(cpu):
    os.utime(cpu.checkout / "CMakeLists.txt", (time.time() + 86400,) * 2)
    (cpu.checkout / "csrc/tuning.h").rename(cpu.root / "tuning.h")
    (cpu.checkout / "csrc/tuning.h").symlink_to(cpu.root / "tuning.h")
    (cpu.checkout / "csrc/loop").symlink_to("..")
    cpu.rebuild()
    assert cpu.rebuild()["up_to_date"]
    replace_unnoticed(cpu.root / "tuning.h", "MARK(10)", "MARK(11)")
    assert "configure" not in cpu.rebuild()["stderr"]
    assert 11 in cpu.marks()
