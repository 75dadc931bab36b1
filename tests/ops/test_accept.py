"""`ops accept`. The results in data/ are those of a real vLLM on a CPU: 4 sequences at once, then 16."""

import json
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from buildkit.base.errors import UsageError
from buildkit.ops import accept, plan
from buildkit.ops.observations import Card, Machine

DATA = Path(__file__).parent / "data"
EXAMPLE = Path(__file__).parents[2] / "docs/acceptance-plan.toml"
REAL = json.loads((DATA / "baseline-c8.json").read_text())
CPU_PLAN = f"""
[devices]
name = "cpu"
count = 1
[operators]
core = ["aten::mm", "aten::rms_norm"]
[performance]
concurrency = [8, 16]
baseline = "{DATA}/baseline-*.json"
candidate = "{DATA}/candidate-*.json"
ttft_down_percent = 10
throughput_up_percent = 10
[stability]
results = "{DATA}/soak.json"
hours = 0.002
max_decline_percent = 50
"""


def result(level=8, ttft=1.0, throughput=1.0, **changes):
    """A real result with its figures scaled."""
    scaled = {
        "mean_ttft_ms": REAL["mean_ttft_ms"] * ttft,
        "output_throughput": REAL["output_throughput"] * throughput,
    }
    return REAL | {"max_concurrency": level} | scaled | changes


def hourly(hours=72):
    dates = (datetime(2026, 1, 1) + timedelta(hours=hour, minutes=hour) for hour in range(hours))
    return [result(date=f"{date:%Y%m%d-%H%M%S}", duration=3600) for date in dates]


def runs(results):
    return [accept.run_from(f"r{number}.json", each) for number, each in enumerate(results)]


def failures(findings):
    return "; ".join(finding.text for finding in findings if not finding.passed)


def statuses(report):
    return [gate["status"] for gate in report["gates"]]


def test_real_results_pass_all_four_gates(ops):
    ops.write("plan.toml", CPU_PLAN)
    report = ops.json("accept", "plan.toml", "--html", "page.html")
    assert (report["accepted"], statuses(report)) == (True, ["pass"] * 4)
    assert "<svg" in (ops.folder / "page.html").read_text()


def test_real_results_fail_the_other_way_round_and_stop_the_run(ops):
    swapped = (
        CPU_PLAN.replace("baseline-", "x-").replace("candidate-", "baseline-").replace("x-*", "candidate-*")
    )
    ops.write("plan.toml", swapped)
    report = ops.json("accept", "plan.toml", "--gate", "G3", "--gate", "g4", code=1)
    assert statuses(report) == ["not run", "not run", "fail", "not run"]
    assert len(report["gates"][2]["failures"]) == 4


@pytest.mark.slow
def test_the_example_plan(ops):
    shutil.copy(EXAMPLE, ops.folder / "plan.toml")
    for level in (8, 16):
        ops.write(f"baseline/{level}.json", json.dumps(result(level)))
        ops.write(f"candidate/{level}.json", json.dumps(result(level, ttft=0.75, throughput=1.29)))
    ops.write("soak/all.json", "\n".join(map(json.dumps, hourly())))
    report = ops.json("accept", "plan.toml", "--gate", "G3", "--gate", "G4")
    assert (report["accepted"], statuses(report)) == (False, ["not run", "not run", "pass", "pass"])

    report = ops.json("accept", "plan.toml", faults="", code=1)
    assert statuses(report) == ["fail", "not run", "not run", "not run"]
    assert report["gates"][0]["failures"] == [
        "2 found, 8 ordered",
        "Toy T100-X found, MLU590 ordered",
        "17.2 GB on the smallest, 80 GB ordered",
    ]


def test_a_core_operator_that_is_red_or_absent_fails_g2(ops):
    ops.write("plan.toml", '[operators]\ncore = ["aten::relu", "aten::gelu.out", "_C::rms_norm"]')
    report = ops.json("accept", "plan.toml", "--gate", "G2", faults="relu=wrong gelu.out=fallback", code=1)
    assert [text.split()[0] for text in report["gates"][1]["failures"]] == ["_C::rms_norm", "aten::relu"]


@pytest.mark.parametrize(
    ("names", "ordered", "passes"),
    [
        (["MLU590-M9", "MLU590-H8"], "mlu590", True),
        (["MLU590-M9", "MLU370-X8"], "MLU590", False),
        (["NVIDIA A100"], "A10", False),
        (["K100_AI"], "K100 AI", True),
    ],
)
def test_every_card_must_be_the_model_ordered(names, ordered, passes):
    machine = Machine("x", "CUDA", [Card(name, 0) for name in names], "", "", "")
    assert (not failures(accept.devices(plan.Devices(ordered, len(names)), machine))) == passes


@pytest.mark.parametrize(
    ("at_16", "words"),
    [
        ({"ttft": 0.76}, "down 24.0% (agreed: down at least 25%)"),
        ({"throughput": 1.28}, "up 28.0% (agreed: up 29 to 40%)"),
        ({"throughput": 1.41}, "up 41.0% (agreed: up 29 to 40%)"),
        ({"level": 32}, "no candidate result"),
        ({"completed": 15, "failed": 1}, "15 of 16 requests completed"),
        ({"total_output_tokens": 90}, "not the same work"),
    ],
)
def test_one_bad_level_fails_g3(at_16, words):
    good = {"ttft": 0.7, "throughput": 1.3}
    candidate = runs([result(8, **good), result(**{"level": 16, **good, **at_16})])
    agreed = plan.read(EXAMPLE, []).performance
    found = failures(accept.performance(agreed, runs([result(8), result(16)]), candidate))
    assert found.startswith("concurrency 16: ")
    assert words in found


def changed(series, at, **changes):
    return [each | changes if index in at else each for index, each in enumerate(series)]


@pytest.mark.parametrize(
    ("series", "words"),
    [
        (hourly(70), "span 71.15 h"),
        (hourly(80)[:30] + hourly(80)[31:], "the longest gap is 62.0 min"),
        (changed(hourly(), [40], completed=4, failed=12), "r40.json: 4 of 16 requests"),
        (changed(hourly(), [40], total_output_tokens=87), "r40.json: streams were cut short"),
        (
            changed(hourly(), range(30, 60), output_throughput=REAL["output_throughput"] * 0.9),
            "decline of 10.0%",
        ),
        (changed(hourly(), range(69, 72), mean_ttft_ms=REAL["mean_ttft_ms"] * 1.2), "decline of 20.0%"),
        ([result(duration=72 * 3600)], "one result cannot show"),
        (changed(hourly(), [40], output_throughput=1), ""),
    ],
)
def test_what_fails_g4(series, words):
    found = failures(accept.stability(plan.read(EXAMPLE, []).stability, runs(series)[::-1]))
    assert words in found
    assert bool(found) == bool(words)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("[8, 16]", "[8]", "two levels or more"),
        ("[8, 16]", "[8, 8]", "two levels or more"),
        ("[29, 40]", "[40, 29]", "reversed"),
        ("hours = 72", "huors = 72", "Did you mean 'hours'?"),
        ("= 25 ", '= "25%" ', "performance.ttft_down_percent"),
        ('[operators]                      # G2\ndtype = "bfloat16"', "", "no [operators] table"),
    ],
)
def test_a_mistake_in_a_plan_is_refused_before_any_gate(tmp_path, old, new, words):
    (path := tmp_path / "plan.toml").write_text(EXAMPLE.read_text().replace(old, new))
    with pytest.raises(UsageError) as caught:
        plan.read(path, list(plan.GATES))
    assert words in f"{caught.value.message} {caught.value.hint}"
