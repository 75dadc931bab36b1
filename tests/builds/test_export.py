"""A build is handed to an environment that has no checkout: as a file, and as a wheel."""

import json
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import msgspec
import pytest

from buildkit.base import documents
from buildkit.builds.exports import receive
from tests.workspace import contents

NORM = "csrc/cpu/norm.cpp"


def exported(cpu, mark, *options):
    cpu.git("checkout", NORM)
    cpu.edit(NORM, "MARK(3)", f"MARK({mark})")
    return Path(cpu.json("export", cpu.rebuild()["build"], "-o", cpu.root / "out", *options)["path"])


def tampered(path, change):
    """A copy with a changed manifest, whose checksum is right."""
    copy = path.with_name("tampered.buildkit")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
        for name in source.namelist():
            is_manifest = name == "manifest.json"
            target.writestr(
                name,
                documents.encode(change(receive.manifest_of(path))) if is_manifest else source.read(name),
            )
    return copy


def test_a_file_is_used_with_no_checkout(cpu, alone):
    far = cpu.copy("service", "far")
    far.checkout, far.env = (
        "/",
        far.env | {"BUILDKIT_WORK_DIR": str(cpu.root / "far-work"), "PATH": "/nowhere"},
    )
    before = contents(far.site)
    cpu.append("tiny/ops.py", "EDITED = 1")
    first, second = exported(cpu, 30), exported(cpu, 31)

    def made_for(**fields):
        return lambda m: msgspec.structs.replace(m, made_for=msgspec.structs.replace(m.made_for, **fields))

    def installing(path, **fields):
        def change(m):
            edit = m.record.package_changes["ops.py"]
            edit = msgspec.structs.replace(edit, file=msgspec.structs.replace(edit.file, **fields))
            return msgspec.structs.replace(
                m, record=msgspec.structs.replace(m.record, package_changes={path: edit})
            )

        return change

    for change, words in [
        (made_for(abi=".cpython-39-x86_64-linux-gnu.so"), "another Python ABI: .cpython-39"),
        (made_for(torch="1.0 hip=None cuda=None"), "another torch: 1.0"),
        (made_for(version="2.0"), "another baseline: tiny 2.0"),
        (installing("../other.py"), "outside the package"),
        (installing("layers/../../../escape.py"), "outside the package"),
        (installing("ops.py", size=9 * 10**9), "the limit is 8.0 GB"),
    ]:
        done = far.run("use", tampered(first, change), code=None)
        assert done.returncode and words in done.stderr and contents(far.site) == before
    (cut := first.with_name("cut.buildkit")).write_bytes(first.read_bytes()[:-100])
    for damaged in (cut, tampered(first, installing("ops.py", digest="0" * 32))):
        assert far.json("use", damaged, code=1)["error"]["kind"] == "damaged"
    assert not far.library().exists()

    far.run("use", first)
    far.run("use", second)
    assert 31 in far.marks() and far.service("import tiny.ops; print(tiny.ops.EDITED)") == "1"
    assert far.json("status")["build"] == 2
    assert [gate["status"] for gate in far.json("verify", "--pinned")["gates"][:4]] == ["pass"] * 4
    far.run("rollback")
    assert 30 in far.marks()
    far.run("restore")
    assert contents(far.site) == before and far.json("status", code=2)["error"]["kind"] == "no-project"


@pytest.mark.slow
def test_a_wheel_is_installed_and_removed_by_pip_and_uv(cpu):
    cpu.append("tiny/ops.py", "EDITED = 1")
    (cpu.checkout / "tiny/layers/linear.py").unlink()
    cpu.cmake('set_target_properties(_C PROPERTIES INSTALL_RPATH "/only/here")')
    cpu.rebuild("--name=Tile_64")
    cpu.git("checkout", "tiny")
    exported(cpu, 30)  # What is installed now has no part in it.
    report = cpu.json("export", "Tile_64", "--wheel", "-o", cpu.root / "out")
    assert "RUNPATH of _C.abi3.so points to this machine: /only/here" in report["stderr"]
    venv.create(cpu.root / "image", symlinks=True)
    python = cpu.root / "image/bin/python"
    site = next(cpu.root.glob("image/lib/*/site-packages"))
    question = "import json, importlib.metadata as m, tiny._C, tiny.ops\n"
    question += "print(json.dumps([m.version('tiny'), tiny.ops.EDITED]))"
    uv = [sys.executable, "-m", "uv", "pip", "--offline", "--no-cache"]
    for tool, yes in (([sys.executable, "-m", "pip", "--python", python], ["-y"]), (uv, [])):
        place = ["--python", python] * (tool is uv)
        subprocess.run([*tool, "install", "-q", "--no-index", *place, report["path"]], check=True)
        version, edited = json.loads(subprocess.check_output([python, "-Bc", question], cwd="/"))
        assert version.startswith("1.0+buildkit.tile.64.1.") and edited == 1
        assert (site / "tiny/layers/config.json").exists() and not (site / "tiny/layers/linear.py").exists()
        assert (site / "tiny/_C.abi3.so").read_bytes() != cpu.library().read_bytes()
        subprocess.run([*tool, "uninstall", "-q", *yes, *place, "tiny"], check=True)
        assert not list(site.iterdir())


@pytest.mark.slow
def test_a_label_says_what_the_build_was_made_for_and_what_it_is_called(cpu):
    cpu.rebuild("--name=tuned")
    far = cpu.copy("service", "far")
    far.checkout = "/"
    far.run("restore", cwd=cpu.checkout)
    cpu.install_wheel("2.0")
    path = cpu.json("export", 1, "-o", cpu.root / "out")["path"]
    assert "another baseline: tiny 1.0" in cpu.run("use", path, code=2).stderr
    far.run("use", path)
    assert far.json("history")["builds"][0]["names"] == ["tuned"]
