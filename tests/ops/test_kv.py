import json
from pathlib import Path

import pytest

from buildkit.base.errors import UsageError
from buildkit.measure.catalogue import Catalogue
from buildkit.ops import kv

PATTERNS = Catalogue().patterns


def test_a_decode_step_is_run_at_several_lengths(ops):
    report = ops.json("kv", "--context", 1000, "--html", batch=2)
    assert [step["context"] for step in report["lengths"]] == [62, 250, 1000]
    last = report["lengths"][-1]
    # Keys and values of two sequences: 63 blocks of 16 tokens read, and one token read and written.
    assert last["kv_bytes"] == 2 * 2 * (63 * 16 + 2) * 2 * 128 * 4
    read, write, rest = (last[part]["seconds"] for part in ("read", "write", "rest"))
    assert last["kv_share"] == pytest.approx((read + write) / (read + write + rest))
    assert last["peak_share"] == pytest.approx(last["bandwidth"] / report["peaks"]["bandwidth"])
    assert (ops.folder / "buildkit-ops.html").read_text().count("<circle") == 4


@pytest.mark.slow
def test_a_device_that_cannot_write_the_cache_gives_no_figure(ops):
    assert "can do the step's kv write" in ops.run("kv", "--context", 64, faults="", code=1).stderr


def test_only_the_kernels_of_decode_steps_count_in_a_gpu_trace(ops):
    """The trace has vLLM's own cache kernels on an H200: one prefill step, then two decode steps."""
    report = ops.json("kv", "--trace", Path(__file__).parent / "data/trace-h200.json")
    assert (report["timed"], report["decode_steps"]) == ("kernels", 2)
    assert report["kv_share"] == pytest.approx(0.831, abs=0.001)


def test_nested_cpu_operators_count_once():
    spans = [
        kv.Span("user_annotation", "execute_new_0_cached_1", 0, 100),
        kv.Span("cpu_op", "vllm::unified_kv_cache_update", 10, 10),
        kv.Span("cpu_op", "_C::cpu_attn_reshape_and_cache", 12, 5),
        kv.Span("cpu_op", "_C::cpu_attention_with_kv_cache", 30, 20),
        kv.Span("cpu_op", "_C::cpu_attention_with_kv_cache", 130, 20),
    ]
    assert kv.from_trace(spans, PATTERNS).kv_share == pytest.approx(0.3)


def test_a_trace_with_no_attention_is_not_a_share_of_zero():
    with pytest.raises(UsageError, match="known to read a KV cache"):
        kv.from_trace([kv.Span("kernel", "gemm", 0, 10)], PATTERNS)


def test_a_trace_whose_kernels_have_no_durations_is_shown(ops):
    kernel = {"ph": "X", "cat": "kernel", "name": "paged_attention_v1_kernel", "ts": 1}
    trace = ops.write("trace.json", json.dumps({"traceEvents": [kernel]}))
    assert "0.0% of the device's busy time" in ops.run("kv", "--trace", trace).stdout
