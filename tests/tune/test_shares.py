"""Where the time goes: what the recorder samples, and the shares that are made of it."""

import importlib
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from buildkit.model.replay import Call
from buildkit.tune import shares
from buildkit.workers.channel import PROBES

# 3 parts of the time go to `slow`, 1 to `quick` and 4 to neither. Halfway, the program profiles itself.
PROGRAM = """
import sys, time, torch, recorded_times
def work(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass
times = recorded_times.Times(sys.argv[1], is_wanted=True)
times.run("quick", work, [0.15], {})
times.end_warm_up()
for _ in range(40):
    times.run("slow", lambda: (work(0.003), times.run("quick", work, [0.001], {})), (), {})
    with times.span(recorded_times.RECORDING):
        work(0.002)
    work(0.004)
with torch.autograd.profiler.profile(use_kineto=True) as theirs:
    times.run("slow", torch.ones, [3], {})
assert any(event.name == "aten::ones" for event in theirs.function_events)
"""


def collected(folder, calls, notes=()):
    (folder / "times").mkdir(exist_ok=True)
    (folder / "times/given").write_text(
        "".join(f"{json.dumps(each)}\n" for each in notes) + '{"rows": [["cut'
    )
    said = []
    session = SimpleNamespace(project=None, events=SimpleNamespace(warn=said.append))
    return {
        (each.op, each.kernel): each.percent for each in shares.collect(session, None, folder, calls)
    }, said


def test_on_the_host_a_share_is_of_the_thread_s_time(tmp_path):
    (tmp_path / "times").mkdir()
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], cwd=PROBES, check=True)
    found, (warning,) = collected(tmp_path, [Call("slow", {}, []), Call("quick", {}, [])])
    assert found == pytest.approx({("slow", None): 37.5, ("quick", None): 12.5, (None, None): 50}, abs=4)
    assert "started a profiler of its own" in warning


def test_a_kernel_belongs_to_the_innermost_call_that_launched_it(monkeypatch):
    monkeypatch.syspath_prepend(PROBES)
    times = importlib.import_module("recorded_times")

    def event(place, name, correlation, start, length):
        facts = {"name": name, "correlation_id": correlation, "start_ns": start, "duration_ns": length}
        facts["device_type"] = SimpleNamespace(name=place)
        return SimpleNamespace(**{key: lambda value=value: value for key, value in facts.items()})

    launches = [event("CPU", "cudaLaunchKernel", start, start, 2) for start in (12, 22, 32, 52)]
    # They run long after their launches.
    kernels = [event("CUDA", "k", start, 900, start) for start in (12, 22, 32, 52)]
    others = [event("CUDA", "Memcpy DtoD", 12, 900, 5), event("CPU", "Activity Buffer Request", 22, 60, 1)]
    spans = [times.Span(20, 30, "inner"), times.Span(10, 40, "outer")]
    found = times.by_launcher([*launches, *kernels, *others], spans)
    assert found == {("outer", "k"): 44, ("inner", "k"): 22, ("", "k"): 52}


def test_graphs_pauses_the_warm_up_and_calls_without_data(tmp_path):
    def window(weight, *rows):
        return {"on_card": True, "weight": weight, "rows": rows}

    notes = [
        window(1, ["norm", "void rms<4>(float*)", 9], ["mix", "fill", 1], ["", "fill", 3], ["", "other", 70]),
        {"is_warm": True},
        window(2, ["a graph", "void rms<8>(float*)", 10], ["a graph", "fill", 20], ["a graph", "gemm", 20]),
        {"on_card": False, "weight": 1, "rows": [["mix", "", 1000]]},
    ]
    calls = [Call("norm", {}, [], 3), Call("norm", {}, [], 1, lacks="too large"), Call("mix", {}, [])]
    assert list(collected(tmp_path, calls, notes)[0].items()) == [
        (("norm", "rms"), 15),
        (("mix", "fill"), 10),
        ((None, "gemm"), 40),
        ((None, "fill"), 30),
        ((None, "rms"), 5),
    ]
