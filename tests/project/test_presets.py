"""Each vendor's preset, on a folder shaped like its SDK. The compilers in them are the real clang and g++."""

import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from buildkit.base.digest_index import Digests
from buildkit.model.preset import Sdk
from buildkit.project import presets
from buildkit.project import sdk as sdks
from tests.workspace import script

CMAKE = Path(sys.executable).with_name("cmake")


def undecided(workspace, **env):
    workspace.configure(preset=None, sdk_root=None, arch=None)
    workspace.env |= {name: str(value) for name, value in env.items()}


def cache_of(report):
    written = json.loads(Path(report["work_dir"], "src/CMakePresets.json").read_text())
    return written["configurePresets"][-1]["cacheVariables"]


@pytest.fixture
def dtk(tmp_path, hip_sdk):
    root = shutil.copytree(hip_sdk, tmp_path / "dtk-26.04", symlinks=True)
    (root / ".info/version").unlink()
    (root / ".info/rocm_version").write_text("26.04\n")
    clang = os.readlink(root / "lib/llvm/bin/clang++")
    shutil.rmtree(root / "lib/llvm")
    # As in 26.04, hip-lang is in hip/lib, and needs a package from lib64/cmake. That one's scripts are old.
    shutil.move(root / "lib/cmake", root / "hip/lib/cmake")
    shutil.copy(root / "lib/libamdhip64.so", root / "hip/lib", follow_symlinks=False)
    with (root / "hip/lib/cmake/hip-lang/hip-lang-config.cmake").open("a") as file:
        file.write("find_package(comgr REQUIRED)\n")
    (root / "lib64/cmake/comgr").mkdir(parents=True)
    (root / "lib64/cmake/comgr/comgr-config.cmake").write_text("cmake_minimum_required(VERSION 3.3)\n")
    # Like DTK's, this compiler works only once env.sh has been sourced.
    script(root / "dcc/bin/clang++", f'test -n "$HYHAL_PATH" && exec {clang} "$@"')
    (root / "env.sh").write_text(
        f'test $# = 0 || exit 1\necho loading\nexport HYHAL_PATH=/opt/hyhal PATH="{root}/bin:$PATH"\n'
    )
    return root


def test_dtk_is_told_from_rocm_and_builds_with_its_script_compiler_and_launch_bound(hip, dtk):
    undecided(hip, ROCM_PATH=dtk)
    assert "--arch gfx936" in hip.rebuild(code=2)["error"]["hint"]
    script(
        dtk / "bin/rocminfo",
        "echo '  Name:   Hygon C86'; echo '  Name:   gfx906'; echo '      Name:  amdgcn-amd-amdhsa--gfx906'",
    )
    report = hip.rebuild()
    assert (report["choices"]["preset"], report["archs"]) == ("dtk", ["gfx906"])
    assert "(26.04, $ROCM_PATH)  arch gfx906 (rocminfo)" in report["stderr"]
    assert cache_of(report)["CMAKE_HIP_COMPILER"] == str(dtk / "dcc/bin/clang++")
    assert "--gpu-max-threads-per-block=1024" in Path(report["work_dir"], "build/build.ninja").read_text()
    assert 1 in hip.marks() and hip.rebuild()["up_to_date"]

    with (dtk / "env.sh").open("a") as file:
        file.write("export HIPFLAGS=-DTUNED\n")
    assert "$HIPFLAGS" in hip.rebuild("--dry-run")["reasons"]


@pytest.mark.slow
def test_dtk_named_in_the_config_means_gfx936_which_upstream_clang_refuses(hip, dtk):
    hip.configure(preset="dtk", sdk_root=str(dtk), arch=None, cmake={"TRIAL_BUILD": "ON"})
    assert "told its arch" in hip.rebuild("--arch", "native", code=2)["error"]["message"]
    report = hip.rebuild(code=1)
    assert "arch gfx936 (the preset's default)" in report["stderr"]
    assert "only DTK's clang knows" in report["error"]["hint"]


def test_the_highest_versioned_folder_is_found_when_there_is_no_link(tmp_path):
    for version in ("9.1", "26.04", "25.10"):
        (tmp_path / f"dtk-{version}/dcc/bin").mkdir(parents=True)
    (tmp_path / "dtk-99").mkdir()
    places = Sdk(folders=[f"{tmp_path}/dtk", f"{tmp_path}/dtk-*"], markers=["dcc/bin"])
    assert sdks.search(places, Digests.load(tmp_path / "index")).value == f"{tmp_path}/dtk-26.04"


def test_rocm_from_pip_is_found_by_its_command_and_an_unreadable_fat_binary_leaves_the_arch_unproven(
    hip, hip_sdk
):
    root = shutil.copytree(hip_sdk, hip.site / "_rocm_sdk_devel", symlinks=True)
    (root / "amdgcn").rename(root / "lib/llvm/amdgcn")
    locator = hip.python.with_name("rocm-sdk")
    script(locator, "echo 'install rocm[devel]' >&2; exit 1")
    hip.configure(sdk_root=None)
    assert "install rocm[devel]" in hip.rebuild(code=2)["error"]["message"]

    script(locator, f'test "$*" = "path --root" && echo unpacking && echo {root}')
    hip.append("CMakeLists.txt", f'file(WRITE {hip.root}/seen "$ENV{{CMAKE_POLICY_VERSION_MINIMUM}}")')
    garble = "sed -i s/__CLANG_OFFLOAD_BUNDLE__/__OTHER_OFFLOAD_BUNDLE__/g $<TARGET_FILE:_rocm_C>"
    hip.append("CMakeLists.txt", f"add_custom_command(TARGET _rocm_C POST_BUILD COMMAND {garble})")
    hip.configure(preset=None)
    report = hip.rebuild(CMAKE_POLICY_VERSION_MINIMUM="3.10")
    assert (report["choices"]["preset"], report["choices"]["sdk_root"]) == ("rocm", str(root))
    assert 1 in hip.marks() and (hip.root / "seen").read_text() == "3.10"
    assert presets.load("dtk", Digests.load(hip.root / "index")).sdk.locator == []
    assert report["archs"] == ["gfx90a"] and report["arch_unproven"]
    assert "is unproven" in report["warnings"][0]


def test_cuda_spells_the_arch_as_cmake_and_torch_want_it(cpu):
    script(cpu.root / "cuda/bin/nvcc", "exit 1")
    script(cpu.root / "cuda/bin/nvidia-smi", "echo 9.0; echo 8.0")
    cpu.append(
        "CMakeLists.txt",
        f'file(WRITE {cpu.root}/seen "${{CMAKE_CUDA_ARCHITECTURES}} $ENV{{TORCH_CUDA_ARCH_LIST}}")',
    )
    undecided(cpu, CUDA_HOME=cpu.root / "cuda")
    assert cpu.rebuild()["choices"]["arch"] == "sm_80 sm_90"
    assert (cpu.root / "seen").read_text() == "80;90 8.0;9.0"
    assert cpu.json("status", "--arch", "9.0a", code=1)["choices"]["arch"] == "sm_90a"


@pytest.mark.slow
def test_maca_runs_its_own_cmake_and_proves_the_arch_from_mc_fatbin(cpu):
    root = cpu.root / "maca"
    script(root / "mxgpu_llvm/bin/mxcc", "exit 1")
    script(
        root / "tools/cu-bridge/tools/cmake_maca",
        f'echo "$1 $CUCC_TARGETS $MACA_PATH $LD_LIBRARY_PATH" >> {cpu.root}/calls\nexec {CMAKE} "$@"',
    )
    (root / "Version.txt").write_text("Version:3.8.0.3-c600u\n")
    entry = "maca-mxc-metax-macahca--xcore1000"
    image = bytearray(
        subprocess.check_output(f"g++ -xc++ -c /dev/null -o {root}/k.o && cat {root}/k.o", shell=True)
    )
    image[18] = 253  # MetaX's machine number
    header = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<4Q", 1, 56 + len(entry), len(image), len(entry))
    (root / "bundle").write_bytes(header + entry.encode() + image)
    bundle = f'.incbin "{root}/bundle"'
    cpu.append("csrc/cpu/norm.cpp", f'asm(R"(.pushsection .mc_fatbin,"a"; {bundle}; .popsection)");')
    undecided(cpu, MACA_PATH=root)
    assert cpu.rebuild(code=2)["error"]["kind"] == "arch"

    report = cpu.rebuild("--arch", "xcore1000")
    assert (report["choices"]["preset"], report["archs"]) == ("maca", ["xcore1000"])
    assert "3.8.0.3-c600u" in report["stderr"]
    assert (cpu.root / "calls").read_text().splitlines() == [
        f"{verb} xcore1000 {root} {root}/lib:{root}/ompi/lib:{root}/mxgpu_llvm/lib"
        for verb in ("-S", "--install")
    ]
    assert "USE_PRECOMPILED_KERNEL=0" in report["warnings"][0]
    assert cpu.rebuild("--arch", "xcore1000", USE_PRECOMPILED_KERNEL="0")["warnings"] == []
    assert "holds only xcore1000" in cpu.rebuild("--arch", "xcore1500", code=1)["error"]["message"]


def test_neuware_builds_a_plugin_with_no_device_code_into_its_package(cpu):
    root = cpu.root / "neuware"
    script(root / "bin/cncc", "exit 1")
    (root / "version.txt").write_text("Neuware Version 4.4.3\n")
    cpu.edit("CMakeLists.txt", "DESTINATION tiny COMPONENT ${name}", "DESTINATION ${CMAKE_INSTALL_PREFIX}")
    cpu.include_python_h()
    cpu.edit("CMakeLists.txt", '"${PYTHON_HEADERS}"', "$ENV{PYTHON_INCLUDE_PATH}")
    undecided(cpu, NEUWARE_HOME=root)
    report = cpu.rebuild()
    assert (report["choices"]["preset"], report["installed"]) == ("neuware", str(cpu.library()))
    assert "(4.4.3, $NEUWARE_HOME)" in report["stderr"]


def test_a_vendor_is_added_with_one_file(cpu, hip_sdk):
    shutil.copy(Path(__file__).parents[2] / "docs/examples/vendor.toml", cpu.checkout)
    cpu.append("CMakeLists.txt", f'file(WRITE {cpu.root}/seen "$ENV{{ACME_TARGETS}} ${{ROCM_PATH}}")')
    cpu.configure(preset="vendor.toml", arch="gfx906;gfx90a")
    cpu.env["ACME_HOME"] = str(hip_sdk)
    cpu.rebuild()
    assert (cpu.root / "seen").read_text() == f"gfx906,gfx90a {hip_sdk}"
