"""The work dir is buildkit's own, and is repaired unasked. A fault in the store costs no finished work."""

import os
import shutil
from pathlib import Path

import pytest

from tests.workspace import as_ordinary_user, contents, script

NORM = "csrc/cpu/norm.cpp"


def overwrite(path, content=b""):
    """As a power cut does: the time stays."""
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.slow
def test_each_kind_of_file_in_the_work_dir(cpu):
    (cpu.root / "dependency").mkdir()
    (cpu.root / "dependency/fetched.h").write_text("static volatile int fetched = 0x5EEDA13E;\n")
    archive = shutil.make_archive(cpu.root / "dependency", "gztar", cpu.root / "dependency")
    cpu.write("table.txt", "static volatile int made = 0x5EEDA13D;\n")
    cpu.cmake(f"""
        file(WRITE ${{CMAKE_BINARY_DIR}}/configured.h "#define EXTRA MARK(60)")
        add_custom_command(OUTPUT made.h COMMAND cp ${{CMAKE_SOURCE_DIR}}/table.txt made.h)
        include(FetchContent)
        FetchContent_Declare(dep URL file://{archive})
        FetchContent_MakeAvailable(dep)
        target_sources(_C PRIVATE made.h)
        target_include_directories(_C PRIVATE ${{CMAKE_BINARY_DIR}} ${{dep_SOURCE_DIR}})
        """)
    includes = "".join(f'#include "{name}.h"\n' for name in ("configured", "made", "fetched"))
    cpu.write(NORM, includes + (cpu.checkout / NORM).read_text())
    work, last = Path(cpu.rebuild()["work_dir"]), 3
    for mark, patterns in enumerate(
        [
            ["build/configured.h", "build/compile_commands.json", "fetched/*/files/fetched.h"],
            ["deps/dep-src/fetched.h", "build/buildkit-ninja"],
            ["build/made.h", "src/csrc/tuning.h", "build/.ninja_log", "build/.ninja_deps", "tools/bin/git"],
            ["build/buildkit.written", "build/buildkit.ninja", "tools/hook.cmake"],
        ],
        100,
    ):
        for pattern in patterns:
            (path,) = work.glob(pattern)
            overwrite(path, b" " * path.stat().st_size if path.suffix == ".h" else b"# ninja log v99\n")
        cpu.edit(NORM, f"MARK({last})", f"MARK({(last := mark)})")
        cpu.rebuild()
        assert cpu.marks() == {mark, 10, 40, 60, 61, 62}, patterns

    # A new header makes a build that has nothing to compile, or to link.
    overwrite(work / "build/_C.abi3.so")
    cpu.write("csrc/unused.h", "")
    assert cpu.rebuild()["linked"] and last in cpu.marks()


def test_a_store_that_cannot_be_written_stops_the_install_before_it_begins(cpu):
    cpu.rebuild("--name", "best")
    before = contents(cpu.installed)
    cpu.write("tiny/ops.py", "VALUE = 2\n")
    (pins := cpu.checkout / ".buildkit/pins").chmod(0o555)
    assert cpu.rebuild("--name", "best", command=as_ordinary_user(), code=2)["error"]["kind"] == "permission"
    pins.chmod(0o755)
    assert contents(cpu.installed) == before and cpu.json("show", "best")["id"] == 1


def test_gc_never_removes_the_build_of_a_damaged_name(cpu):
    cpu.rebuild("--name", "best", "--no-install")
    cpu.write("tiny/ops.py", "VALUE = 2\n")
    cpu.rebuild()
    overwrite(cpu.checkout / ".buildkit/names/best.json")
    for _ in range(2):
        report = cpu.json("gc", "--keep", "0")
        assert report["removed"] == [] and "best.json" in report["stderr"]
    (cpu.checkout / ".buildkit/names/best.json.damaged").unlink()
    assert cpu.json("gc", "--keep", "0")["removed"] == [1]


def test_a_build_outlives_a_failure_to_make_its_patch(cpu):
    script(
        cpu.root / "bin/git", f'case "$*" in *update-index*) exit 1;; esac; exec {shutil.which("git")} "$@"'
    )
    cpu.edit(NORM, "MARK(3)", "MARK(103)")
    report = cpu.rebuild(PATH=f"{cpu.root}/bin:{cpu.env['PATH']}")
    assert 103 in cpu.marks() and "build 1 has no source patch" in report["warnings"][0]
