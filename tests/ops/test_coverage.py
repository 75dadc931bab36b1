"""`ops coverage`, on CPU torch and on a PrivateUse1 device with planted faults.

Speed is taken out of the colours with `--fast 0`; test_colours.py covers it with given timings.
"""

import json
import sys

import msgspec
import pytest

from buildkit.ops import coverage
from buildkit.ops.coverage import Coverage

FAULTS = (
    "silu.out=missing gelu.out=fallback sigmoid.out=wrong relu=crash _softmax.out=dense index_select=picky"
)


@pytest.fixture(scope="module")
def cpu(coverage_once):
    return coverage_once("cpu", length=1024, heads=2, kv_heads=2)


@pytest.fixture(scope="module")
def toy(coverage_once):
    names = ["activation", "_softmax", "index_select", "aten::bmm", "c10d::allreduce_"]
    return {row["name"]: row for row in coverage_once("toy", *names, faults=FAULTS)["ops"]}


def named(report, name):
    return next(row for row in report["ops"] if row["name"] == name)


def test_every_operator_of_cpu_torch_agrees_with_its_reference(cpu):
    assert cpu["ok"]
    assert [(row["name"], row["reason"]) for row in cpu["ops"] if row["colour"] == "red"] == []
    assert len({row["category"] for row in cpu["ops"]}) == 6
    assert all(cpu["peaks"].values())


def test_collectives_run_between_two_processes(cpu):
    assert (cpu["ranks"], cpu["backend"]) == (2, "gloo")
    assert named(cpu, "c10d::allreduce_")["bound"] == "link"


def test_forced_math_attention_is_unfused_and_quadratic(cpu):
    math = named(cpu, "aten::scaled_dot_product_attention[math]")
    assert (math["colour"], math["fused"], math["quadratic"]) == ("yellow", False, True)
    assert math["scratch_bytes"] >= 2 * 1024 * 1024 * 4
    fused = named(cpu, "aten::scaled_dot_product_attention")
    assert (fused["launches"], fused["strided"]["status"]) == (1, "right")
    assert fused["scratch_bytes"] < math["scratch_bytes"] / 4


def test_an_operator_that_torch_composes_of_others_is_a_fallback(cpu):
    assert named(cpu, "aten::rms_norm")["status"] == "fallback"
    assert named(cpu, "aten::layer_norm")["colour"] == "green"


def test_an_extension_that_is_not_installed_is_listed_and_not_red(cpu):
    assert {"name": "_C::rms_norm", "category": "normalization", "reason": "vllm._C is not installed"} in cpu[
        "not_run"
    ]


def test_the_page_has_the_matrix_and_a_dot_for_each_timed_operator(cpu):
    page = cpu["html"]
    assert '<span class="badge yellow">aten::scaled_dot_product_attention[math]</span>' in page
    assert page.count("<circle") == sum(row["bound"] in ("bandwidth", "arithmetic") for row in cpu["ops"])


@pytest.mark.parametrize(
    ("name", "colour", "status", "words"),
    [
        ("aten::bmm", "green", "fast", "native"),
        ("aten::silu.out", "red", "missing", "in both layouts"),
        ("aten::gelu.out", "yellow", "fallback", "catch-all"),
        ("aten::sigmoid.out", "red", "wrong", "1 of 65536 values differ"),
        ("aten::relu", "red", "crash", "SIGSEGV"),
        ("aten::_softmax.out", "red", "layout", "wrong on strided"),
        ("aten::index_select", "yellow", "layout", "must be contiguous"),
        ("c10d::allreduce_", "red", "error", "no backend for toy"),
    ],
)
def test_each_planted_fault_gets_its_colour(toy, name, colour, status, words):
    assert (toy[name]["colour"], toy[name]["status"]) == (colour, status)
    assert words in toy[name]["reason"]


@pytest.mark.slow
def test_quieter_faults(ops):
    faults = "_softmax.out=hang silu.out=idle gelu.out=poison relu=warns index_select=missing"
    rows = ops.rows("activation", "_softmax", "index_select", "--fast", 0, "--timeout", 5, faults=faults)
    assert {name: row["status"] for name, row in rows.items() if name.startswith("aten")} == {
        "aten::_softmax.out": "hang",
        "aten::silu.out": "wrong",
        "aten::gelu.out": "fast",
        # It crashed after gelu had poisoned the process, and was cleared in a fresh one.
        "aten::sigmoid.out": "fast",
        "aten::relu": "fallback",
        "aten::index_select": "missing",
    }


@pytest.mark.slow
def test_a_fallback_sets_no_peak(ops):
    report = ops.json("coverage", "aten::bmm", faults="mm=fallback")
    assert report["peaks"]["arithmetic"] is None
    assert (report["ops"][0]["colour"], report["ops"][0]["status"]) == ("yellow", "unproven")


def test_against_fails_on_what_broke_and_shows_what_was_fixed(ops, toy):
    ops.write("old.json", json.dumps({"ops": list(toy.values())}))
    arguments = ["coverage", "silu", "gelu", "--fast", 0, "--against", "old.json"]
    report = ops.json(*arguments, faults="gelu.out=wrong", code=1)
    assert report["error"]["kind"] == "regression"
    assert [(c["name"], c["kind"], c["before"], c["after"]) for c in report["changes"]] == [
        ("aten::gelu.out", "broke", "yellow", "red"),
        ("aten::silu.out", "fixed", "red", "green"),
    ]


def test_a_time_that_moves_within_one_colour_is_a_change(toy):
    row = next(row for row in toy.values() if row["seconds"])
    old, new = (msgspec.convert({"ops": [row | {"seconds": time}]}, Coverage) for time in (49.7e-6, 84.8e-6))
    (change,) = coverage.changes(old, new, None)
    assert (change.kind, change.reason) == ("slower", "takes 1.7 times as long: 49.7 → 84.8 µs")


EXTENSION = """
import torch
library = torch.library.Library("acme", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: print("<noise>") or x + x, "CPU")
library.define("hollow(Tensor x) -> Tensor")
"""
CATALOGUE = """
[modules]
acme = ["acme"]
broken = ["broken"]
[ops."acme::twice"]
category = "activation"
setup = "x = randn(tokens, hidden)"
call = "op(x)"
reference = "2 * x"
[ops."acme::hollow"]
like = "acme::twice"
[ops."acme::forgotten"]
like = "acme::twice"
[ops."broken::op[<b>]"]
like = "acme::twice"
[ops."c10d::allreduce_"]
call = "dist.all_reduce(x) if rank == 0 else __import__('os').abort()"
"""


@pytest.mark.slow
def test_a_users_catalogue_adds_operators_and_changes_built_in_ones(ops):
    ops.write("site/acme.py", EXTENSION)
    ops.write("site/broken.py", "raise ImportError('undefined symbol: _Z3foo')")
    ops.write("more.toml", CATALOGUE)
    python = ops.write(
        "python", f'#!/bin/sh\necho hello\nPYTHONPATH=site:$PYTHONPATH exec {sys.executable} "$@"'
    )
    python.chmod(0o755)
    names = ["acme::*", "broken::*", "c10d::allreduce_", "c10d::broadcast_"]
    rows = ops.rows(
        *names, "--catalogue", "more.toml", "--python", python, "--fast", 0, "--html", "page.html"
    )
    assert rows["acme::twice"]["colour"] == "green"
    assert "Could not run 'acme::hollow'" in rows["acme::hollow"]["reason"]
    assert rows["acme::forgotten"]["reason"] == "missing: acme does not define it"
    assert "undefined symbol: _Z3foo" in rows["broken::op[<b>]"]["reason"]
    assert "SIGABRT" in rows["c10d::allreduce_"]["reason"]
    assert rows["c10d::broadcast_"]["colour"] == "green"
    assert "<b>" not in (ops.folder / "page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["aten::rms_nrom"], "Did you mean 'aten::rms_norm'?"),
        (["--size", "hiden=8"], "Did you mean 'hidden'?"),
        (["--size", "hidden=0"], "positive"),
        (["--python", "/no/python"], "does not exist"),
        (["--against", "empty.json"], "missing required field `ops`"),
        (["--device", "mlu"], "cannot use torch on mlu"),
    ],
)
def test_bad_arguments_are_named(ops, arguments, words):
    ops.write("empty.json", "{}")
    assert words in ops.run("coverage", *arguments, code=2).stderr
