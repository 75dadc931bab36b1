"""`compare` and `sweep` under any benchmark, with no service."""

import json

import pytest

from buildkit.base.errors import UsageError
from buildkit.measure import figures, noise, turns
from tests.workspace import BUILDKIT, contents

NORM = "csrc/cpu/norm.cpp"
# Its figure is the sum of the marks in the library that it loads. FIGURES is what it prints.
BENCHMARK = """
import ctypes, importlib.util, json, os, re, sys, time
path = "".join(sys.argv[2:]) or importlib.util.find_spec("tiny._C").origin
ctypes.CDLL(path)
marks = sum(mark[0] for mark in set(re.findall(rb"(.)\\xa1\\xed\\x5e", open(path, "rb").read(), re.S)))
print("warming up {", json.dumps(eval(os.environ["FIGURES"])), sep="\\n")
google = {"context": {}, "benchmarks": [{"name": "BM", "real_time": marks, "time_unit": "us"}]}
if sys.argv[1] != "-":
    json.dump(google, open(sys.argv[1], "w"))
"""


@pytest.fixture
def sized(cpu):
    cpu.edit(NORM, "MARK(3)", "MARK(SIZE)")
    cpu.write(NORM, "#define SIZE 30\n" + (cpu.checkout / NORM).read_text())
    cpu.rebuild()
    cpu.env["FIGURES"] = '{"batch": 8, "kernel": {"time_us": marks}}'
    return cpu


def test_any_benchmark(sized):
    cpu, installed = sized, contents(sized.site, times=True)
    command = ["--", cpu.python, "-BPc", BENCHMARK, cpu.root / "out.json"]
    swept = json.loads(cpu.run("sweep", "--set=SIZE=60,10", "--runs=2", "--json", *command).stdout)
    assert [point["values"] for point in swept["points"]] == [{"SIZE": "10"}, {"SIZE": "60"}]
    assert (swept["metric"], swept["edits"]) == ("kernel.time_us", [[f"{NORM}:1", "#define SIZE 10"]])
    assert not swept["checked"] and [point["build"] for point in swept["points"]] == [2, None]

    report = json.loads(
        cpu.run("compare", "1", swept["points"][0]["build"], "--runs=2", "--json", *command).stdout
    )
    time = report["metrics"]["kernel.time_us"]
    assert time["b"]["mean"] - time["a"]["mean"] == -30 and not time["within_noise"]
    assert report["metrics"].keys() == {"batch", "kernel.time_us", "BM.real_ns", "workload_seconds"}
    assert [run["build"] == 1 for run in report["runs"]] == [True, False, False, True]
    assert contents(cpu.site, times=True) == installed

    (elsewhere := cpu.root / "elsewhere/tiny").mkdir(parents=True)
    (elsewhere / cpu.library().name).write_bytes(cpu.library().read_bytes())
    assert (
        "is not build 2's"
        in cpu.run("compare", "1", "2", *command, elsewhere / cpu.library().name, code=1).stderr
    )
    assert "exited with 1" in cpu.run("compare", "1", "2", "--", "false", code=1).stderr
    assert "buildkit record -- COMMAND" in cpu.run("compare", "1", "2", "--calls=any", code=2).stderr
    assert "--runs is for a command" in cpu.run("compare", 1, 2, "--calls=any", "--runs=3", code=2).stderr
    assert "--cache is for a replay" in cpu.run("compare", 1, 2, "--cache=cold", "--", "true", code=2).stderr


@pytest.mark.slow
def test_a_sweep_ranks_by_a_figure_whose_direction_is_known(sized):
    def sweep(figures, *options, code=0):
        command = ["--", sized.python, "-Pc", BENCHMARK, "-"]
        return sized.run(
            "sweep", "--set=SIZE=60,10", "--runs=2", *options, *command, code=code, FIGURES=figures
        )

    # It asks before it builds.
    asked = sweep('{"score": marks}', code=2).stderr
    assert "--metric score:min" in asked and len(sized.json("history")["builds"]) == 1
    best = sweep('{"score": marks}', "--metric=score:max").stdout
    assert "#define SIZE 60" in best and "results were not checked" in best
    assert "#define SIZE 10" in sweep('{"timestamp": time.time(), "ms_per_step": f"{marks}.000"}').stdout
    shown = sized.run(
        "compare", 1, 2, "--runs=2", "--", sized.python, "-Pc", BENCHMARK, "-", FIGURES='{"score": marks}'
    )
    (row,) = (line for line in shown.stdout.splitlines() if "score" in line)
    assert "+" in row and "better" not in row and "worse" not in row


@pytest.mark.slow
def test_a_benchmark_may_print_more_than_fits_in_memory(sized):
    # It does so in A's counted run, which follows the two that warm up.
    is_third = f"echo >> '{sized.root}/runs'; [ $(wc -l < '{sized.root}/runs') = 3 ]"
    flood = """yes "$(printf '%0999d' 0 | tr 0 x)" | head -c 150000000"""
    chatty = f"""{is_third} && {flood} && touch '{sized.root}/flooded'; echo; echo '{{"time_us": 5}}'"""
    capped = ["prlimit", "--data=140000000", *BUILDKIT]
    done = sized.run("compare", 1, 1, "--runs=1", "--json", "--", "sh", "-c", chatty, command=capped)
    assert (sized.root / "flooded").exists()
    assert json.loads(done.stdout)["metrics"]["time_us"]["a"]["mean"] == 5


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
        (
            '{"M": 16, "time_us": 9}\n{"M": 4096, "time_us": 900}\n{"M": 16, "time_us": 11}',
            {"M=16.M": 16, "M=16.time_us": 10, "M=4096.M": 4096, "M=4096.time_us": 900},
        ),
        (
            '[{"M": 16.0, "us": 9}, {"M": 64.0, "us": 90}]',
            {"M=16.M": 16, "M=16.us": 9, "M=64.M": 64, "M=64.us": 90},
        ),
        ('{"time_ms": "5.000"}', {"time_ms": 5}),
    ],
)
def test_the_numbers_in_an_output(text, numbers):
    assert figures.read(text).numbers == numbers


@pytest.mark.parametrize(
    "text", ['{"time_ms": "5,0"}', '{"time_ms": null}', "{'time_ms': 5}", '{"time_ms": 5,}', "{“time_ms”: 5}"]
)
def test_a_figure_that_cannot_be_read_is_named(text, tmp_path):
    found = figures.read(text)
    assert not found.numbers and "time_ms" in found.unread[0]


def test_a_results_file_as_people_save_it(tmp_path):
    (path := tmp_path / "results.json").write_text('\ufeff{"time_ms": 5}\r\n')
    assert figures.of_file(path).numbers == {"time_ms": 5}
    for content in (
        '{"time_ms": 5}'.encode("utf-16"),
        b'{"time_ms": 5, "time_ms": 6}',
        b'{"time_ms": 5',
        b"",
    ):
        path.write_bytes(content)
        with pytest.raises(UsageError, match="is not JSON in UTF-8"):
            figures.of_file(path)


@pytest.mark.parametrize(
    ("way", "names"),
    [
        (False, "ms_per_step latency_ms gemm.time_us timeMs mean_ttft_ms t.median_s"),
        (True, "tokens_per_second tokens/s output_throughput tflops"),
        (None, "timestamp score start_time std_ms gb_s M loss time_limit"),
    ],
)
def test_a_direction_is_assumed_only_where_the_name_leaves_no_doubt(way, names):
    assert {name: figures.is_more_better(name) for name in names.split()} == dict.fromkeys(names.split(), way)


def test_pairs_show_what_drift_hides():
    a, b = [100, 150, 200, 250, 300], [120, 171, 219, 270, 321]
    found = noise.paired(a, b)
    assert not found.within_noise and found.margin < found.detectable < found.change


def test_a_negative_figure_that_grows_has_a_positive_change():
    assert noise.paired([-10, -10], [-5, -5]).change == 50


def test_a_twin_widens_the_margin_of_a_replay():
    def timing(twin):
        blocks = [noise.Block([1], [twin], [b]) for b in (1.08, 1.1, 1.12) * 2]
        found = noise.of_blocks(blocks, on_cpu=False, shared=True)
        return found.change, found.margin, found.within_noise

    assert (timing(1), timing(1.1)) == ((9.988, 1.699, False), (9.988, 12.182, True))


def test_each_side_gets_its_own_results_whatever_the_order():
    clock = iter(range(4))
    assert turns.take(lambda _: next(clock), turns.alternating(2)) == [[0, 3], [1, 2]]
