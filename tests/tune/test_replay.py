"""Recording a real program, and replaying its calls on real builds. One project serves all, as it builds slowly."""

import json
import signal
import subprocess

import pytest

from tests.workspace import PROJECTS, Workspace, contents

KERNELS = "csrc/kernels.cpp"
PROGRAM = """
import os, time, torch, tunable._C
ops = torch.ops._C
for rows, width, times in ((64, 1024, 3), (2, 20, 1)):
    x, weight, out = torch.randn(rows, width), torch.randn(width), torch.empty(rows, width)
    out.copy_(torch.nn.functional.rms_norm(x, [width], weight, 1e-5))  # What was left there is right already.
    for _ in range(times):
        ops.rms_norm(out, x, weight, 1e-5)
fused = torch.randn(64)
for count in (5, 13, 17):
    ops.add_(torch.randn(count), torch.randn(count))
ops.add_(fused[1:33], fused[:32])
ops.total([torch.randn(7), torch.randn(7)])
if not os.fork():
    with torch.inference_mode():
        ops.total([torch.randn(8)] * 2, bias=torch.randn(8))
    os._exit(0)
os.wait()
ops.jitter(torch.empty(100))
ops.add_(torch.zeros(1 << 20), torch.zeros(1 << 20))
print("serving", flush=True)
time.sleep(600)
"""


@pytest.fixture(scope="module")
def w(tmp_path_factory):
    w = Workspace(
        tmp_path_factory.mktemp("tunable"), project=PROJECTS / "tunable", package="tunable", accelerate="off"
    )
    w.rebuild("--name=before")
    command = ["record", "--name=model", "--limit=0.005", "--json", "--", w.python, "-c", PROGRAM]
    with w.start(*command, cwd=w.checkout, PYTHONSAFEPATH="1") as recorder:
        assert any(line == "serving\n" for line in recorder.stderr)
        recorder.send_signal(signal.SIGINT)
        w.recorded, w.said = json.loads(recorder.stdout.read()), recorder.stderr.read()
    assert recorder.returncode == 0
    return w


def by_shape(report):
    return {
        (call["op"][4:], call["arguments"].partition("float32")[2].partition("]")[0][1:]): call
        for call in report["calls"]
    }


def test_record_and_replay(w):
    calls = by_shape(w.recorded)
    assert len(calls) == 10 and calls["rms_norm", "64, 1024"]["count"] == 3
    assert [key for key, call in calls.items() if call["lacks"]] == [("add_", "1048576")]
    assert "limit of 0.005 GB" in w.said and "holds your program's data" in w.said

    # Each fault costs its own call only, and nothing is installed.
    refused = w.rebuild("-D", "FAULT=FAULTY", "--against=before", "--timeout=2", code=1)
    calls = by_shape(refused["replay"])
    assert {key: call["result"] for key, call in calls.items()} == {
        ("rms_norm", "64, 1024"): "same",
        ("rms_norm", "2, 20"): "wrong",
        ("add_", "5"): "stray",
        ("add_", "13"): "crash",
        ("add_", "17"): "crash",
        ("add_", "32"): "same",
        ("total", "7"): "stray",
        ("total", "8"): "same",
        ("jitter", "100"): "close",
    }
    details = [
        calls[key]["detail"] for key in [("rms_norm", "2, 20"), ("add_", "5"), ("add_", "13"), ("add_", "17")]
    ]
    for detail, words in zip(
        details, ["out[0, 16] is nan", "x, at end+0", "SIGSEGV", "no answer"], strict=True
    ):
        assert words in detail
    assert not calls["jitter", "100"]["deterministic"] and refused["replay"]["processes"] == 1
    assert w.json("status")["build"] == 1
    assert "FAULT=FAULTY" in (history := w.run("history").stdout) and "add_  CRASH: not installed" in history

    # A correct rewrite passes, and is installed.
    rewritten = w.rebuild("--set", "kLanes=8", "--against=before")
    assert by_shape(rewritten["replay"])["rms_norm", "64, 1024"]["result"] == "close"
    assert w.json("status")["build"] == rewritten["build"] and not w.git("status", "--short")
    w.run("name", rewritten["build"], "lanes")
    difference = w.json("diff", "before", "lanes")
    assert "+constexpr int kLanes = 8;" in difference["patch"] and difference["files"] == [KERNELS]
    assert difference["settings"] == [{"name": "kLanes", "a": None, "b": "8"}]
    w.run("use", "before")


def test_try_replays_on_a_draft_and_stores_nothing(w):
    store, installed = contents(w.checkout / ".buildkit/builds"), contents(w.site)
    right = w.json("try", "--set", "kLanes=4")
    assert (right["draft"], right["against"], right["replay"]["b"]) == (True, 1, None)
    assert right["replay"]["result"] == "close" and "verdict   the draft  " in right["stderr"]
    wrong = w.json("try", "--set", "PASSES=0", "--against=before", "--calls=model", code=1)
    assert (wrong["error"]["kind"], wrong["replay"]["result"], wrong["draft"]) == ("wrong", "wrong", True)
    assert "the draft is not right" in wrong["error"]["message"]
    assert (contents(w.checkout / ".buildkit/builds"), contents(w.site)) == (store, installed)


def test_a_sweep_ranks_what_is_right_and_goes_on_after_an_interrupt(w):
    command = [
        "sweep",
        "--set",
        "PASSES=64,-1,0,1",
        "--calls=model",
        "--json",
        "--html",
        w.root / "sweep.html",
    ]
    with w.start(*command) as first:
        assert any("3 of 4" in line for line in first.stderr)
        first.send_signal(signal.SIGINT)
        first.communicate()
    done = w.run(*command)
    assert "resuming after 2" in done.stderr and "1 of 4" not in done.stderr
    report = json.loads(done.stdout)
    points = [(point["values"]["PASSES"], point["result"]) for point in report["points"]]
    assert points == [("1", "close"), ("64", "close"), ("-1", "not built"), ("0", "wrong")]
    slow = report["points"][1]
    assert (
        slow["change"] > 0
        and not slow["within_noise"]
        and "cannot be negative" in report["points"][2]["detail"]
    )
    assert report["edits"] == [[f"{KERNELS}:5", "#define PASSES 1"]]
    assert (w.root / "sweep.html").read_text().count("<rect") == 2

    # With no compiler for the shim, each build gets a process. The catalogue stands in for a recording.
    (tools := w.root / "no-compiler").mkdir()
    (tools / "c++").symlink_to("/bin/false")
    apart = w.json(
        "compare",
        "before",
        report["points"][3]["build"],
        "--calls=rms_norm",
        code=1,
        PATH=f"{tools}:/usr/bin:/bin",
    )
    assert (apart["processes"], [call["result"] for call in apart["calls"]]) == (2, ["wrong"])


def test_a_damaged_recording_and_what_cannot_be_recorded(w):
    folder = w.checkout / ".buildkit/recordings"
    subprocess.run(["cp", "-a", folder / "model", folder / "copy"], check=True)
    for path in (folder / "copy/data").iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    assert w.json("compare", "before", "before", "--calls=copy", code=1)["error"]["kind"] == "damaged"
    assert [each["name"] for each in w.json("record", "--list")["recordings"]] == ["copy", "model"]
    w.run("record", "--remove=copy")
    assert "Did you mean 'model'" in w.run("compare", "1", "1", "--calls=modle", code=2).stderr
    assert "loaded the extension" in w.run("record", "--name=model", "--", "true", code=1).stderr
    assert "cannot be a recording's name" in w.run("record", "--name=../x", "--", "true", code=2).stderr
    assert [path.name for path in folder.iterdir()] == ["model"] and (
        folder / "model"
    ).stat().st_mode & 0o77 == 0
