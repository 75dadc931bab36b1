"""Drafts of only the launched kernels. They are loaded and launched on a stand-in for HIP's runtime."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.rebuild.test_watch import watching
from tests.workspace import PROJECTS, wait_for

SOURCE = "csrc/scale.cu"
PROGRAM = """
import sys, torch
torch.ops.load_library(sys.argv[1])
for count in (4096, 16384):
    torch.ops._rocm_C.scale(torch.empty(count), torch.randn(count))
"""
PROFILED = "import sys; 'replay_worker' in str(sys.orig_argv) and __import__('profiler').install({!r})\n"


@pytest.fixture
def w(workspace, hip_sdk):
    w = workspace(sdk=hip_sdk, project=PROJECTS / "launching", package="launching")
    w.make_headers_heavy()
    runtime = w.outside / "libcard.so"
    subprocess.run(["g++", "-shared", "-fPIC", w.checkout / "card/runtime.cpp", "-o", runtime], check=True)
    shutil.copy(w.checkout / "card/profiler.py", w.site)
    (w.site / "when_torch_is_found.pth").write_text(PROFILED.format(str(runtime)))
    torch = Path(importlib.util.find_spec("torch").origin).with_name("lib") / "libtorch_cpu.so"
    w.configure(cmake={"TORCH_LIBRARY": str(torch)})
    w.rebuild()
    w.original = (w.checkout / SOURCE).read_text()
    return w


def record(w):
    w.run("record", "--", w.python, "-c", PROGRAM, w.library())


def save(w, *edits):
    text = w.original
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    w.write(SOURCE, text)


def launched(report):
    return sorted(kernel["name"] for call in report["replay"]["calls"] for kernel in call["kernels"])


@pytest.mark.slow
def test_each_kind_of_edit_gets_the_verdict_of_a_build(w):
    record(w)
    slower, unused = ("8 * PASSES", "30 * PASSES"), ("out[TILE] = 0", "out[TILE] = 1")
    with watching(w, words=("try", "--watch")) as watch:

        def tried(*edits):
            save(w, *edits)
            return watch.next()

        assert watch.next()["up_to_date"]
        report = tried(slower)
        assert report["instances"] == {"compiled": 3, "total": 6} and watch.has_said(
            "3 of 6 instances compiled"
        )
        assert (report["replay"]["result"], launched(report)) == ("same", ["scale_kernel<128, 8>"])
        assert report["replay"]["change"] > 100
        assert tried(("MULTIPLIES(2", "MULTIPLIES(3"))["replay"]["result"] == "wrong"

        # The host: half the threads, other parameters, and an instance that was left out.
        assert tried(("kBlock = 64", "kBlock = 32"))["replay"]["result"] == "wrong"
        report = tried(("int count) {\n  MULT", "unsigned count) {\n  MULT"))
        assert (report["replay"]["result"], report["instances"]["compiled"]) == ("same", 3)
        report = tried(("count < 50000)", "count < 10000)"))
        assert (report["replay"]["result"], report["instances"]["compiled"]) == ("same", 4)
        assert launched(report) == ["scale_kernel<256, 8>", "scale_kernel<64, 8>"]
        assert watch.has_said("launches scale_kernel<256, 8>, which was left out")

        # Code that no call runs: only in an instance that is left out, and beside an edit that does run.
        for edits in [("out[0] = 512", "out[0] = 5")], [slower, unused]:
            report = tried(*edits)
            assert (report["error"]["kind"], report["instances"]) == ("unproven", None)

        watch.said.clear()
        assert tried(("8 * PASSES", "PASSES"))["ok"]
        wait_for(lambda: watch.has_said("the objects for a rebuild are ready"))
    assert w.rebuild()["compiled"] == []


@pytest.mark.slow
def test_an_edit_of_device_code_alone_is_not_linked_for_a_draft_but_is_for_a_build(w):
    record(w)

    def links():
        return [line for line in next(w.root.rglob(".ninja_log")).read_text().splitlines() if ".so\t" in line]

    def tried(*edits):
        """The verdict, and whether the linker ran."""
        save(w, *edits)
        before = links()
        return w.json("try", code=None)["replay"]["result"], links() != before

    assert tried(("8 * PASSES", "7 * PASSES"))[0] == "same"
    for kept in w.root.rglob("linked/*"):
        kept.write_bytes(kept.read_bytes().replace(b"AMDGPU", b"damage"))
    assert tried(("8 * PASSES", "5 * PASSES")) == ("same", True)
    assert tried(("MULTIPLIES(2", "MULTIPLIES(3")) == ("wrong", False)
    before = links()
    w.rebuild()
    assert links() != before and not list(w.root.rglob("linked/*"))


@pytest.mark.slow
def test_a_sweep_drafts_its_points_and_builds_only_the_winner(w):
    record(w)
    report = w.json("sweep", "--set=PASSES=30,1,x", "-j4")
    assert "also timing on cpu:1" in report["stderr"] and "drafting 3 points at once" in report["stderr"]
    points = {point["values"]["PASSES"]: (point["build"], point["result"]) for point in report["points"]}
    assert points == {"1": (2, "same"), "30": (None, "same"), "x": (None, "not built")}
    assert "undeclared identifier 'x'" in report["stderr"] and "buildkit_" not in report["stderr"]
    assert report["edits"] == [[f"{SOURCE}:8", "template <int TILE, int PASSES = 1>"]]
    assert [shape["values"]["PASSES"] for shape in report["shapes"]] == ["30", "1"]
    assert len(w.json("history")["builds"]) == 2
    lanes = list(w.root.rglob("lane-*"))
    w.run("gc")
    assert len(lanes) == 2 and not any(lane.exists() for lane in lanes)


@pytest.mark.slow
def test_a_pattern_drafts_only_its_kernels_and_nothing_of_that_is_kept_for_more(w):
    save(
        w,
        ("out[TILE] = 0", "out[TILE] = out[9] * 3"),
        ("count == 2) return clear_kernel<2>", "count == 2) return clear_kernel<3>"),
    )
    report = w.json("try", "--kernel=clear_*", "--asm")
    assert report["instances"] == {"compiled": 2, "total": 6}
    rows = [(each["name"], bool(each["before"]), bool(each["after"])) for each in report["kernels"]]
    assert rows == [(f"void clear_kernel<{n}>(float*)", n != 3, n != 2) for n in (1, 2, 3)]
    assert "+v_mul_f32" in report["asm"][0]["text"] and report["kernels"][0]["after"]["occupancy"] == 8
    assert "scale_kernel<64, 8>" in w.run("try", "--kernel=scale_kernel<64,*").stdout
    nothing = w.json("try", "--kernel=scal_kernel<128, 4>", code=2)["error"]
    assert nothing["kind"] == "unknown-kernel" and "are:\n  scale_kernel<128, 8>" in nothing["hint"]
    whole = w.json("try")
    assert whole["instances"] is None and whole["kernels"] == report["kernels"]
