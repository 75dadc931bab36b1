"""The samples are what earlier releases made of the tests' projects. They are never made again."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import msgspec

from buildkit.base import documents
from buildkit.builds.exports import receive
from buildkit.model.record import Record
from tests.workspace import contents

SAMPLE = Path(__file__).with_name("samples") / "0.2.0.tar.gz"


def test_the_builds_and_the_pin_of_release_0_2_0_still_work(cpu):
    subprocess.run(["tar", "-xf", SAMPLE, "--no-same-owner", "-C", cpu.root], check=True)
    (cpu.root / "store").rename(cpu.checkout / ".buildkit")
    shutil.rmtree(cpu.site)
    (cpu.root / "site-packages").rename(cpu.site)
    stored = contents(cpu.checkout / ".buildkit/builds")

    history = cpu.json("history")
    assert [(each["id"], each["names"], each["pinned"]) for each in history["builds"]] == [
        (2, [], True),
        (1, ["first"], False),
    ]
    assert list(cpu.json("show", 2)["package_files"]) == ["ops.py"]
    assert cpu.json("verify", "--pinned")["gates"][2]["status"] == "pass"
    assert cpu.json("rollback")["build"] == 1 and 3 in cpu.marks()
    assert cpu.json("use", 2)["build"] == 2 and 30 in cpu.marks()
    assert "EDITED" in (cpu.installed / "ops.py").read_text()

    # That release could miss an input, so what it built is not taken for up to date.
    report = cpu.rebuild()
    assert report["build"] == 3 and report["compiled"] and not report["repaired"]
    cpu.run("restore")
    assert not cpu.library().exists()
    assert (cpu.installed / "ops.py").read_text() == (cpu.checkout / "tiny/ops.py").read_text()
    assert contents(cpu.checkout / ".buildkit/builds").items() >= stored.items()


def test_the_export_and_the_patch_of_release_0_3_0(cpu):
    """That release had the checkout's untracked `.env` in each patch."""
    manifest = receive.manifest_of(SAMPLE.with_name("export-0.3.0.buildkit"))
    assert (manifest.record.package, list(manifest.record.package_changes)) == ("tiny", ["ops.py"])
    with zipfile.ZipFile(SAMPLE.with_name("export-0.3.0.buildkit")) as old:
        patch = old.read("source.patch")
    assert b"HF_TOKEN" in patch

    cpu.edit("csrc/cpu/norm.cpp", "MARK(3)", "MARK(30)")
    cpu.append("tiny/ops.py", "EDITED = 1")
    cpu.rebuild()
    folder = cpu.checkout / ".buildkit/builds/1"
    (folder / "source.patch").write_bytes(patch)
    record = documents.load(folder / "record.json", Record)
    documents.save(folder / "record.json", msgspec.structs.replace(record, made_for=None))
    with zipfile.ZipFile(cpu.json("export", 1, "-o", cpu.root)["path"]) as new:
        patch = new.read("source.patch")
    assert b"MARK(30)" in patch and b"EDITED" in patch and b"HF_TOKEN" not in patch
    cpu.install_wheel("2.0")
    cpu.commit()
    cpu.git("tag", "v2.0")
    assert "another version" in cpu.run("export", 1, code=2).stderr
