"""`compare` and `sweep` under any benchmark, with no service."""

import json

import pytest

from buildkit.verify import figures, spread

NORM = "csrc/cpu/norm.cpp"
# Its figure is the sum of the marks in the library that it loads.
BENCHMARK = """
import ctypes, glob, json, re, sys
(path,) = glob.glob(sys.argv[1] + "/_C*.so")
ctypes.CDLL(path)
marks = sum(mark[0] for mark in set(re.findall(rb"(.)\\xa1\\xed\\x5e", open(path, "rb").read(), re.S)))
print("warming up {", json.dumps({"batch": 8, "kernel": {"time_us": marks}}), sep="\\n")
google = {"context": {}, "benchmarks": [{"name": "BM", "real_time": marks, "time_unit": "us"}]}
json.dump(google, open(sys.argv[2], "w"))
"""


def test_any_benchmark(cpu):
    cpu.edit(NORM, "MARK(3)", "MARK(SIZE)")
    cpu.write(NORM, "#define SIZE 30\n" + (cpu.checkout / NORM).read_text())
    cpu.rebuild()
    command = ["--", cpu.python, "-c", BENCHMARK, cpu.installed, cpu.root / "out.json"]
    swept = json.loads(cpu.run("sweep", "--set=SIZE=60,10", "--runs=2", "--json", *command).stdout)
    assert [point["values"] for point in swept["points"]] == [{"SIZE": "10"}, {"SIZE": "60"}]
    assert (swept["metric"], swept["edits"]) == ("kernel.time_us", [[f"{NORM}:1", "#define SIZE 10"]])

    report = json.loads(
        cpu.run("compare", "1", swept["points"][1]["build"], "--runs=2", "--json", *command).stdout
    )
    time = report["metrics"]["kernel.time_us"]
    assert time["b"]["mean"] - time["a"]["mean"] == 30 and not time["within_noise"]
    assert report["metrics"].keys() == {"batch", "kernel.time_us", "BM.real_ns", "workload_seconds"}
    assert 30 in cpu.marks() and cpu.json("status")["up_to_date"]

    (elsewhere := cpu.root / "elsewhere/tiny").mkdir(parents=True)
    (elsewhere / cpu.library().name).write_bytes(cpu.library().read_bytes())
    assert (
        "is not build 2's"
        in cpu.run("compare", "1", "2", *command[:-2], elsewhere, command[-1], code=1).stderr
    )
    assert "exited with 1" in cpu.run("compare", "1", "2", "--", "false", code=1).stderr
    assert "compare A B -- COMMAND" in cpu.run("compare", "1", "2", "--calls=any", code=2).stderr
    assert 30 in cpu.marks()


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ('log\n{"ms": 1}\nresult: {"ms": 3, "ok": true, "bad": NaN}\r\n', {"ms": 2}),
        ('[\n {"name": "a", "us": [1, 2, 9]},\n {"us": 4}\n]', {"a.us": 2, "[1].us": 4}),
        (
            '{"machine_info": {"cpus": 2}, "benchmarks": [{"name": "t", "stats": {"median": 5}}]}',
            {"t.median_s": 5},
        ),
        ("[1/2] building {x}", {}),
    ],
)
def test_the_numbers_in_an_output(text, numbers):
    assert figures.read(text) == numbers


def test_pairs_show_what_drift_hides():
    a, b = [100, 150, 200, 250, 300], [120, 171, 219, 270, 321]
    found = spread.paired(a, b)
    assert not found.within_noise and found.margin < found.detectable < found.change
