"""Gates 6 and 7 on logs, and on traces and results that real vLLM and torch wrote."""

import contextlib
import gzip
import json
import os
import time
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from buildkit.base.errors import UsageError
from buildkit.measure import serving
from buildkit.model.config import ResultsConfig
from buildkit.model.gate import conclude
from buildkit.verify import launches, log

DATA = Path(__file__).parent / "data"
FAST = "_Z10scale_fastIfLi2EEvPKT_PS0_i"
TAKEN = "DCU_KERNEL_DIAG selected=True shape=(1, 4096) dtype=torch.float16"
MISSED = "DCU_KERNEL_DIAG selected=False shape=(8, 4096) dtype=torch.float16"


def told(findings):
    gate = conclude(6, findings)
    return gate.status, "\n".join(gate.evidence)


def from_log(path, content, installed_at=None, **expect):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return told(log.judge(path, "DCU_KERNEL_DIAG", expect, installed_at or time.time() - 60, "DIAG=1"))


def from_trace(path=DATA / "trace-cuda-h100.json", names=(), changed=(), cpu=False, since=0, **expect):
    return told(launches.judge([path], launches.Wanted(names, changed, ["_k::scale"], cpu, expect), since))


def stamped(seconds_ago):
    return time.strftime("INFO %m-%d %H:%M:%S [core.py:1] ", time.localtime(time.time() - seconds_ago))


@pytest.mark.parametrize(
    ("expect", "status"),
    [
        ({}, "pass"),
        ({"shape": "(1, 4096)", "dtype": "torch.float16"}, "pass"),
        ({"shape": "1,4096", "dtype": "float16"}, "pass"),
        ({"shape": "(8, 4096)"}, "fail"),
        ({"shape": "(1, 409)"}, "fail"),
        ({"dtype": "bfloat16"}, "fail"),
        ({"kernel": "gemm"}, "fail"),
    ],
)
def test_log_fields(tmp_path, expect, status):
    found, text = from_log(
        tmp_path / "log", f"\x1b[0;36m(Worker pid=7)\x1b[0m {TAKEN}\n{MISSED}\n{MISSED}", **expect
    )
    assert found == status
    assert "2 fallbacks: selected=False shape=(8, 4096)" in text


@pytest.mark.parametrize(
    "content",
    [f"\ufeff{TAKEN}\r\n".encode(), gzip.compress(TAKEN.encode(), mtime=0), b"\xc3\x28\0" + TAKEN.encode()],
)
def test_log_as_people_save_it(tmp_path, content):
    assert from_log(tmp_path / "log", content, dtype="float16")[0] == "pass"


def test_a_mention_of_the_switch_is_no_marker(tmp_path):
    status, text = from_log(tmp_path / "log", "env VLLM_DCU_KERNEL_DIAG=1 selected=True\n")
    assert (status, "has no DCU_KERNEL_DIAG line" in text) == ("fail", True)


def test_old_lines_in_an_appended_log_prove_nothing(tmp_path):
    before = f"{stamped(600)}start\n{TAKEN}\n{stamped(5)}start\n"
    status, text = from_log(tmp_path / "log", before)
    assert (status, "older than the install" in text) == ("fail", True)
    assert from_log(tmp_path / "log", before + MISSED)[0] == "fail"
    status, text = from_log(tmp_path / "log", before + TAKEN)
    assert (status, "1 line older than the install left out" in text) == ("pass", True)
    assert "older than the install" in from_log(tmp_path / "log", TAKEN, time.time() + 5)[1]


def test_a_large_log_is_streamed(tmp_path):
    with open(path := tmp_path / "log", "wb") as stream:
        stream.seek(200_000_000)
        stream.write(TAKEN.encode())
    tracemalloc.start()
    status = told(log.judge(path, "DCU_KERNEL_DIAG", {}, 0, ""))[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (status, peak < 30e6) == ("pass", True)


def test_trace_ties_launches_to_shapes_and_counts_fallbacks():
    status, text = from_trace(changed=[FAST])
    assert status == "pass"
    assert "scale_fast<float, 2> was launched 2 times: _k::scale(float[128]) ×1, a graph replay" in text
    assert "1 fallback: _k::scale(float[100]) ×1" in text


@pytest.mark.parametrize(
    ("options", "status", "said"),
    [
        ({"names": ["scale_fast"], "shape": "128", "dtype": "torch.float32"}, "pass", "launched 1 time"),
        ({"names": ["scale_fast<float,2>"]}, "pass", "launched 2 times"),
        ({"names": ["scale_fast"], "shape": "(100,)"}, "fail", "not seen with shape=(100,)"),
        ({"names": ["scale_fast"], "shape": "64"}, "unproven", "graph replay"),
        ({"names": ["scale"]}, "fail", "2 fallbacks"),
        ({"names": ["scale_fast", "gemm"]}, "fail", "gemm was never launched"),
        ({"changed": [FAST.replace("Li2", "Li4")]}, "fail", "only the unchanged scale_fast<float, 2>"),
        ({}, "unproven", "changed no kernel"),
    ],
)
def test_trace_verdicts(options, status, said):
    found, text = from_trace(**options)
    assert (found, said in text) == (status, True), text


def trace_of(path, *launches_):
    """Each launch is a kernel's name, and the shape of the call that made it."""
    events = []
    for number, (name, shape) in enumerate(launches_, 1):
        shapes = {"Input Dims": [shape], "Input type": ["float"]}
        for cat, title, more in (("cpu_op", "_k::scale", shapes), ("kernel", name, {})):
            events.append(
                {"ph": "X", "cat": cat, "name": title, "ts": 1, "args": {"External id": number, **more}}
            )
    path.write_text(json.dumps({"traceEvents": events}))
    return path


def test_a_kernel_is_known_by_its_whole_name_and_listed_by_its_own_shapes(tmp_path):
    fused = (
        "std::enable_if<((({0})>(0)))&&T<c10::Half>::exists, void>::type vllm::fused<c10::Half, {0}>(float*)"
    )
    launched = [("_Z14gemm_referencePci.kd", [1]), (fused.format(8), [8]), (fused.format(0), [3])]
    path = trace_of(tmp_path / "trace.json", *launched)
    assert from_trace(path, names=["gemm"])[0] == "fail"
    assert from_trace(path, names=["gemm_reference"])[0] == "pass"
    status, text = from_trace(path, names=["fused"], shape="8")
    assert status == "pass" and text.startswith("vllm::fused<c10::Half, 8> was launched 1 time")


@pytest.mark.parametrize(
    "event",
    [
        b'"name": "a\x01\n\tb", "pid": 1',
        b'"name": "\xb2\xe2", "pid": 1',
        b'"name": "say "hello" \\d", "pid": 1',
        b'"name": "a", "dur": inf, "args": {"bandwidth": -nan, "list": [Infinity, 1]}',
        b'"name": "a", "args": {"id": 18446744073709551615}',
    ],
)
def test_one_bad_event_does_not_spoil_a_trace(tmp_path, event):
    head, mark, tail = (DATA / "trace-cuda-h100.json").read_bytes().rpartition(b'"ph": "X",')
    bad = b'"ph": "X", "cat": "user_annotation", "ts": 9e18, ' + event + b"}, {"
    (tmp_path / "trace.json").write_bytes(head + bad + mark + tail)
    assert mark and from_trace(tmp_path / "trace.json", changed=[FAST]) == from_trace(changed=[FAST])


def test_on_the_cpu_an_op_is_its_kernel():
    path = DATA / "trace-vllm-cpu.json.gz"
    assert from_trace(path, ["rms_norm"], cpu=True, shape="(5, 576)")[0] == "pass"
    assert from_trace(path, ["rms_norm"], cpu=True, shape="(6, 576)")[0] == "fail"
    assert from_trace(path, ["gelu_new"], cpu=True)[0] == "fail"
    # For device code, a call of the op shows nothing.
    assert from_trace(path, ["rms_norm"])[0] == "unproven"


def test_a_fresh_copy_of_old_evidence_is_still_old(tmp_path):
    for name in ("trace-cuda-h100.json", "bench-c1.json"):
        (tmp_path / name).write_bytes((DATA / name).read_bytes())
        os.utime(tmp_path / name, (3e9, 3e9))
    assert (
        "older than the install"
        in from_trace(tmp_path / "trace-cuda-h100.json", changed=[FAST], since=2e9)[1]
    )
    assert (
        "older than the install" in told(serving.judge(tmp_path / "bench-c1.json", ResultsConfig(), 2e9))[1]
    )


def test_a_folder_of_traces_may_hold_one_without_ops(tmp_path):
    (tmp_path / "async_llm.json").write_text('{"traceEvents": []}')
    assert "holds no ops" in from_trace(tmp_path, changed=[FAST])[1]
    (tmp_path / "worker.json.gz").write_bytes(gzip.compress((DATA / "trace-cuda-h100.json").read_bytes()))
    assert from_trace(tmp_path, changed=[FAST])[0] == "pass"


@pytest.mark.parametrize(
    ("name", "agreed", "status", "said"),
    [
        ("c1", {"completed": 8, "output_tokens": 64}, "pass", "8 completed, 0 failed"),
        ("c1", {"completed": 200}, "fail", "200 were agreed"),
        ("all-fail", {"max_failed": 8}, "fail", "Not Found ×8"),
        ("engine-killed", {}, "fail", "4 failed (Internal Server Error ×4)"),
        (
            "engine-killed",
            {"max_failed": 4, "output_tokens": 128},
            "fail",
            "87 output tokens; 128 were agreed",
        ),
        ("detailed", {"reference": str(DATA / "bench-detailed.json")}, "pass", "outputs equal"),
        ("detailed", {"reference": str(DATA / "bench-engine-killed.json")}, "fail", "outputs differ"),
        ("c1", {"reference": str(DATA / "bench-detailed.json")}, "fail", "no generated text"),
    ],
)
def test_results(name, agreed, status, said):
    found, text = told(serving.judge(DATA / f"bench-{name}.json", ResultsConfig(**agreed), 0))
    assert (found, said in text) == (status, True), text


def test_appended_results_count_from_the_install_on(tmp_path):
    good, bad = (json.loads((DATA / f"bench-{name}.json").read_text()) for name in ("c1", "all-fail"))
    now, path = time.strftime("%Y%m%d-%H%M%S"), tmp_path / "results.json"
    for date, status in (("20200101-000000", "pass"), (now, "fail")):
        path.write_text(
            "\ufeff" + json.dumps(bad | {"date": date}) + "\r\n" + json.dumps(good | {"date": now}, indent=1)
        )
        assert told(serving.judge(path, ResultsConfig(), time.time() - 60))[0] == status


@settings(max_examples=200, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    name=st.sampled_from(["trace-cuda-h100.json", "bench-detailed.json"]),
    packed=st.booleans(),
    data=st.data(),
)
def test_garbled_evidence_is_judged_or_refused(tmp_path, name, packed, data):
    content = (DATA / name).read_bytes()
    content = bytearray(gzip.compress(content, mtime=0) if packed else content)
    place = data.draw(st.integers(0, len(content) - 3))
    cut = data.draw(st.booleans())
    content[place : None if cut else place + 2] = b"" if cut else data.draw(st.binary(max_size=4))
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError) if cut else contextlib.suppress(UsageError):
        from_trace(path, ["scale_fast"]) if name.startswith("trace") else serving.judge(
            path, ResultsConfig(), 0
        )
