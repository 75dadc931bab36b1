"""The overlay and the baseline mean what the user's git means."""

import os

import pytest

from tests.workspace import as_ordinary_user, contents

NORM = "csrc/cpu/norm.cpp"
GLOB = "file(GLOB_RECURSE more csrc/tuned/*.cpp)\ntarget_sources(_C PRIVATE ${more})"


def source(mark):
    return f"#include <sdk.h>\nint value_{mark} = MARK({mark});\n"


def test_tracked_files_count_in_a_folder_that_looks_generated_and_names_need_not_be_utf_8(cpu):
    for path, mark in (("a.cpp", 60), (".cache/b.cpp", 61), ("env/bin/c.cpp", 62)):
        cpu.write(f"csrc/tuned/{path}", source(mark))
    cpu.cmake(GLOB)
    cpu.commit()
    for stray in ("CMakeCache.txt", "CMakeFiles/x", "env/pyvenv.cfg"):
        cpu.write(f"csrc/tuned/{stray}", "")
    cpu.write("csrc/tuned/untracked.cpp", source(63))
    cpu.rebuild()
    assert {60, 61, 62, 63} <= cpu.marks()

    name = os.fsdecode("测试".encode("gbk"))
    cpu.write(f"csrc/{name}.cu", "")
    cpu.write(f"tiny/{name}.json", "{}")
    cpu.write(f"csrc/{name}.h", "#define EXTRA MARK(64)\n")
    norm = cpu.checkout / NORM
    norm.write_bytes(os.fsencode(f'#include "{name}.h"\n') + norm.read_bytes())
    cpu.rebuild()
    assert 64 in cpu.marks() and f"{name}.json" in contents(cpu.installed)
    for command in ("status", "history", "verify", "restore"):
        cpu.run(command)


def test_an_ignored_file_is_copied_once_the_build_looks_for_it(cpu):
    cpu.append(".gitignore", "*.dat\n*.log\n/.deps")
    cpu.write("csrc/run.log", "never asked for")
    cpu.write("csrc/table.dat", "int included = MARK(60);\n")
    cpu.append(NORM, '#include "table.dat"\n#if __has_include("later.dat")\n#include "later.dat"\n#endif')
    cpu.cmake("""
        if(EXISTS ${CMAKE_SOURCE_DIR}/.deps/vendor/version.txt)
          file(READ .deps/vendor/version.txt version)
          target_compile_definitions(_C PRIVATE "EXTRA=MARK(${version})")
        endif()
        """)
    report = cpu.rebuild()
    assert 60 in cpu.marks() and not os.path.exists(f"{report['work_dir']}/src/csrc/run.log")
    for path, text, mark in (
        (".deps/vendor/version.txt", "61", 61),
        (".deps/vendor/version.txt", "62", 62),
        ("csrc/later.dat", "int later = MARK(63);\n", 63),
    ):
        assert cpu.rebuild()["up_to_date"]
        cpu.write(path, text)
        cpu.rebuild()
        assert mark in cpu.marks()


@pytest.mark.slow
def test_an_ignored_file_that_a_script_tests_for(cpu):
    cpu.append(".gitignore", "*.flag")
    cpu.cmake("""
        execute_process(COMMAND sh -c "test -e fast.flag && printf 61 || printf 60" OUTPUT_VARIABLE value
                        WORKING_DIRECTORY ${CMAKE_SOURCE_DIR})
        target_compile_definitions(_C PRIVATE "EXTRA=MARK(${value})")
        """)
    cpu.rebuild()
    cpu.write("fast.flag", "")
    cpu.rebuild()
    assert 61 in cpu.marks()

    # A name that is put together as it runs shows nowhere, so it takes a build that has all files.
    cpu.write("faster.flag", "")
    cpu.edit("CMakeLists.txt", "fast.flag", "faster$(echo .)flag")
    cpu.rebuild()
    assert cpu.json("audit", code=1)["targets"]["_C"]["status"] == "differs"


def test_a_sparse_checkout_deletes_nothing(cpu):
    cpu.write("tiny/other/module.py", "VALUE = 1\n")
    cpu.commit()
    cpu.git("sparse-checkout", "set", "csrc", "cmake", "tiny/unused")
    assert not (cpu.checkout / "tiny/layers").exists() and not cpu.git("status", "--porcelain")
    cpu.write("tiny/ops.py", "VALUE = 2\n")
    report = cpu.rebuild()
    assert report["package_files"] == ["ops.py"] and (cpu.installed / "layers/linear.py").exists()
    assert (
        "tiny/other/module.py differs from v1.0, but is outside the sparse checkout" in report["warnings"][0]
    )
    assert "linear.py" not in (cpu.checkout / ".buildkit/builds/1/source.patch").read_text()


@pytest.mark.parametrize("rule", ["attributes", "autocrlf"])
def test_line_endings_that_git_converts_are_no_patch(cpu, rule):
    """The wheel has two files as git checks them out, and two as it stores them. One of each is edited."""
    converted, stored = ["tiny/crlf_edited.py", "tiny/crlf_kept.py"], ["tiny/ops.py", "tiny/layers/linear.py"]
    for path in converted:
        cpu.write(path, "VALUE = 1\n")
    cpu.commit()
    cpu.git("tag", "-f", "v1.0")
    if rule == "attributes":
        cpu.write(".gitattributes", "*.py text eol=crlf\n")
        cpu.commit()
    else:
        cpu.git("config", "core.autocrlf", "true")
    for path in converted + stored:
        (cpu.checkout / path).unlink()
        cpu.git("checkout", path)
        text = (cpu.checkout / path).read_bytes()
        assert b"\r\n" in text
        if path in converted:
            (cpu.root / "wheel" / path).write_bytes(text)
    cpu.install_wheel()
    for path in (converted[0], stored[0]):
        cpu.write(path, "VALUE = 2\r\n")
    report = cpu.rebuild()
    assert (sorted(report["package_files"]), report["warnings"]) == (["crlf_edited.py", "ops.py"], [])


def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(cpu):
    cpu.write("results/a.txt", "")
    (cpu.checkout / "results").chmod(0)
    assert "results/ cannot be listed" in cpu.rebuild(command=as_ordinary_user())["warnings"][0]
    for mode in (0, 0o444):
        (cpu.checkout / "tiny/layers").chmod(mode)
        assert (
            "tiny/layers cannot be listed"
            in cpu.rebuild(command=as_ordinary_user(), code=2)["error"]["message"]
        )
    assert (cpu.installed / "layers/linear.py").exists()
    (cpu.checkout / "tiny/layers").chmod(0o755)

    cpu.git("rm", "-r", "--cached", "--", "*/*")  # All that git tracks is now at the top.
    assert "results/ cannot be listed" in str(cpu.rebuild(command=as_ordinary_user())["warnings"])
    (cpu.checkout / "results").chmod(0o755)


def test_a_tracked_link_and_its_file_are_both_installed_from_a_checkout_with_a_variable_in_its_name(cpu):
    (cpu.checkout / "tiny/alias.py").symlink_to("ops.py")
    cpu.commit()
    cpu.git("tag", "-f", "v1.0")
    (cpu.root / "wheel/tiny/alias.py").write_text((cpu.checkout / "tiny/ops.py").read_text())
    cpu.install_wheel()
    other = cpu.copy("checkout", "my $HOME copy")
    first = other.rebuild()
    assert not first["package_files"] and not first["warnings"]
    other.append("tiny/ops.py", "EDITED = 1")
    report = other.rebuild()
    assert sorted(report["package_files"]) == ["alias.py", "ops.py"] and not report["warnings"]
    assert other.service("import tiny.alias, tiny.ops; print(tiny.alias.EDITED + tiny.ops.EDITED)") == "2"
    assert "+EDITED" in (other.checkout / ".buildkit/builds/2/source.patch").read_text()
