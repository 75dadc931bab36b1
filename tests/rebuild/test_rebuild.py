"""The edit loop, through the real command."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.workspace import BUILDKIT, ROOT, contents

GEMM, ATTENTION = "csrc/rocm/gemm.cu", "csrc/rocm/attention.cu"
CMAKE = Path(sys.executable).with_name("cmake")


def test_an_edit_rebuilds_that_file_alone_and_a_third_run_does_nothing(hip):
    before = contents(hip.checkout, times=True)
    first = hip.rebuild()
    assert sorted(first["compiled"]) == ["csrc/module.cpp", ATTENTION, GEMM]
    assert hip.marks() == {1, 2, 10, 20, 30, 40}
    after = contents(hip.checkout, times=True)
    assert {path: file for path, file in after.items() if not path.startswith(".buildkit/")} == before
    assert hip.git("status", "--porcelain") == ""

    hip.edit(GEMM, "MARK(1)", "MARK(101)")
    second = hip.rebuild()
    assert (second["hipified"], second["compiled"], second["cached"]) == ([GEMM], [GEMM], [])
    assert (second["linked"], second["archs"], second["up_to_date"]) == (True, ["gfx90a"], False)
    assert second["build"] == first["build"] + 1
    assert second["installed"] == str(hip.library())
    assert second["sha256"] == hashlib.sha256(hip.library().read_bytes()).hexdigest()
    assert hip.marks() == {101, 2, 10, 20, 30, 40}
    assert "gemm.cu → gemm.hip   (attention.cu untouched)" in second["stderr"]
    assert "1 of 3 changed: gemm_kernel" in second["stderr"]

    third = hip.rebuild()
    assert (third["up_to_date"], third["build"]) == (True, second["build"])
    assert (third["compiled"], third["linked"]) == ([], False)
    assert third.keys() == second.keys()

    shown = hip.json("show", second["build"])
    assert "+  out[0] = MARK(101);" in Path(shown["patch"]).read_text()
    assert "Building HIP object" in Path(shown["log"]).read_text()
    events = [json.loads(line) for line in Path(shown["events"]).read_text().splitlines()]
    assert [event["source"] for event in events if event["event"] == "compile"] == [GEMM]
    stored = shown["targets"]["_rocm_C"]["files"]["_rocm_C.abi3.so"]["stored"]
    assert Path(stored).read_bytes() == hip.library().read_bytes()

    cleaned = hip.rebuild("--clean")
    assert (cleaned["compiled"], len(cleaned["cached"]), cleaned["build"]) == ([], 3, second["build"])
    assert len(hip.rebuild("--force")["compiled"]) == 3


def test_dry_run_and_a_compile_error_change_nothing_in_a_path_with_spaces(workspace, hip_sdk):
    hip = workspace("my project", sdk=hip_sdk)
    assert hip.json("rebuild", "--dry-run")["estimate_s"] is None
    assert not (hip.checkout / ".buildkit").exists()
    hip.rebuild()
    assert hip.json("rebuild", "--dry-run")["up_to_date"]
    hip.edit("csrc/tuning.h", "MARK(10)", "MARK(110)")
    hip.write("tiny/ops.py", "VALUE = 2\n")
    before = contents(hip.installed), contents(hip.checkout)
    plan = hip.json("rebuild", "--dry-run")
    target = plan["targets"]["_rocm_C"]
    assert (target["reasons"], target["compile"], target["configure"]) == (["csrc/tuning.h"], [GEMM], False)
    assert plan["package_files"] == ["ops.py"] and plan["estimate_s"] > 0
    assert "this would take about" in hip.run("rebuild", "--dry-run").stdout
    assert (contents(hip.installed), contents(hip.checkout)) == before

    hip.git("checkout", ".")
    hip.edit("csrc/cuda_compat.h", "MARK(30)", "MARK(130)")
    assert hip.rebuild()["compiled"] == [GEMM]
    assert 130 in hip.marks()

    # An error names the line of the .cu file.
    installed = contents(hip.installed)
    hip.edit(GEMM, "out[2] = TILE;", "out[2] = TILE + typo;")
    line = (hip.checkout / GEMM).read_text().splitlines().index("  out[2] = TILE + typo;") + 1
    failed = hip.rebuild(code=1)
    expected = f"{GEMM}:{line}:19: error: use of undeclared identifier 'typo'"
    assert failed["error"]["kind"] == "compile" and expected in failed["error"]["message"]
    # An error that is seen while its compiler still runs has a label.
    lines = [each.removeprefix("failing   ") for each in failed["stderr"].splitlines()]
    assert lines.index(expected) < lines.index(f"   {line} |   out[2] = TILE + typo;")
    assert "gemm.hip:" not in failed["stderr"]
    assert "gemm.hip:" in Path(failed["log"]).read_text()
    assert contents(hip.installed) == installed


def test_several_targets_and_the_ones_left_behind(hip):
    both = hip.json("rebuild", "_C", "_rocm_C")
    assert both["targets"]["_C"]["archs"] == []
    assert 3 in hip.marks("_C") and 1 in hip.marks("_rocm_C")

    hip.edit("csrc/cpu/norm.cpp", "MARK(3)", "MARK(103)")
    hip.append("README.md", "More words.")
    other = hip.rebuild("_rocm_C")
    assert (other["up_to_date"], other["stale"]) == (True, ["_C"])
    assert "_C is stale" in other["stderr"]
    status = hip.json("status", code=1)
    assert status["targets"]["_C"]["edited"] == ["csrc/cpu/norm.cpp"]
    assert status["targets"]["_rocm_C"]["current"]

    assert hip.json("rebuild", "_C")["targets"]["_C"]["compiled"] == ["csrc/cpu/norm.cpp"]
    assert 103 in hip.marks("_C") and 1 in hip.marks("_rocm_C")
    assert hip.json("status")["ok"]


@pytest.mark.slow
def test_the_last_times_order_the_compiles_and_feed_the_progress_bar(cpu):
    log = cpu.root / "order"
    cpu.wrap_compiler(
        f"""case "$*" in *norm.cpp) echo norm; sleep 1;; *module.cpp) echo module;; esac >>{log}"""
    )
    cpu.rebuild("-j1")
    cpu.rebuild("-j1", "--force")
    assert log.read_text().split() == ["module", "norm", "norm", "module"]

    cpu.edit("csrc/cpu/norm.cpp", "MARK(3)", "MARK(103)")
    on_terminal = f"import pty; pty.spawn({[*BUILDKIT, 'rebuild']!r})"
    screen = cpu.run(command=[sys.executable, "-c", on_terminal], TERM="xterm", LANG="C.UTF-8").stdout
    assert re.search(r"csrc/cpu/norm\.cpp .*━.* of about \d", screen)


@pytest.mark.slow
def test_an_error_is_shown_once_although_it_comes_early_and_from_two_sources(hip):
    for source in (GEMM, "csrc/rocm/attention.cu"):
        hip.append(source, '#include "../broken.h"')
    hip.write("csrc/broken.h", "int broken = typo;\n")
    # The compilers end only once the error is on the screen.
    (launcher := hip.root / "launcher").write_text(f'#!/bin/sh\n"$@" && exit\n{hip.hold}\nexit 1\n')
    launcher.chmod(0o755)
    hip.configure(cmake={"CMAKE_HIP_COMPILER_LAUNCHER": str(launcher)})
    (hip.root / "hold").touch()
    with hip.start("rebuild", "-j4", "--json") as child:
        said = []
        for line in child.stderr:
            said.append(line)
            if line.startswith("failing"):
                (hip.root / "hold").unlink()
        assert "identifier 'typo'" in json.loads(child.stdout.read())["error"]["message"]
    assert [sum(words in line for line in said) for words in ("identifier 'typo'", "int broken")] == [1, 1]


@pytest.mark.parametrize("accelerate", [pytest.param("off", marks=pytest.mark.slow), "exact"])
def test_an_error_is_shown_while_the_compiler_still_runs(workspace, hip_sdk, accelerate):
    hip = workspace(sdk=hip_sdk, accelerate=accelerate)
    os.mkfifo(never := hip.root / "never.h")  # The compiler waits on it for ever.
    hip.edit(GEMM, "  out[2] = TILE;", "#warning this is no error: go on\n  out[2] = TILE + typo;")
    hip.append(GEMM, f'#include "{never}"')
    line = (hip.checkout / GEMM).read_text().splitlines().index("  out[2] = TILE + typo;") + 1
    with hip.start("rebuild") as child:
        deadline = threading.Timer(120, child.terminate)
        deadline.start()
        try:
            shown = next((text for text in child.stderr if text.startswith("failing")), None)
            assert shown == f"failing   {GEMM}:{line}:19: error: use of undeclared identifier 'typo'\n"
            assert child.poll() is None
        finally:
            deadline.cancel()
            child.terminate()


@pytest.mark.slow
def test_the_demo_registers_its_ops_from_the_pinned_file_with_nothing_configured(workspace, hip_sdk):
    demo = workspace(project=ROOT / "scripts/demo-project", package="minivllm")
    (demo.checkout / "buildkit.toml").unlink()
    demo.env |= {"ROCM_PATH": str(hip_sdk), "VIRTUAL_ENV": str(demo.python.parent.parent)}
    unknown = demo.json("rebuild", code=2)["error"]
    assert unknown["kind"] == "arch" and "--arch" in unknown["hint"]

    report = demo.json("rebuild", "--arch", "gfx906")
    assert report["choices"] == {
        "preset": "rocm",
        "sdk_root": str(hip_sdk),
        "arch": "gfx906",
        "python": str(demo.python),
        "package": "minivllm",
    }
    assert "preset rocm" in report["stderr"] and "3 ops registered" in report["stderr"]
    loaded = "import torch, minivllm._rocm_C as m; print(m.__file__, torch.ops._rocm_C.scale.default.name())"
    assert demo.service(loaded) == f"{report['targets']['_rocm_C']['installed']} _rocm_C::scale"

    demo.write("buildkit.toml", 'arch = "gfx906"\n[ops]\n_rocm_C = ["scal"]\n')
    missing = demo.json("rebuild", code=1)["error"]
    assert (missing["kind"], missing["hint"]) == ("ops", "Did you mean 'scale'?")


@pytest.mark.slow
def test_the_projects_own_presets_launcher_and_include_keep_working(cpu):
    launcher, calls = cpu.root / "my launcher", cpu.root / "calls"
    launcher.write_text(f'#!/bin/sh\necho "$@" >> {calls}\nexec "$@"\n')
    launcher.chmod(0o755)
    variables = {"CMAKE_PROJECT_INCLUDE": "${sourceDir}/cmake/extra.cmake"}
    own = {
        "version": 6,
        "configurePresets": [{"name": "mine", "generator": "Ninja", "cacheVariables": variables}],
    }
    cpu.write("CMakePresets.json", json.dumps(own))
    cpu.write(
        "cmake/extra.cmake",
        f'add_compile_definitions(EXTRA=0x5EEDA168)\nset(CMAKE_CXX_COMPILER_LAUNCHER "{launcher}")\n',
    )
    text = 'a "b" ${sourceDir} $env{HOME} \\ #'
    cpu.append("CMakeLists.txt", f'file(WRITE "{cpu.root}/text" "${{TEXT}}")')
    cpu.configure(cmake_preset="mine", cmake={"TEXT": text})
    overlay = Path(cpu.rebuild()["work_dir"]) / "src"
    assert 0x68 in cpu.marks() and "norm.cpp" in calls.read_text()
    assert (cpu.root / "text").read_text() == text
    assert json.loads((cpu.checkout / "CMakePresets.json").read_text()) == own

    def cmake(*arguments):
        return subprocess.run(
            [CMAKE, *arguments], cwd=overlay, check=True, capture_output=True, text=True
        ).stdout

    assert '"mine"' in cmake("--list-presets")
    cmake("--preset", "buildkit")
    cmake("--build", "--preset", "buildkit", "--target", "_C")

    # What is done there by hand does not reach the next build.
    cmake("--preset", "buildkit", "-DCMAKE_CXX_FLAGS=-include absent.h")
    cpu.edit("csrc/tuning.h", "MARK(10)", "MARK(110)")
    cpu.rebuild()
    assert 110 in cpu.marks()


@pytest.mark.slow
def test_clean_keeps_fetched_dependencies_and_ccache_as_a_rule_launcher_hides_no_compile(cpu):
    cpu.edit(
        "CMakeLists.txt",
        "extension(_C",
        "set_property(GLOBAL PROPERTY RULE_LAUNCH_COMPILE ccache)\nextension(_C",
    )
    (cpu.root / "dependency").mkdir()
    (cpu.root / "dependency/extra.h").write_text("#define EXTRA MARK(105)\n")
    archive = shutil.make_archive(cpu.root / "dependency", "gztar", cpu.root / "dependency")
    cpu.append(
        "CMakeLists.txt",
        f"include(FetchContent)\nFetchContent_Declare(dep URL file://{archive})\nFetchContent_MakeAvailable(dep)\n"
        "target_compile_options(_C PRIVATE -include ${dep_SOURCE_DIR}/extra.h)",
    )
    cpu.rebuild()
    os.unlink(archive)
    assert len(cpu.rebuild("--clean")["cached"]) == 2
    assert 105 in cpu.marks()
    assert cpu.json("audit")["ok"]


@pytest.mark.slow
def test_without_ccache_it_builds_and_says_what_is_lost(cpu):
    tools = cpu.root / "bin"
    tools.mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name != "ccache":
            (tools / program.name).symlink_to(program)
    cpu.env["PATH"] = str(tools)
    assert "ccache is not installed" in cpu.rebuild()["stderr"]
    cpu.write("csrc/unrelated.h", "#pragma once\n")
    cpu.edit("csrc/cpu/norm.cpp", "MARK(3)", "MARK(103)")
    assert cpu.rebuild()["compiled"] == ["csrc/cpu/norm.cpp"]
    assert 103 in cpu.marks()


def test_a_project_with_no_components_and_destinations_inside_its_package(cpu):
    cpu.edit("CMakeLists.txt", "DESTINATION tiny COMPONENT ${name}", "DESTINATION .")
    cpu.configure(targets=None)
    assert 'install_prefix = "tiny"' in cpu.rebuild(code=1)["error"]["hint"]
    cpu.configure(install_prefix="tiny")
    assert cpu.rebuild()["installed"] == str(cpu.library())


@pytest.mark.slow
def test_a_library_finds_its_neighbour_through_origin(cpu):
    cpu.write("csrc/helper.cpp", 'extern "C" int helper() { return 7; }\n')
    cpu.append("csrc/cpu/norm.cpp", 'extern "C" int helper();\nextern "C" int use() { return helper(); }')
    cpu.append(
        "CMakeLists.txt",
        "add_library(helper SHARED csrc/helper.cpp)\ninstall(TARGETS helper DESTINATION tiny/lib COMPONENT helper)\n"
        "target_link_libraries(_C PRIVATE helper)\nset_target_properties(_C PROPERTIES INSTALL_RPATH $ORIGIN/lib)",
    )
    assert "libhelper.so: cannot open" in cpu.rebuild(code=1)["error"]["message"]
    cpu.rebuild("helper")
    cpu.rebuild("_C")
    assert cpu.service("import ctypes, tiny._C as m; print(ctypes.CDLL(m.__file__).use())") == "7"
