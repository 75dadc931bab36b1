"""What reaches the service's environment, and how it is taken out again."""

import os
import shutil
import subprocess
import sysconfig
import zipfile
from pathlib import Path

import pytest

from buildkit.base import elf
from tests.workspace import contents

NORM = "csrc/cpu/norm.cpp"


def sources(folder):
    return {path: data for path, (data, *_) in contents(folder).items() if not path.endswith((".pyc", ".so"))}


def test_the_whole_change_is_installed_and_restore_undoes_it_byte_for_byte(cpu):
    (cpu.root / "wheel/tiny/_version.py").write_text("# only the wheel has this\n")
    (cpu.root / "wheel/tiny/_C.abi3.so").write_text("the wheel's own")
    cpu.install_wheel()
    before = contents(cpu.site, times=True)
    cpu.write("tiny/ops.py", "VALUE = 2\n")
    cpu.commit()
    cpu.git("mv", "tiny/layers", "tiny/blocks")
    cpu.write("tiny/blocks/config.json", '{"tile": 128}\n')
    cpu.write("tiny/new/deep.py", "DEEP = 1\n")
    cpu.rebuild()
    assert sources(cpu.installed) == sources(cpu.checkout / "tiny") | {
        "_version.py": b"# only the wheel has this\n"
    }
    assert list(cpu.installed.glob("new/__pycache__/deep.*.pyc")) and not (cpu.installed / "layers").exists()
    assert cpu.service("import tiny.ops; print(tiny.ops.VALUE)") == "2"

    patch = cpu.json("show", "1")["patch"]
    expected = sources(cpu.checkout / "tiny")
    cpu.git("reset", "--hard", "v1.0")
    cpu.git("clean", "-fd")
    report = cpu.rebuild()
    assert (report["package_files"], report["linked"]) == ([], False) and "configure" not in report["stderr"]
    assert sources(cpu.installed) == sources(cpu.root / "wheel/tiny")
    cpu.git("apply", patch)
    assert sources(cpu.checkout / "tiny") == expected
    assert cpu.rebuild()["build"] == 1

    cpu.run("restore")
    assert contents(cpu.site, times=True) == before
    assert not (cpu.installed / "new").exists()
    assert cpu.json("restore")["restored"] == []


def test_nothing_is_installed_from_a_build_that_failed_in_any_step(cpu):
    cpu.rebuild()
    before = contents(cpu.site)
    cpu.write("tiny/ops.py", "VALUE = 2\n")
    for path, text, kind, words in (
        ("tiny/layers/linear.py", "def broken(:", "syntax", "tiny/layers/linear.py:2: SyntaxError"),
        (NORM, "int broken(", "compile", f"{NORM}:15:"),
        (NORM, "void missing(int);\nvoid call() { missing(1); }", "import", "which is missing(int)"),
        (NORM, "int crash = (__builtin_abort(), 0);", "import", "killed by signal 6"),
        (NORM, "static int dies = (__builtin_trap(), 0);", "import", "SIGILL"),
        ("CMakeLists.txt", "broken()", "configure", 'Unknown CMake command "broken"'),
    ):
        cpu.append(path, text)
        error = cpu.rebuild(code=1)["error"]
        assert error["kind"] == kind and words in error["message"]
        assert words != "SIGILL" or "-march=native" in error["hint"]
        assert contents(cpu.site) == before
        cpu.git("checkout", path)


def test_a_mistyped_target_one_that_installs_nothing_and_one_with_no_library(cpu):
    cpu.write("data/table.json", "1")
    cpu.append("CMakeLists.txt", "install(DIRECTORY data/ DESTINATION tiny/data COMPONENT data)")
    cpu.append("CMakeLists.txt", 'install(CODE "" COMPONENT empty)')
    assert cpu.rebuild("_CC", code=2)["error"]["hint"] == "Did you mean '_C'?"
    assert cpu.rebuild("empty", code=1)["error"]["message"] == "empty installs no file"
    cpu.rebuild("data")
    cpu.write("data/table.json", "2")
    cpu.write("data/more.json", "3")
    cpu.rebuild("data")
    assert sources(cpu.installed / "data") == {"table.json": b"2", "more.json": b"3"}


@pytest.mark.slow
def test_the_staged_file_is_pinned_although_install_rewrote_its_runpath(cpu):
    cpu.append("CMakeLists.txt", "set_target_properties(_C PROPERTIES BUILD_RPATH /while/building)")
    built = Path(cpu.rebuild()["work_dir"], "build/_C.abi3.so")
    assert built.read_bytes() != cpu.library().read_bytes()
    assert elf.code_digest(built) == elf.code_digest(cpu.library())
    assert cpu.json("status")["ok"]

    shutil.copy(cpu.library(), cpu.root / "_C.abi3.so")
    cpu.append("CMakeLists.txt", f"install(FILES {cpu.root}/_C.abi3.so DESTINATION tiny COMPONENT _C)")
    os.utime(cpu.root / "_C.abi3.so", (1e9, 1e9))
    cpu.edit(NORM, "MARK(3)", "MARK(103)")
    assert "is not the one that was built" in cpu.rebuild(code=1)["error"]["message"]


def test_a_process_that_has_the_library_mapped_lives_on(cpu):
    cpu.rebuild()
    code = "import ctypes, tiny._C as m; f = ctypes.CDLL(m.__file__).norm; out = (ctypes.c_int * 8)()\n"
    code += "while True: f(out); input(f'{out[0] & 255}\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([cpu.python, "-c", code], cwd="/", **pipes) as service:
        assert service.stdout.readline() == "3\n"
        inode = cpu.library().stat().st_ino
        cpu.rebuild("--force")
        assert cpu.library().stat().st_ino == inode
        cpu.edit(NORM, "MARK(3)", "MARK(103)")
        assert f"pid {service.pid}" in cpu.rebuild()["stderr"]
        assert f"pid {service.pid}" in cpu.rebuild()["stderr"]
        assert service.communicate("\n")[0] == "3\n"


def test_two_versions_of_a_python_file_with_one_size_and_time_and_one_that_was_copied_by_hand(cpu):
    cpu.write("tiny/ops.py", "VALUE = 2\n")
    shutil.copy(cpu.checkout / "tiny/ops.py", cpu.installed)
    cpu.rebuild()
    for level in ("-B", "-O"):
        subprocess.run([cpu.python, level, "-c", "import tiny.ops"], cwd="/", env={}, check=True)
    first = (cpu.installed / "ops.py").stat()
    cpu.write("tiny/ops.py", "VALUE = 3\n")
    cpu.rebuild()
    os.utime(cpu.installed / "ops.py", ns=(first.st_atime_ns, first.st_mtime_ns))
    for level in ("-B", "-O"):
        command = [cpu.python, level, "-c", "import tiny.ops as m; print(m.VALUE)"]
        assert subprocess.check_output(command, cwd="/") == b"3\n"

    # The copy does not pass for the original when the edit is undone.
    cpu.git("checkout", "tiny")
    cpu.rebuild()
    assert (cpu.installed / "ops.py").read_text() == "VALUE = 1\n"
    assert cpu.rebuild()["up_to_date"]


@pytest.mark.slow
def test_after_pip_reinstalls_the_wheel_rebuild_puts_the_build_back_and_restore_that_wheel(cpu):
    def pip_install(library):
        wheel = cpu.root / "tiny-1.0-py3-none-any.whl"
        with zipfile.ZipFile(wheel, "w") as archive:
            for path, data in (sources(cpu.root / "wheel") | {"tiny/_C.abi3.so": library}).items():
                archive.writestr(path, data)
            archive.writestr(
                "tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n"
            )
            archive.writestr(
                "tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            )
            archive.writestr("tiny-1.0.dist-info/RECORD", "")
        # With dependencies, pip reads the metadata of all of the tests' packages.
        options = ["--no-index", "--no-deps", "--disable-pip-version-check", "--force-reinstall"]
        subprocess.run([cpu.python, "-m", "pip", "install", *options, wheel], check=True, capture_output=True)
        return contents(cpu.installed)

    pip_install(b"first wheel")
    cpu.write("tiny/ops.py", "VALUE = 2\n")
    (cpu.checkout / "tiny/layers/linear.py").unlink()
    cpu.rebuild()
    assert cpu.rebuild()["up_to_date"]
    as_left = pip_install(b"second wheel")
    assert "no longer installed as pinned" in cpu.json("status", code=1)["error"]["message"]
    report = cpu.rebuild()
    assert (report["build"], report["linked"], report["up_to_date"]) == (1, False, False)
    assert report["repaired"]
    assert 3 in cpu.marks() and sources(cpu.installed) == sources(cpu.checkout / "tiny")
    cpu.run("restore")
    assert contents(cpu.installed) == as_left


def test_a_new_container_installs_the_stored_build_without_cmake(cpu):
    cpu.append("CMakeLists.txt", "extension(_moe_C)")
    cpu.write("tiny/ops.py", "VALUE = 2\n")
    first = cpu.rebuild("_C", "_moe_C")
    cpu.new_environment()
    shutil.rmtree(cpu.work)
    shutil.rmtree(cpu.root / "ccache")
    report = cpu.rebuild()
    assert (report["build"], report["sha256"]) == (first["build"], first["sha256"])
    assert not Path(report["work_dir"]).exists()
    assert cpu.service("import tiny._C, tiny._moe_C, tiny.ops; print(tiny.ops.VALUE)") == "2"


def test_a_file_that_would_win_the_import_is_named_and_never_deleted_silently(cpu):
    cpu.rebuild()
    shadow = cpu.installed / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
    shadow.write_text("an older build")
    for command in ("rebuild", "status"):
        assert shadow.name in cpu.json(command, code=1)["error"]["message"]
    assert shadow.name in cpu.rebuild("--overwrite")["stderr"]
    cpu.write("tiny/ops.py", "VALUE = 2\n")
    cpu.rebuild()
    assert cpu.service("import tiny._C as m; print(m.__file__)") == str(cpu.library())
    cpu.run("restore")
    assert shadow.read_text() == "an older build"
    shadow.unlink()

    cpu.write("tiny/_C.abi3.so", "left by setup.py")
    assert f"would load {cpu.checkout}/tiny/_C.abi3.so" in cpu.rebuild()["stderr"]
    cpu.configure(service={"directory": "."})
    assert cpu.rebuild()["installed"] == str(cpu.checkout / "tiny/_C.abi3.so")


def test_a_vendors_patch_is_replaced_only_on_request(cpu):
    for name in ("ops.py", "layers/linear.py"):
        (cpu.root / "wheel/tiny" / name).write_text("VENDOR = True\n")
    cpu.install_wheel()
    assert "is not v1.0: it differs in layers/linear.py, ops.py" in cpu.rebuild()["stderr"]
    cpu.write("tiny/ops.py", "VALUE = 2\n")
    assert cpu.rebuild(code=1)["error"]["kind"] == "patched"
    cpu.rebuild("--overwrite")
    assert (cpu.installed / "layers/linear.py").read_text() == "VENDOR = True\n"

    (cpu.installed / "ops.py").write_text("BY_HAND = True\n")
    assert cpu.rebuild(code=1)["error"]["kind"] == "patched"
    cpu.run("restore")
    assert (cpu.installed / "ops.py").read_text() == "VENDOR = True\n"
    assert [path.read_text() for path in cpu.checkout.glob(".buildkit/displaced/*/ops.py")] == [
        "BY_HAND = True\n"
    ]


def test_the_baseline_comes_from_the_version_or_the_config(cpu):
    cpu.write("tiny/ops.py", "VALUE = 2\n")
    cpu.commit()
    commit = cpu.git("rev-parse", "--short", "HEAD").strip()
    shutil.copy(cpu.checkout / "tiny/ops.py", cpu.root / "wheel/tiny")
    cpu.install_wheel(f"1.1.dev1+g{commit}.rocm")
    assert cpu.json("status", code=1)["baseline"] == commit
    cpu.configure(baseline="v1.0")
    assert cpu.json("status", code=1)["package_files"] == ["ops.py"]
    cpu.configure(baseline="v9")
    assert cpu.json("status", code=2)["error"]["kind"] == "baseline"


def test_a_checkout_with_no_usable_git_goes_by_content_and_deletes_nothing(cpu):
    (cpu.checkout / ".git/index").write_text("garbled")
    cpu.write("tiny/ops.py", "VALUE = 2\n")
    (cpu.checkout / "tiny/layers/linear.py").unlink()
    assert "compared by content" in cpu.rebuild()["stderr"]
    assert (cpu.installed / "ops.py").read_text() == "VALUE = 2\n"
    assert (cpu.installed / "layers/linear.py").exists()
    shutil.rmtree(cpu.checkout / ".git")
    assert cpu.rebuild()["up_to_date"]
    cpu.write("tiny/ops.py", "VALUE = 1\n")
    cpu.rebuild()
    assert (cpu.installed / "ops.py").read_text() == "VALUE = 1\n"


def test_an_editable_install_gets_only_the_extension(cpu):
    cpu.make_editable()
    before = contents(cpu.checkout / "tiny")
    assert cpu.rebuild()["installed"] == str(cpu.checkout / "tiny/_C.abi3.so")
    assert contents(cpu.checkout / "tiny").keys() - before.keys() == {"_C.abi3.so"}
    assert cpu.rebuild()["up_to_date"]
    cpu.edit(NORM, "MARK(3)", "MARK(103)")
    cpu.rebuild()
    cpu.run("rollback")
    assert 3 in cpu.marks()

    cpu.write("tiny/ops.py", "VALUE = 2\n")
    assert cpu.json("use", "2", code=1)["error"]["kind"] == "editable"
    cpu.rebuild()
    cpu.run("restore")
    assert (cpu.checkout / "tiny/ops.py").read_text() == "VALUE = 2\n" and not cpu.library().exists()

    other = shutil.copytree(cpu.checkout, cpu.root / "other")
    assert cpu.rebuild(cwd=other, code=2)["error"]["kind"] == "other-checkout"


@pytest.mark.slow
def test_names_use_rollback_and_gc(cpu):
    for number in range(1, 6):
        cpu.write("csrc/tuning.h", f"#define TILE MARK({100 + number})\n")
        cpu.write("tiny/ops.py", f"VALUE = {100 + number}\n")
        cpu.rebuild(
            *(["--name", "tile-2"] if number == 2 else []), *(["--no-install"] if number == 5 else [])
        )

    def installed():
        (number,) = (mark - 100 for mark in cpu.marks() if mark > 100)
        assert (cpu.installed / "ops.py").read_text() == f"VALUE = {100 + number}\n"
        assert [build["id"] for build in cpu.json("history")["builds"] if build["pinned"]] == [number]
        return number

    assert installed() == 4
    cpu.run("use", "tile-2")
    assert installed() == 2 and "tile-2  (pinned)" in cpu.run("show", "2").stdout
    for expected in (4, 3):
        cpu.run("rollback")
        assert installed() == expected
    assert cpu.json("use", "tile-3", code=2)["error"]["hint"] == "Did you mean 'tile-2'?"
    assert cpu.rebuild("--name", "7", code=2)["error"]["kind"] == "usage"

    stored = len(contents(cpu.checkout / ".buildkit/objects"))
    assert cpu.json("gc", "--keep", "0", "--dry-run")["removed"] == [1, 4, 5]
    assert cpu.json("gc", "--keep", "0", "--cache-gb", "100")["kept"] == [2, 3]
    assert len(contents(cpu.checkout / ".buildkit/objects")) == stored - 9
    cpu.run("use", "tile-2")
    assert installed() == 2
    assert cpu.rebuild()["build"] == 6 and 105 in cpu.marks()
    cpu.run("restore")
    assert sources(cpu.installed) == sources(cpu.root / "wheel/tiny")
