"""Recording a real program, and replaying its calls on real builds. One project serves all, as it builds slowly."""

import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import msgspec
import pytest

from buildkit.base import documents
from buildkit.model.replay import Recording
from tests.cluster.rig import ADDRESS, Cluster
from tests.leftovers import each_kill
from tests.workspace import BUILDKIT, PROJECTS, Workspace, contents, wait_for

KERNELS = "csrc/kernels.cpp"
PROGRAM = """
import ctypes, mmap, os, time, torch, tunable._C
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
address = 1 << 37  # No other process has memory there.
ctypes.CDLL(None).mmap(ctypes.c_void_p(address), 4096, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
ops.peek(torch.zeros(1), address)
print("serving", flush=True)
time.sleep(600)
"""


@pytest.fixture(scope="module")
def w(tmp_path_factory, shared):
    """The first worker to get here compiles and records, and the others take copies."""
    w = Workspace(tmp_path_factory.mktemp("tunable"), project=PROJECTS / "tunable", package="tunable")
    recordings = w.checkout / ".buildkit/recordings"
    with shared("tunable") as folder:
        w.env["CCACHE_DIR"] = str(folder / "ccache")
        w.rebuild("--name=before")
        if (folder / "recorded.json").exists():
            shutil.copytree(folder / "recordings", recordings, dirs_exist_ok=True)
        else:
            outputs = record_until_it_serves(w)
            shutil.copytree(recordings, folder / "recordings")
            (folder / "recorded.json").write_text(json.dumps(outputs))
        w.recorded, w.said = json.loads((folder / "recorded.json").read_text())
    return w


def record_until_it_serves(w):
    command = ["record", "--name=model", "--limit=0.005", "--json", "--", w.python, "-c", PROGRAM]
    with w.start(*command, cwd=w.checkout, PYTHONSAFEPATH="1") as recorder:
        assert any(line == "serving\n" for line in recorder.stderr)
        recorder.send_signal(signal.SIGINT)
        outputs = json.loads(recorder.stdout.read()), recorder.stderr.read()
    assert recorder.returncode == 0
    return outputs


def by_shape(report):
    return {
        (call["op"][4:], call["arguments"].partition("float32")[2].partition("]")[0][1:]): call
        for call in report["calls"]
    }


@pytest.mark.slow
def test_record_and_replay(w):
    calls = by_shape(w.recorded)
    assert len(calls) == 11 and calls["rms_norm", "64, 1024"]["count"] == 3
    assert not any(call["lacks"] for call in calls.values()) and w.recorded["size"] < 5e6
    assert "holds your program's data" in w.said

    # Each fault costs its own call only, and nothing is installed.
    refused = w.rebuild("-D", "FAULT=FAULTY", "--against=before", "--timeout=2", code=1, PYTHONSAFEPATH="1")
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
    }
    details = [
        calls[key]["detail"] for key in [("rms_norm", "2, 20"), ("add_", "5"), ("add_", "13"), ("add_", "17")]
    ]
    for detail, words in zip(
        details, ["out[0, 16] is nan", "x, at end+0", "SIGSEGV", "no answer"], strict=True
    ):
        assert words in detail
    reasons = {call["op"][4:]: call["reason"] for call in refused["replay"]["skipped"]}
    assert (
        "does not reach" in reasons["jitter"]
        and "warm-up" in reasons["add_"]
        and "SIGSEGV" in reasons["peek"]
    )
    assert refused["replay"]["processes"] == 1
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
    w.rebuild()


@pytest.fixture
def edit(w):
    yield lambda old, new: w.edit(KERNELS, old, new)
    w.git("checkout", ".")
    w.configure(check=None)
    w.rebuild()


def refusal(w, *options):
    report = w.rebuild("--against=before", "--calls=model", *options, code=1)
    assert w.json("status", code=None)["build"] == 1
    return report["error"]["kind"], report["error"]["message"]


@pytest.mark.slow
def test_code_that_no_judged_call_has_run_is_unproven(w, edit):
    # A line that is added moves the line numbers in an op that was not recorded.
    edit("  long end = width;", "  long end = width;\n      if (eps < 0) return;")
    edit("sum / width + eps", "eps + sum / width")
    assert w.rebuild("--against=before", "--calls=model", "--no-install")["replay"]["result"] == "same"
    edit("0.044715f", "0.4f")
    kind, message = refusal(w)
    assert kind == "unproven" and "changes gelu, which no judged call has run" in message

    # The catalogue has a recipe for it.
    wrong = w.rebuild("--against=before", "--calls=gelu_new", code=1)
    assert (wrong["replay"]["result"], wrong["replay"]["processes"]) == ("wrong", 1)
    assert (
        "gelu_new  WRONG" in (status := w.json("status", code=1))["stderr"]
        and "Mend" in status["error"]["hint"]
    )
    w.append("tunable/__init__.py", "# The libraries stay the same.")
    assert "gelu_new  WRONG" in str(w.rebuild()["warnings"]) and "WRONG" in w.run("status").stderr
    assert w.json("history")["builds"][0]["replay"]["result"] == "wrong"


@pytest.mark.slow
def test_an_edit_of_what_only_the_first_call_runs_reaches_the_later_ones(w, edit):
    edit("return 1 << 30", "return 20")
    calls = by_shape(w.json("try", "--calls=model", "--op=add_", code=1)["replay"])
    assert [calls["add_", size]["result"] for size in ("5", "13", "17", "32")] == [*["same"] * 3, "wrong"]


@pytest.mark.slow
def test_what_a_replay_cannot_run_is_unproven(w, edit):
    edit("*pointer + 1", "*pointer + 2")
    kind, message = refusal(w)
    assert kind == "unproven" and "build 1 cannot replay it" in message
    w.git("checkout", ".")
    w.append("tunable/__init__.py", "BLOCK = 64")
    assert "__init__.py, which no recorded op runs" in refusal(w)[1]


@pytest.mark.slow
def test_a_package_file_is_not_taken_for_a_compiled_source_of_the_same_name(w):
    w.write("tunable/kernels.h", "// For a kernel that is compiled at run time.\n")
    report = w.json("try", "--calls=model", code=None)
    (w.checkout / "tunable/kernels.h").unlink()
    assert "kernels.h, which no recorded op runs" in report["replay"]["reason"]


NEEDS_THE_SERVICE = """
import os
FACTOR = 2
def scaled(x):
    return x * FACTOR if "SERVING" in os.environ else os._exit(1)
"""


@pytest.mark.slow
def test_an_edit_of_a_function_that_ends_its_worker_is_unproven_every_time(w, edit):
    w.append("tunable/__init__.py", NEEDS_THE_SERVICE)
    w.rebuild()
    program = "import torch, tunable._C; x = tunable.scaled(torch.randn(2, 32))"
    program += "; torch.ops._C.rms_norm(torch.empty(2, 32), x, torch.randn(32), 1e-5)"
    w.run("record", "--name=both", "--op=tunable:scaled", "--", w.python, "-Pc", program, SERVING="1")
    report = w.json("sweep", "--set=kLanes=8", "--set=FACTOR=3,4", "--calls=both", code=None)
    w.run("record", "--remove=both")
    assert [point["result"] for point in report["points"]] == ["unproven", "unproven"]


@pytest.mark.slow
def test_a_library_that_flushes_denormals_is_wrong_and_a_slow_one_can_be_refused(w, edit):
    assert "-ffast-math" in refusal(w, "-D", "CMAKE_MODULE_LINKER_FLAGS=-ffast-math", "--op=rms_norm")[1]
    assert refusal(w, "--set=PASSES=64", "--op=rms_norm", "--max-slowdown=20")[0] == "slower"


@pytest.mark.slow
def test_the_users_reference_takes_the_place_of_the_baseline(w, edit):
    w.write("truth.py", "def add(x, y):\n    x -= y.clone()\n")
    w.write(
        "buildkit.toml",
        (w.checkout / "buildkit.toml").read_text() + '[check."add_"]\nreference = "truth:add"\n',
    )
    assert w.json("compare", 1, 1, "--calls=model", "--op=add_", code=1)["result"] == "wrong"
    (w.checkout / "truth.py").unlink()


@pytest.mark.slow
def test_two_ranks_with_a_collective_are_recorded_and_judged(w):
    program = f"""
import os, torch, torch.distributed as dist, tunable._C
rank = int(os.fork() == 0)
dist.init_process_group("gloo", "file://{w.root}/ranks", rank=rank, world_size=2)
for step in range(5):
    x = torch.randn(32)
    work = dist.all_reduce(x.clone(), async_op=True)
    torch.ops._C.add_(x, torch.randn(32))
    work.wait()
torch.ops._C.jitter(torch.empty(100))
dist.barrier()
os._exit(0)"""
    command = ["record", "--name=ranks", "--json", "--", w.python, "-Pc", program]
    recorded = json.loads(w.run(*command, GLOO_SOCKET_IFNAME="lo").stdout)
    assert [call["count"] for call in recorded["calls"]] == [10, 2]
    calls = w.json("compare", 1, 1, "--calls=ranks")["calls"]
    assert [(call["result"], call["deterministic"]) for call in calls] == [("same", True), ("close", False)]

    failing = "import torch, tunable._C; torch.ops._C.jitter(torch.empty(9)); exit(1)"
    assert "stays as it was" in w.run("record", "--name=ranks", "--", w.python, "-Pc", failing, code=1).stderr
    assert len(w.json("record", "--list")["recordings"][1]["calls"]) == 2
    w.run("record", "--remove=ranks")


def test_try_replays_on_a_draft_and_stores_nothing(w):
    store, installed = contents(w.checkout / ".buildkit/builds"), contents(w.site)
    right = w.json("try", "--set", "kLanes=4")
    assert (right["draft"], right["against"], right["replay"]["b"]) == (True, 1, None)
    assert right["replay"]["result"] == "close" and "verdict   the draft  " in right["stderr"]
    wrong = w.json("try", "--set", "PASSES=0", "--against=before", "--calls=model", code=1)
    assert (wrong["error"]["kind"], wrong["replay"]["result"], wrong["draft"]) == ("wrong", "wrong", True)
    assert "the draft is not right" in wrong["error"]["message"]
    assert (contents(w.checkout / ".buildkit/builds"), contents(w.site)) == (store, installed)


@pytest.mark.slow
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
    assert points == [("1", "same"), ("64", "same"), ("-1", "not built"), ("0", "wrong")]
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
        w.rebuild("--no-install", "--set=PASSES=0")["build"],
        "--calls=rms_norm",
        code=1,
        PATH=f"{tools}:/usr/bin:/bin",
    )
    assert (apart["processes"], [call["result"] for call in apart["calls"]]) == (2, ["wrong"])


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_killed_record_leaves_nothing_and_its_secrets_stay_out(w):
    program = "import torch, tunable._C; torch.ops._C.jitter(torch.empty(9))"
    command = ["record", "--name=killed", "--", "env", "HF_TOKEN=hf_planted1", w.python, "-Pc", program]
    for _ in each_kill(w, command):
        assert "model" in [each["name"] for each in w.json("record", "--list")["recordings"]]
    assert "HF_TOKEN=***" in w.run("record", "--list").stdout
    assert b"hf_planted1" not in (w.checkout / ".buildkit/recordings/killed/recording.json").read_bytes()
    w.run("record", "--remove=killed")


@pytest.mark.slow
def test_a_wrong_build_is_exported_only_by_force_and_takes_its_verdict_and_recording_along(w):
    build = w.rebuild("--set=PASSES=0", "--against=before", "--calls=model", code=1)["build"]
    command = ["export", build, "-o", w.root / "out", "--recording=model"]
    assert "--force" in w.json(*command, code=1)["error"]["hint"]
    far = w.copy("service", "far")
    far.run("restore")
    far.checkout = "/"
    assert "WRONG" in far.run("use", w.json(*command, "--force")["path"]).stderr
    assert far.json("history")["builds"][0]["replay"]["result"] == "wrong"
    assert [each["name"] for each in far.json("record", "--list")["recordings"]] == ["model"]


@pytest.mark.slow
def test_a_sweep_under_a_command_checks_its_points(w):
    command = ["sweep", "--set=PASSES=0", "--calls=model", "--json", "--", "true"]
    report = json.loads(w.run(*command, code=None).stdout)
    assert report["checked"] and report["points"][0]["result"] == "wrong" and not report["edits"]


@pytest.mark.slow
def test_a_sweep_times_points_on_another_node(w):
    near, far = w.copy("checkout", "near"), w.copy("service", "far")
    with Cluster() as cluster:
        cluster.add("b", far.python)
        near.configure(cluster={"ray": ADDRESS})
        near.env, near.command = w.env | cluster.credentials, [*cluster.inside, *BUILDKIT]
        wait_for(cluster.are_up)
        report = near.json("sweep", "--set=PASSES=64,0", "--calls=model")
        wait_for(lambda: not list(cluster.folder.glob("b/buildkit-node-*")))
    results = [(point["result"], (point["change"] or 0) > 0) for point in report["points"]]
    assert results == [("same", True), ("wrong", False)]
    assert re.search(r"PASSES=64 .* same .*\(on b\)", report["stderr"])


@pytest.mark.slow
def test_a_recording_of_release_0_3_0_is_replayed(w):
    sample = Path(__file__).parent.parent / "store/samples/recording-0.3.0"
    subprocess.run(["cp", "-r", sample, w.checkout / ".buildkit/recordings/old"], check=True)
    calls = w.json("compare", 1, 1, "--calls=old")["calls"]
    w.run("record", "--remove=old")
    assert [(call["op"], call["count"], call["result"]) for call in calls] == [
        ("_C::rms_norm", 2, "same"),
        ("_C::add_", 1, "same"),
    ]


@pytest.mark.slow
def test_a_call_for_which_the_check_has_no_memory_is_unproven(w):
    folder = Path(
        shutil.copytree(w.checkout / ".buildkit/recordings/model", w.checkout / ".buildkit/recordings/huge")
    )
    recording = documents.load(folder / "recording.json", Recording)
    spans = recording.calls[0].spans
    spans[0] = msgspec.structs.replace(spans[0], size=1 << 55)
    documents.save(folder / "recording.json", recording)
    report = w.json("compare", 1, 1, "--calls=huge", f"--op={recording.calls[0].op}", code=1)
    w.run("record", "--remove=huge")
    assert report["result"] == "unproven" and "too little memory" in report["reason"]
