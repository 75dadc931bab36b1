"""Links with another linker than the default, as vLLM's ROCm image does with mold."""

import shutil
import subprocess

import pytest

from buildkit.backends.ninja import commands
from tests.workspace import script


def archive(path, mark):
    path.parent.mkdir(exist_ok=True)
    source = f"int vendor = {0x5EEDA100 + mark};"
    compile_it = ["gcc", "-fPIC", "-xc", "-c", "-", "-o", "v.o"]
    subprocess.run(compile_it, input=source, text=True, cwd=path.parent, check=True)
    subprocess.run(["ar", "rcs", path, "v.o"], cwd=path.parent, check=True)


@pytest.fixture
def molded(cpu):
    cpu.env |= {"LDFLAGS": "-fuse-ld=mold", "PATH": f"{cpu.root}/bin:{cpu.env['PATH']}"}
    cpu.append("csrc/cpu/norm.cpp", 'extern int vendor;\nextern "C" int use() { return vendor; }')
    cpu.append("CMakeLists.txt", "target_link_libraries(_C PRIVATE -lvendor)")
    archive(cpu.root / "libs/libvendor.a", 70)
    return cpu


def relinks(workspace):
    report = workspace.rebuild()
    return (report["compiled"], report["linked"]) == ([], True)


def test_a_library_that_only_molds_list_names_is_an_input(molded):
    molded.env["LIBRARY_PATH"] = str(molded.root / "libs")
    molded.rebuild()
    assert b"mold " in molded.library().read_bytes() and 70 in molded.marks()
    archive(molded.root / "libs/libvendor.a", 71)
    assert relinks(molded) and 71 in molded.marks()


@pytest.mark.slow
def test_a_mold_that_has_no_list_links_and_is_an_input_itself(molded):
    real = shutil.which("ld.mold")
    script(
        molded.root / "bin/ld.mold",
        f'case "$*" in --help) exit;; *--dependency-file*) exit 1;; esac\nexec {real} "$@"',
    )
    molded.env["LDFLAGS"] += f" -L{molded.root}/libs"
    molded.rebuild()
    archive(molded.root / "libs/libvendor.a", 71)
    assert relinks(molded) and 71 in molded.marks()
    script(molded.root / "bin/ld.mold", f'exec {real} "$@" -soname upgraded')
    assert not molded.rebuild()["up_to_date"] and b"upgraded" in molded.library().read_bytes()


@pytest.mark.parametrize("linker", ["ld.bfd", "ld.gold", "ld.lld-19", "ld.mold"])
def test_each_linkers_list_is_read(tmp_path, linker):
    archive(library := tmp_path / "a b#$/libvendor.a", 70)
    link = [linker, "-shared", "--whole-archive", library, "--dependency-file=list", "-o", "out.so"]
    subprocess.run(link, cwd=tmp_path, check=True)
    assert str(library) in commands._listed_by_linker((tmp_path / "list").read_text())
