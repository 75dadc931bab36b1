"""Compilers that list less than they read, and upgrades of buildkit itself."""

import shutil

import pytest

from tests.workspace import ROOT, script

GEMM = "csrc/rocm/gemm.cu"


@pytest.mark.slow
def test_a_device_only_header_under_clang_22(hip):
    hip.configure(
        cmake={"CMAKE_HIP_COMPILER": "clang++-22", "CMAKE_HIP_FLAGS": "-nogpuinc -mcode-object-version=5"}
    )
    hip.rebuild()
    hip.edit("csrc/device_only.h", "MARK(20)", "MARK(120)")
    report = hip.rebuild()
    assert report["compiled"] == [GEMM] and "note " not in report["stderr"]
    assert 120 in hip.marks() and 20 not in hip.marks()


@pytest.mark.slow
def test_a_compiler_that_cannot_show_its_inputs_is_never_skipped(hip, hip_sdk):
    body = f'case "$*" in *"-###"*) exit 1;; esac\nexec {hip_sdk}/lib/llvm/bin/clang++ "$@"'
    script(hip.root / "clang++", body)
    hip.configure(cmake={"CMAKE_HIP_COMPILER": str(hip.root / "clang++")})
    assert "does not list a header that only a device pass reads" in hip.rebuild()["stderr"]
    hip.edit("csrc/device_only.h", "MARK(20)", "MARK(120)")
    report = hip.rebuild()
    assert GEMM in report["compiled"] and "csrc/module.cpp" in report["untouched"]
    assert "failed the self-test of its depfile" in report["stderr"] and not report["superseded"]
    assert 120 in hip.marks() and 20 not in hip.marks()
    assert hip.json("verify", code=None)["gates"][1]["status"] == "unproven"


def test_an_upgrade_that_changes_how_inputs_are_recorded_builds_again(cpu):
    package = shutil.copytree(ROOT / "buildkit", cpu.root / "release/buildkit")
    cpu.env["PYTHONPATH"] = str(package.parent)
    first = cpu.rebuild()
    assert cpu.rebuild()["up_to_date"]

    def upgrade(path):
        with (package / path).open("a") as source:
            source.write("# A later release.\n")

    upgrade("cli/output.py")
    assert cpu.rebuild()["up_to_date"]
    upgrade("shim/recording.py")
    second = cpu.rebuild()
    assert "buildkit's version" in second["stderr"]
    assert (second["compiled"], second["cached"]) == (first["compiled"], [])
    assert cpu.json("use", first["build"])["build"] == first["build"] != second["build"]
