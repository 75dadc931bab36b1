"""samples/0.2.0.tar.gz is what that release left after two builds of the tiny project. It is never made again."""

import shutil
import subprocess
from pathlib import Path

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
