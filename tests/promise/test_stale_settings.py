"""Changes to what CMake, generators and the linker read, judged by the installed bytes."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from buildkit.binary import device
from tests.workspace import wait_for

NORM = "csrc/cpu/norm.cpp"


def archs(workspace):
    return device.read(workspace.library()).archs


@pytest.mark.slow
def test_the_arch_follows_the_config_and_the_environment_and_one_that_the_project_drops_fails(hip):
    hip.rebuild()
    hip.configure(arch="gfx906;GFX908")
    assert hip.rebuild(PYTORCH_ROCM_ARCH="gfx90a")["archs"] == ["gfx906", "gfx908"]
    hip.append("CMakeLists.txt", "# reconfigure")
    assert hip.rebuild()["compiled"] == []
    assert archs(hip) == ("gfx906", "gfx908")
    hip.configure(arch=None)
    hip.rebuild(PYTORCH_ROCM_ARCH="gfx90a")
    assert archs(hip) == ("gfx90a",)

    installed = hip.library().read_bytes()
    hip.configure(arch="gfx90a;gfx1030")
    lines = (hip.checkout / "CMakeLists.txt").read_text().splitlines()
    number = next(number for number, line in enumerate(lines, 1) if "set(HIP_SUPPORTED_ARCHS" in line)
    error = hip.rebuild(code=1)["error"]
    assert error["kind"] == "arch"
    assert f"HIP_SUPPORTED_ARCHS at CMakeLists.txt:{number} does not list gfx1030" in error["message"]

    # Now the commands name it, and the binary still lacks it.
    hip.edit("CMakeLists.txt", "gfx906;gfx908", "gfx1030")
    hip.append(
        "CMakeLists.txt",
        "target_compile_options(_rocm_C PRIVATE $<$<COMPILE_LANGUAGE:HIP>:--no-offload-arch=gfx1030>)",
    )
    assert "the binary of _rocm_C holds only gfx90a" in hip.rebuild(code=1)["error"]["message"]
    assert hip.library().read_bytes() == installed


def test_a_variable_that_is_taken_out_leaves_the_cache(cpu):
    cpu.append(
        "CMakeLists.txt", "if(FAST)\n  target_compile_definitions(_C PRIVATE EXTRA=0x5EEDA168)\nendif()"
    )
    cpu.configure(cmake={"FAST": True})
    cpu.rebuild()
    assert 0x68 in cpu.marks()
    cpu.configure(cmake={"FAST": None})
    assert "cache variable FAST (removed)" in cpu.rebuild()["stderr"]
    assert 0x68 not in cpu.marks()


def test_only_variables_that_can_change_the_code_rebuild(cpu):
    cpu.append(
        "CMakeLists.txt",
        'target_compile_definitions(_C PRIVATE "EXTRA=MARK(1$ENV{VLLM_TILE}$ENV{UNLISTED})")',
    )
    cpu.rebuild(UNLISTED="7")
    assert 1 in cpu.marks()
    noise = {"VLLM_LOGGING_LEVEL": "DEBUG", "https_proxy": "http://127.0.0.1:1", "MAX_JOBS": "1"}
    assert cpu.rebuild(**noise, PATH=f"{cpu.root}:{cpu.env['PATH']}")["up_to_date"]
    assert "$VLLM_TILE (added)" in cpu.rebuild(VLLM_TILE="5")["stderr"]
    assert 15 in cpu.marks()
    cpu.configure(pass_env=["UNLISTED"])
    cpu.rebuild(UNLISTED="7")
    assert 17 in cpu.marks()


@pytest.mark.slow
def test_what_cmake_and_its_generator_read_without_saying_so(cpu):
    cpu.write(
        "tools/generate.py",
        "import sys, table\nopen(sys.argv[1], 'w').write(f'#define EXTRA MARK({table.N})\\n')\n",
    )
    cpu.write("tools/table.py", "N = 104\n")
    (cpu.outside / "value.txt").write_text("60")
    cpu.append(NORM, 'extern "C" void more(volatile int* out) { *out = MARK(VALUE); }')
    cpu.append(
        "CMakeLists.txt",
        """
        execute_process(COMMAND ${Python_EXECUTABLE} tools/generate.py csrc/made.h
                        WORKING_DIRECTORY ${CMAKE_SOURCE_DIR})
        file(READ ${OUTSIDE}/value.txt value)
        if(EXISTS ${CMAKE_SOURCE_DIR}/switch)
          set(value 62)
        endif()
        set_source_files_properties(csrc/cpu/norm.cpp PROPERTIES COMPILE_FLAGS "-include made.h -DVALUE=${value}")
        file(GLOB plugins csrc/plugins/*.cpp)
        target_sources(_C PRIVATE ${plugins})
        """,
    )
    cpu.rebuild()
    assert {104, 60} <= cpu.marks() and not (cpu.checkout / "csrc/made.h").exists()
    for change, mark in (
        (lambda: cpu.write("tools/table.py", "N = 105\n"), 105),
        (lambda: (cpu.outside / "value.txt").write_text("61"), 61),
        (lambda: cpu.write("switch", ""), 62),
        (lambda: cpu.write("csrc/plugins/new.cpp", "#include <sdk.h>\nint plugin = MARK(63);\n"), 63),
    ):
        change()
        cpu.rebuild()
        assert mark in cpu.marks()


@pytest.mark.slow
def test_what_a_custom_command_reads_without_saying_so(cpu):
    cpu.write("tools/table.txt", "#define EXTRA MARK(104)\n")
    cpu.write("tools/generate.sh", 'cp -p "$(dirname "$0")/table.txt" made.h\n')
    cpu.append(
        "CMakeLists.txt",
        """
        add_custom_command(OUTPUT made.h COMMAND sh ${CMAKE_SOURCE_DIR}/tools/generate.sh)
        target_sources(_C PRIVATE made.h)
        target_include_directories(_C PRIVATE ${CMAKE_BINARY_DIR})
        """,
    )
    cpu.edit(NORM, '#include "tuning.h"', '#include "tuning.h"\n#include "made.h"')
    cpu.rebuild()
    cpu.edit("tools/table.txt", "104", "105")
    assert cpu.rebuild()["compiled"] == [NORM]
    assert 105 in cpu.marks()

    # A clean build has no made.h once nothing generates it.
    cpu.git("checkout", "CMakeLists.txt")
    cpu.append("CMakeLists.txt", "target_include_directories(_C PRIVATE ${CMAKE_BINARY_DIR})")
    assert "made.h: No such file" in cpu.rebuild(code=1)["error"]["message"]


@pytest.mark.slow
def test_what_the_linker_reads(cpu):
    def archive(folder, mark):
        folder.mkdir(exist_ok=True)
        source = f"int vendor = {0x5EEDA100 + mark};"
        subprocess.run(
            ["g++", "-fPIC", "-xc++", "-c", "-", "-o", "v.o"], input=source, text=True, cwd=folder, check=True
        )
        subprocess.run(["ar", "rcs", "libvendor.a", "v.o"], cwd=folder, check=True)
        os.utime(folder / "libvendor.a", (1e9, 1e9))

    archive(cpu.root / "second", 70)
    cpu.append(NORM, 'extern int vendor;\nextern "C" int use() { return vendor; }')
    cpu.write("exports.txt", "{ global: *; };\n")
    cpu.append(
        "CMakeLists.txt", f"target_link_libraries(_C PRIVATE -L{cpu.root}/first -L{cpu.root}/second -lvendor)"
    )
    cpu.append(
        "CMakeLists.txt",
        "target_link_options(_C PRIVATE -Wl,--version-script=${CMAKE_SOURCE_DIR}/exports.txt)",
    )
    cpu.rebuild()
    for folder, mark in (("second", 71), ("first", 72)):
        archive(cpu.root / folder, mark)
        report = cpu.rebuild()
        assert (report["compiled"], report["linked"]) == ([], True) and mark in cpu.marks()
    cpu.write("exports.txt", "{ global: PyInit*; local: *; };\n")
    cpu.rebuild()
    assert (
        cpu.service("import ctypes, tiny._C as m; print(hasattr(ctypes.CDLL(m.__file__), 'use'))") == "False"
    )


def test_a_second_run_waits_and_the_newer_code_wins(cpu):
    cpu.wrap_compiler(cpu.hold)
    (cpu.root / "hold").touch()
    with cpu.start("rebuild") as first:
        wait_for((cpu.root / "held").exists)
        cpu.edit(NORM, "MARK(3)", "MARK(103)")
        with cpu.start("rebuild", "--json") as second:
            assert second.stderr.readline().startswith("waiting")
            (cpu.root / "hold").unlink()
            first.communicate()
            assert json.loads(second.communicate()[0])["build"] == 2
    assert 103 in cpu.marks()


@pytest.mark.slow
def test_another_ninja_on_the_path_never_touches_the_tree(cpu):
    (cpu.root / "bin").mkdir()
    (cpu.root / "bin/ninja").write_text("#!/bin/sh\nrm -f .ninja_log; exit 1\n")
    (cpu.root / "bin/ninja").chmod(0o755)
    cpu.env["PATH"] = f"{cpu.root}/bin:{cpu.env['PATH']}"
    log = Path(cpu.rebuild()["work_dir"], "build/.ninja_log")
    cpu.edit(NORM, "MARK(3)", "MARK(103)")
    report = cpu.rebuild()
    assert (report["compiled"], report["untouched"]) == ([NORM], ["csrc/module.cpp"])

    # As another Ninja, run there by hand, leaves it.
    log.unlink()
    cpu.edit(NORM, "MARK(103)", "MARK(104)")
    assert cpu.rebuild()["compiled"] == [NORM]
    assert 104 in cpu.marks()


@pytest.mark.slow
def test_audit_passes_a_good_build_and_catches_what_no_input_shows(hip):
    hip.rebuild()
    good = hip.json("audit")["targets"]["_rocm_C"]
    assert (good["status"], good["kernels"]) == ("same", 3) and good["functions"] > 0
    assert good["unconfirmed"] == []

    # A value that reaches the compiler through a shell, from a file that nothing names.
    hidden = hip.root / "hidden"
    hidden.write_text("105")
    hip.append("CMakeLists.txt", f'execute_process(COMMAND sh -c "cat < {hidden}" OUTPUT_VARIABLE hidden)')
    hip.append("CMakeLists.txt", "target_compile_definitions(_rocm_C PRIVATE HIDDEN=${hidden})")
    hip.edit("csrc/rocm/attention.cu", "MARK(2)", "MARK(HIDDEN)")
    assert hip.json("audit", code=1)["error"]["kind"] == "edited"
    hip.rebuild()
    hidden.write_text("106")
    bad = hip.json("audit", code=1)
    (difference,) = bad["targets"]["_rocm_C"]["differences"]
    assert bad["error"]["kind"] == "audit" and "attention_kernel" in difference
    assert bad["differing"] == [], "the accelerator is not at fault"
