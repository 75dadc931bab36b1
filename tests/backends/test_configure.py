"""A configure gives what a clean one would, runs when anything that it looked at changes, and no more often."""

import hashlib
import shutil

import pytest

from tests.workspace import repository, script

NORM = "csrc/cpu/norm.cpp"


def extra(mark):
    return f"#define EXTRA MARK({mark})\n"


def as_forecast(workspace, *arguments, **options):
    """Rebuilds, and checks that --dry-run knew whether and why CMake would run, and else what would compile."""
    plan = workspace.json("rebuild", "--dry-run", *arguments, **options)["targets"][workspace.target]
    report = workspace.rebuild(*arguments, **options)
    assert plan["configure"] == ("\nconfigure " in report["stderr"]), report["stderr"]
    if plan["configure"]:
        assert f"({plan['configure_cause']})" in report["stderr"]
    else:
        assert sorted(plan["compile"]) == sorted(report["compiled"] + report["cached"])
    return report | {"cause": plan["configure_cause"]}


def test_what_cmake_writes_only_once_is_written_as_in_a_clean_build(cpu):
    """Sources that are generated only if their folder is missing, and one that is changed in place."""
    for mark, folder in ((60, "${CMAKE_BINARY_DIR}/made"), (70, "${CMAKE_SOURCE_DIR}/csrc/made")):
        cpu.cmake(f"""
            if(NOT EXISTS {folder})
              file(WRITE {folder}/first.cpp "#include <sdk.h>\\nint made{mark} = MARK({mark});")
            endif()
            file(GLOB made {folder}/*.cpp)
            target_sources(_C PRIVATE ${{made}})
            """)
    cpu.cmake('file(APPEND ${CMAKE_SOURCE_DIR}/csrc/tuning.h "int appended = MARK(85);\\n")')
    cpu.rebuild()
    cpu.edit(NORM, "MARK(3)", "MARK(103)")
    assert not as_forecast(cpu)["cause"]
    cpu.cmake("# any edit")
    report = as_forecast(cpu)
    assert {60, 70} <= cpu.marks() and report["compiled"] == report["cached"] == []

    cpu.edit("CMakeLists.txt", "first.cpp", "second.cpp")
    cpu.edit("CMakeLists.txt", "MARK(60)", "MARK(61)")
    cpu.edit("CMakeLists.txt", "MARK(70)", "MARK(71)")
    cpu.cmake('message(FATAL_ERROR "a typo")')
    cpu.rebuild(code=1)
    cpu.edit("CMakeLists.txt", "FATAL_ERROR", "STATUS")
    report = as_forecast(cpu)
    assert {60, 61, 70, 71} & cpu.marks() == {61, 71} and NORM in report["untouched"]

    cpu.edit("csrc/tuning.h", "MARK(10)", "MARK(110)")
    as_forecast(cpu)
    assert {85, 103, 110} <= cpu.marks()


FETCHES = {
    "declared": """
        FetchContent_Declare(dep GIT_REPOSITORY {origin} GIT_TAG v1 {patch})
        FetchContent_MakeAvailable(dep)
        """,
    "direct": """
        cmake_policy(SET CMP0168 NEW)
        FetchContent_Declare(dep GIT_REPOSITORY {origin} {patch} GIT_TAG v1)
        FetchContent_MakeAvailable(dep)
        """,
    "reused if there": """
        if(NOT EXISTS ${{FETCHCONTENT_BASE_DIR}}/dep-src/extra.h)
          FetchContent_Populate(dep SOURCE_DIR ${{FETCHCONTENT_BASE_DIR}}/dep-src
                                GIT_REPOSITORY {origin} GIT_TAG v1 {patch})
        endif()
        """,
    "cloned by hand": """
        if(NOT EXISTS ${{FETCHCONTENT_BASE_DIR}}/dep-src)
          execute_process(COMMAND git clone --branch v1 {origin} ${{FETCHCONTENT_BASE_DIR}}/dep-src)
          execute_process(COMMAND git apply ${{CMAKE_SOURCE_DIR}}/fix.patch COMMAND_ERROR_IS_FATAL ANY
                          WORKING_DIRECTORY ${{FETCHCONTENT_BASE_DIR}}/dep-src)
        endif()
        """,
}
PATCH = "--- a/more.h\n+++ b/more.h\n@@ -1 +1 @@\n-// nothing\n+static volatile int more = 0x5EEDA1{:02x};\n"


@pytest.mark.slow
@pytest.mark.parametrize("form", FETCHES)
def test_a_dependency_follows_its_tag_and_its_patch_with_or_without_network(cpu, form):
    origin = repository(
        cpu.root / "origin", v1={"extra.h": extra(60), "more.h": "// nothing\n"}, v2={"extra.h": extra(61)}
    )
    cpu.write("fix.patch", PATCH.format(70))
    cpu.cmake("include(FetchContent)")
    patch = "PATCH_COMMAND git apply ${CMAKE_SOURCE_DIR}/fix.patch"
    cpu.cmake(FETCHES[form].format(origin=f"file://{origin}", patch=patch))
    cpu.cmake("target_include_directories(_C PRIVATE ${FETCHCONTENT_BASE_DIR}/dep-src)")
    cpu.write(NORM, f'#include "extra.h"\n#include "more.h"\n{(cpu.checkout / NORM).read_text()}')
    cpu.rebuild()
    assert {60, 70} <= cpu.marks()
    cpu.edit("CMakeLists.txt", " v1", " v2")
    cpu.rebuild()
    assert {60, 61, 70} & cpu.marks() == {61, 70}

    shutil.rmtree(origin)
    cpu.write("fix.patch", PATCH.format(71))
    as_forecast(cpu)
    assert {61, 70, 71} & cpu.marks() == {61, 71}
    cpu.write("fix.patch", PATCH.replace("nothing", "something").format(71))
    assert "patch does not apply" in cpu.rebuild(code=1)["error"]["message"]


@pytest.mark.slow
def test_a_dependency_on_a_branch_moves_with_it_and_audit_fetches_for_itself(cpu):
    origin = repository(cpu.root / "origin", v1={"extra.h": extra(60)})
    cpu.cmake(f"""
        include(FetchContent)
        FetchContent_Declare(dep GIT_REPOSITORY file://{origin} GIT_TAG main)
        FetchContent_MakeAvailable(dep)
        target_compile_options(_C PRIVATE -include ${{dep_SOURCE_DIR}}/extra.h)
        """)
    cpu.rebuild()
    repository(origin, v2={"extra.h": extra(61)})
    assert cpu.json("audit", code=1)["targets"]["_C"]["status"] == "differs"
    cpu.cmake("# any edit")
    cpu.rebuild()
    assert 61 in cpu.marks()

    shutil.rmtree(origin)
    assert "cannot be reached" in cpu.rebuild("--clean")["warnings"][0]
    assert "could not be fetched afresh" in cpu.json("audit", "--strict", code=1)["error"]["message"]
    cpu.configure(cmake={"FETCHCONTENT_FULLY_DISCONNECTED": True})
    cpu.rebuild()
    assert 61 in cpu.marks()


def test_a_file_that_cmake_downloads_is_there_without_network(cpu):
    (source := cpu.root / "extra.h").write_text(extra(60))
    digest = hashlib.sha256(source.read_bytes()).hexdigest()
    cpu.cmake(f"""
        file(DOWNLOAD file://{source} ${{CMAKE_BINARY_DIR}}/got/extra.h EXPECTED_HASH SHA256={digest})
        target_compile_options(_C PRIVATE -include ${{CMAKE_BINARY_DIR}}/got/extra.h)
        """)
    cpu.rebuild()
    source.unlink()
    cpu.cmake("# any edit")
    assert "using the last copy" in cpu.rebuild()["warnings"][0] and 60 in cpu.marks()


@pytest.mark.slow
def test_lookups_that_start_or_stop_succeeding(cpu, in_memory):
    prefix = cpu.root / "prefix"
    (prefix / "lib").mkdir(parents=True)
    cpu.cmake(f"""
        find_path(found_0 sub/a.h PATHS {prefix}/include)
        find_library(found_1 vendor PATHS {prefix}/lib)
        find_program(found_2 vendor-tool PATHS ${{CMAKE_SOURCE_DIR}}/tools)
        find_package(Vendor QUIET PATHS {prefix})
        set(found_3 ${{Vendor_FOUND}})
        if(IS_DIRECTORY {prefix}/plugins)
          set(found_4 ON)
        endif()
        file(GLOB_RECURSE found_5 csrc/*.table)
        set(CMAKE_MODULE_PATH ${{CMAKE_SOURCE_DIR}}/cmake)
        include(Local OPTIONAL RESULT_VARIABLE found_6)
        set(count 100)
        if(EXISTS {in_memory}/version)
          file(READ {in_memory}/version count)
        endif()
        foreach(n RANGE 6)
          if(found_${{n}})
            math(EXPR count "${{count}} + 1")
          endif()
        endforeach()
        set_source_files_properties({NORM} PROPERTIES COMPILE_DEFINITIONS "EXTRA=MARK(${{count}})")
        """)
    cpu.rebuild()
    outside = ["include/sub/a.h", "lib/libvendor.a", "lib/cmake/vendor-1/VendorConfig.cmake", "plugins/any"]
    inside = ["tools/vendor-tool", "csrc/new/deep/x.table", "cmake/Local.cmake"]
    appearing = [*(prefix / path for path in outside), *(cpu.checkout / path for path in inside)]
    for count, path in enumerate(appearing, 101):
        script(path, "")
        cpu.rebuild()
        assert count in cpu.marks(), path
    for count, path in ((106, prefix / "plugins"), (105, prefix / "include")):
        shutil.rmtree(path)
        cpu.rebuild()
        assert count in cpu.marks(), path
    for start in (61, 62):  # What lies in /dev/shm is an input too.
        (in_memory / "version").write_text(str(start))
        cpu.rebuild()
        assert start + 5 in cpu.marks()


def test_what_an_install_script_reads(cpu):
    cpu.write("table.txt", "first")
    cpu.write("finish.cmake", 'file(READ ${CMAKE_CURRENT_LIST_DIR}/table.txt text)\nset(name "a")\n')
    cpu.append(
        "finish.cmake", 'file(WRITE "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/tiny/${name}.txt" "${text}")'
    )
    cpu.cmake("install(SCRIPT finish.cmake COMPONENT _C)")
    cpu.rebuild()
    cpu.edit("finish.cmake", '"a"', '"b"')
    cpu.rebuild()
    cpu.write("table.txt", "second")
    cpu.rebuild()
    assert {path.name: path.read_text() for path in cpu.installed.glob("*.txt")} == {"b.txt": "second"}


def test_git_gives_the_checkouts_answers_and_they_are_inputs(cpu):
    cpu.cmake("""
        find_package(Git)
        execute_process(COMMAND git rev-parse HEAD OUTPUT_VARIABLE head OUTPUT_STRIP_TRAILING_WHITESPACE)
        execute_process(COMMAND ${GIT_EXECUTABLE} describe --tags --abbrev=0 --dirty OUTPUT_VARIABLE name
                        WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}/csrc OUTPUT_STRIP_TRAILING_WHITESPACE)
        file(WRITE ${CMAKE_BINARY_DIR}/stamp.txt "${head} ${name}")
        install(FILES ${CMAKE_BINARY_DIR}/stamp.txt DESTINATION tiny COMPONENT _C)
        """)
    for change, name in (
        (lambda: None, "v1.0-dirty"),
        (cpu.commit, "v1.0"),
        (lambda: cpu.write("README.md", ""), "v1.0-dirty"),
    ):
        change()
        as_forecast(cpu)
        assert (cpu.installed / "stamp.txt").read_text() == f"{cpu.git('rev-parse', 'HEAD').strip()} {name}"
        assert cpu.rebuild()["up_to_date"]
    cpu.edit(NORM, "MARK(3)", "MARK(103)")
    assert not as_forecast(cpu)["cause"]

    cpu.cmake("if(EXISTS ${CMAKE_SOURCE_DIR}/.git)\nendif()\nexecute_process(COMMAND git stash)")
    warnings = " ".join(cpu.rebuild()["warnings"])
    assert "looks for .git" in warnings and "`git stash`" in warnings and not cpu.git("stash", "list")


def test_a_kernel_edit_never_configures(cpu):
    script(
        cpu.root / "bin/git",
        f'case "$*" in *update-index*) sleep 0.3;; esac; exec {shutil.which("git")} "$@"',
    )
    cpu.env["PATH"] = f"{cpu.root}/bin:{cpu.env['PATH']}"
    cpu.rebuild()
    cpu.edit(NORM, "MARK(3)", "MARK(103)")
    cpu.cmake(f"if(EXISTS ${{CMAKE_SOURCE_DIR}}/{NORM})\n  execute_process(COMMAND sleep 1)\nendif()")
    assert as_forecast(cpu)["cause"] == "changed: CMakeLists.txt"
    cpu.edit(NORM, "MARK(103)", "MARK(104)")
    shutil.copy(cpu.checkout / NORM, cpu.checkout / "csrc/cpu/norm_old.cpp")
    report = as_forecast(cpu)
    assert (report["cause"], report["compiled"]) == ("", [NORM])

    cpu.edit("csrc/tuning.h", "MARK(10)", "MARK(110)")
    explained = cpu.run("--debug", "rebuild").stderr
    assert " csrc/tuning.h was " in explained and "src/csrc/tuning.h has changed" in explained
    (cpu.checkout / ".buildkit/builds/1/record.json").write_text("{")
    assert "JSONDecodeError at base/documents.py" in cpu.run("history", BUILDKIT_DEBUG="1").stderr


def test_a_generators_undeclared_files_go_with_it_and_survive_a_configure(cpu):
    cpu.write("generate.sh", f"echo run >> {cpu.root}/runs; touch made.h; mkdir -p side\n")
    cpu.append("generate.sh", f"[ -e side/extra.h ] || echo '{extra(60)}' > side/extra.h")
    cpu.cmake("""
        add_custom_command(OUTPUT made.h COMMAND sh ${CMAKE_SOURCE_DIR}/generate.sh)
        target_sources(_C PRIVATE made.h)
        target_compile_options(_C PRIVATE -include ${CMAKE_BINARY_DIR}/side/extra.h)
        """)
    cpu.rebuild()
    cpu.cmake("# any edit")
    assert as_forecast(cpu)["compiled"] == [] and (cpu.root / "runs").read_text() == "run\n"
    cpu.edit("generate.sh", "MARK(60)", "MARK(61)")
    as_forecast(cpu)
    assert 61 in cpu.marks()


def test_a_byproduct_that_the_checkout_has_and_its_command_leaves_alone(cpu):
    """As a source archive has its version file, for want of git."""
    cpu.write("csrc/version.cpp", "#include <sdk.h>\nint version = MARK(60);\n")
    cpu.cmake("""
        add_custom_target(version COMMAND true BYPRODUCTS ${CMAKE_SOURCE_DIR}/csrc/version.cpp)
        target_sources(_C PRIVATE csrc/version.cpp)
        """)
    cpu.rebuild()
    assert 60 in cpu.marks()


@pytest.mark.slow
def test_a_file_that_the_assembler_embeds(hip):
    """One is declared, as its directive is disguised. The other is found from the source."""
    for source, directive, blob in (("attention", '.inc" "bin', "KNOWN"), ("gemm", ".incbin", "FOUND")):
        path = f"csrc/rocm/{source}.cu"
        hip.append(path, f'#define EMBED(name) asm(".section .rodata\\n{directive} \\"" name "\\"\\n.text")')
        hip.append(path, f"#ifndef __HIP_DEVICE_COMPILE__\nEMBED({blob});\n#endif")
        hip.cmake(f'target_compile_definitions(_rocm_C PRIVATE {blob}="${{CMAKE_SOURCE_DIR}}/{blob}.dat")')
    hip.cmake(
        "set_source_files_properties(${KERNELS} PROPERTIES OBJECT_DEPENDS ${CMAKE_SOURCE_DIR}/KNOWN.dat)"
    )
    for known, found in ((60, 70), (60, 71), (61, 71)):
        for blob, mark in (("KNOWN", known), ("FOUND", found)):
            (hip.checkout / f"{blob}.dat").write_bytes((0x5EEDA100 + mark).to_bytes(4, "little"))
        hip.rebuild()
        assert {60, 61, 70, 71} & hip.marks() == {known, found}
    assert hip.rebuild()["up_to_date"]
