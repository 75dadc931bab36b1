"""The edit loop, through the real command."""

import hashlib
import json
import sys
from pathlib import Path

from tests.workspace import contents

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
    assert (third["up_to_date"], third["build"], third["compiled"], third["linked"]) == (
        True,
        second["build"],
        [],
        False,
    )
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
