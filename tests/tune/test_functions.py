"""Recording and judging functions that are no torch ops: pybind11's, nanobind's, Python's, and Triton's."""

import json
import re
import shlex
import subprocess
import sysconfig
import time

import pytest

from tests.rebuild.test_watch import watching
from tests.workspace import OUR_PACKAGES, PROJECTS, ROOT, contents, wait_for

PROGRAM = """
import contextlib, numpy, torch
from functions import _C, _nano, kernels, layers
x = numpy.random.rand(300).astype("float32")
out = numpy.zeros_like(x)
with contextlib.suppress(TypeError):
    _C.scale(out, x, "no number")
for _ in range(3):  # From the second call on, `out` holds the answer already.
    _C.scale(out, x, 3.0)
assert _nano.total(torch.from_numpy(x)) > 0 and _C.use(_C.Handle(), 4) == 4
kernels.shift(torch.randn(100))
layers.BY_NAME["mix"](torch.randn(16, 4), layers.Options(layers.Side.RIGHT, {"top": torch.randn(4)}), log=[])
"""
SCALE, TOTAL, KERNELS = "csrc/scale.cpp", "csrc/total.cpp", "functions/kernels.py"
LAYERS, SETTINGS, TABLE = "functions/layers.py", "functions/settings.py", "functions/table.json"
WRONG = [
    (SCALE, "at < count", "at < count - 1"),
    (TOTAL, "at = 0", "at = 1"),
    (KERNELS, "x * 2", "x * 2.1"),
    (LAYERS, "    log.append(options.side.name)\n", ""),
]
WRONG_ELSEWHERE = [(SETTINGS, "(1.0)", "(1.5)"), (TABLE, "8", "9")]
RIGHT = [
    (SCALE, "in[at] * factor", "in[at] * (factor - 1) + in[at]"),
    (TOTAL, "sum += in[at]", "sum += in[count - 1 - at]"),
    (KERNELS, "x * 2", "x + x"),
    (SETTINGS, "(1.0)", "(2 / 2)"),
    (LAYERS, 'x[:rows] * options.weights["top"]', 'options.weights["top"] * x[:rows]'),
    (TABLE, ": 8", ":8"),
]


def results_of(w, edits, code):
    w.git("checkout", ".")
    for edit in edits:
        w.edit(*edit)
    calls = w.rebuild("--against=1", code=code)["replay"]["calls"]
    return {call["op"].partition(":")[2]: call["result"] for call in calls}


@pytest.mark.slow
@pytest.mark.long
def test_a_wrong_edit_of_each_kind_is_refused_and_a_right_one_passes(workspace):
    w = workspace(project=PROJECTS / "functions", package="functions")
    folders = {"PACKAGES": OUR_PACKAGES.split()[0], "PYTHON_HEADERS": sysconfig.get_path("include")}
    w.configure(targets=["_C", "_nano"], cmake=folders)
    w.env["TRITON_INTERPRET"] = "1"
    w.rebuild()
    recorded = json.loads(
        w.run("record", "--json", "--op=functions.layers:mix", "--", w.python, "-Pc", PROGRAM).stdout
    )
    assert {call["op"]: call["lacks"] for call in recorded["calls"]} == {
        "functions._C:scale": None,
        "functions._C:use": "its argument arg0 holds a Handle, which cannot be kept as data",
        "functions._nano:total": None,
        "functions.kernels:shift": None,
        "functions.layers:mix": None,
    }
    assert len(recorded["calls"]) == 5
    sources = {share["op"]: share["source"] for share in recorded["shares"]}
    assert sources["functions.layers:mix"] == f"{LAYERS}:17" and sources["functions._C:scale"].startswith(
        SCALE
    )
    assert "functions._C:use" not in sources and 0 < recorded["unjudged_percent"] < 100
    before, everything = contents(w.site), ["scale", "total", "shift", "mix"]
    assert results_of(w, WRONG, code=1) == dict.fromkeys(everything, "wrong")
    elsewhere = results_of(w, WRONG_ELSEWHERE, code=1)
    assert elsewhere == {"scale": "same", "total": "same", "shift": "wrong", "mix": "wrong"}
    assert contents(w.site) == before
    assert results_of(w, RIGHT, code=0) == dict.fromkeys(everything, "same")
    assert "x + x" in (w.installed / "kernels.py").read_text()
    w.edit(LAYERS, "return 1", "return 2")
    assert "changes never_called of functions/layers.py:" in w.json("try", code=1)["replay"]["reason"]


@pytest.fixture
def pure(workspace):
    """Only the Triton kernels, as a package with nothing to compile."""
    w = workspace(project=PROJECTS / "functions", package="functions")
    w.git("rm", "-rq", "csrc", "cmake", "CMakeLists.txt")
    w.write("pyproject.toml", '[project]\nname = "functions"\nversion = "1.0"\n')
    w.append(
        "pyproject.toml",
        '[tool.setuptools]\npackages = ["functions"]\npackage-data = {functions = ["*.json"]}',
    )
    w.commit()
    w.git("tag", "-f", "v1.0")
    del w.settings["cmake"]
    w.configure(targets=None)
    return w


@pytest.mark.slow
def test_the_page_for_agents_does_what_it_says(pure):
    w = pure
    w.make_editable()
    w.env |= {"TRITON_INTERPRET": "1", "PATH": f"{w.python.parent}:{w.env['PATH']}"}
    w.write("model.py", "import torch\nfrom functions import kernels\nkernels.shift(torch.randn(200))\n")
    page = (ROOT / "docs/agents.md").read_text()
    reports = []
    for line, code in re.findall(r"^(\w.*?)\s+# exit (\d)", page, re.MULTILINE):
        program, *words = shlex.split(line.replace("mykernels/", "functions/"))
        if program == "buildkit":
            reports.append(json.loads(w.run(*words, code=int(code)).stdout))
        else:
            subprocess.run([program, *words], cwd=w.checkout, check=True)
    _, _, wrong, swept, kept = reports
    assert (wrong["error"]["kind"], wrong["replay"]["result"]) == ("wrong", "wrong")
    points = [(each["values"]["BLOCK_M"], each["result"]) for each in swept["points"]]
    assert points == [("512", "same"), ("16", "same")]
    # A busy machine can widen the margin beyond any gain, and then nothing is advised.
    advice = [] if swept["points"][0]["within_noise"] else [[f"{KERNELS}:6", "BLOCK_M = 512"]]
    assert swept["edits"] == advice
    assert kept["replay"]["result"] == "same" and kept["replay"]["change"] < 0
    assert "editable" in w.run("rebuild", "--set=BLOCK_M=8", code=2).stderr


RULED_OUT = """
@triton.constexpr_function
def limit():
    return 64
@triton.jit
def backwards(at, count):
    return count - 1 - at
"""


@pytest.mark.slow
def test_a_compiled_triton_kernel_is_followed_into_its_helper_and_shows_its_registers(pure):
    w = pure
    w.write("functions/__init__.py", "from functions import card\n")
    w.append(KERNELS, "\ndef caller(x):\n    return shift(x)\n" + RULED_OUT)
    w.edit(
        KERNELS, "    tl.store(", "    if BLOCK > limit():\n        at = backwards(at, count)\n    tl.store("
    )
    w.edit(KERNELS, "def doubled(x)", "def doubled(x, unused: tl.constexpr = 0)")
    w.rebuild()
    program = "import torch, functions.kernels as k; k.caller(torch.randn(99))"
    recorded = json.loads(w.run("record", "--json", "--no-profile", "--", w.python, "-Pc", program).stdout)
    assert [call["op"] for call in recorded["calls"]] == [
        "functions.kernels:caller",
        "functions.kernels:shift",
    ]
    assert (recorded["shares"], recorded["unjudged_percent"]) == ([], None)
    w.edit(KERNELS, "x * 2", "tl.sin(x)")
    (kernel,) = w.json("try")["replay"]["calls"][0]["kernels"]
    assert (kernel["name"], kernel["arch"], kernel["changed"]) == ("shift_kernel", "gfx942", True)
    assert kernel["moved"].startswith("VGPRs") and kernel["spills"] == 0

    w.edit(KERNELS, "return 64", "return 128")
    w.edit(KERNELS, "count - 1 - at", "count - at")
    w.edit(KERNELS, "backwards(at, count)\n", "backwards(at, 0)\n")
    # The first time, Triton's cache does not have the kernel.
    for _ in range(2):
        reason = w.json("try", code=1)["replay"]["reason"]
        assert re.match(r"the edit changes backwards of functions/kernels.py:\d+ and 1 more, which", reason)

    w.edit(KERNELS, "tl.sin(x)", "tl.sin(x, mistyped)")
    detail = w.json("try", code=1)["replay"]["calls"][0]["detail"]
    assert "`return tl.sin(x, mistyped)`: NameError('mistyped is not defined')" in detail


TUNED = """
import functools, json, pathlib
@functools.cache
def table():
    with open(pathlib.Path(__file__).with_name("table.json")) as stream:
        return {int(key): entry for key, entry in json.load(stream).items()}
def summed(x, step):
    return sum(x[at : at + step].sum() for at in range(0, len(x), step))
def total(x):
    entry = table()[min(table(), key=lambda size: abs(size - len(x)))]
    return summed(x, **entry), table()[16]
"""


@pytest.mark.slow
def test_an_edit_of_a_table_is_unproven_until_a_call_reads_a_changed_entry(pure):
    w = pure
    w.write("functions/tuned.py", TUNED)
    w.write(TABLE, '{"16": {"step": 4},\r\n"512": {"step": 64}}')
    w.rebuild()
    program = "import torch, functions.tuned as t; t.total(torch.arange(20))"
    w.run("record", "--op=functions.tuned:total", "--no-profile", "--", w.python, "-Pc", program)
    w.edit(TABLE, "64", "0")
    reason = w.json("try", code=1)["replay"]["reason"]
    assert reason == 'the edit changes the entry "512" of functions/table.json, which no judged call has used'
    w.edit(TABLE, '{"16"', '{"20": {"step": 5}, "16"')
    assert w.json("try")["replay"]["result"] == "same"


CACHED = """
import functools
@functools.cache
def rows():
    return 8
def top(x):
    return x[: rows()] * 2
"""


@pytest.mark.slow
def test_an_edit_of_a_cached_function_reaches_every_call_that_has_its_result(pure):
    w = pure
    w.write("functions/cached.py", CACHED)
    w.rebuild()
    program = "import torch, functions.cached as c; c.top(torch.randn(4, 9)), c.top(torch.randn(16, 9))"
    w.run("record", "--no-profile", "--op=functions.cached:top", "--", w.python, "-Pc", program)
    w.edit("functions/cached.py", "return 8", "return 4")
    assert [call["result"] for call in w.json("try", code=1)["replay"]["calls"]] == ["same", "wrong"]
    w.edit("functions/cached.py", "return 4", "return 2 * 4")
    assert [call["result"] for call in w.json("try")["replay"]["calls"]] == ["same", "same"]


DECORATED = """
def tuned(configs):
    return lambda function: function
def tiles(has_card=False):
    if has_card:
        return [64]
    return [8]
@tuned([tile * 2 for tile in tiles()])
def forward(x):
    if x.requires_grad:
        return x * 2 + BIAS
    return x * 3
if tiles() == [64]:
    BIAS = 5
else:
    BIAS = 6
"""


@pytest.mark.slow
def test_an_import_proves_only_the_lines_that_it_runs_and_a_call_keeps_its_need_of_gradients(pure):
    w = pure
    w.write(path := "functions/decorated.py", DECORATED)
    w.rebuild()
    program = "import torch, functions.decorated as d; d.forward(torch.randn(9, requires_grad=True))"
    w.run("record", "--no-profile", "--op=functions.decorated:forward", "--", w.python, "-Pc", program)
    for old, new in {
        "[64]": "[32]",
        "[8]": "[4]",
        "x * 2": "x + x",
        "x * 3": "x * 4",
        "= 6": "= 2 * 3",
    }.items():
        w.edit(path, old, new)
    assert f"changes forward of {path}:12 and 1 more, which" in w.json("try", code=1)["replay"]["reason"]
    w.edit(path, "BIAS = 5", "BIAS = 7")
    assert f"changes BIAS of {path}:14 and 2 more, which" in w.json("try", code=1)["replay"]["reason"]


LIBRARY = """
import os
GAIN = float(os.environ["GAIN"])
print(os.getpid(), file=open(__file__ + ".log", "a"), flush=True)
"""
AMPLIFIER = """
import os
os.environ.setdefault("GAIN", "2")
import library
from functions import kernels
print(os.getpid(), file=open(library.__file__ + ".users", "a"), flush=True)
def amplified(x):
    return kernels.shift(x * library.GAIN)
"""


@pytest.mark.slow
def test_a_watch_imports_libraries_ahead_and_still_sees_each_edit(pure):
    w = pure
    w.env["TRITON_INTERPRET"] = "1"
    (w.site / "library.py").write_text(LIBRARY)
    w.write("functions/amplifier.py", AMPLIFIER)
    w.rebuild()
    program = "import torch, functions.amplifier as a; a.amplified(torch.randn(99))"
    recorded = w.run("record", "--op=functions.amplifier:amplified", "--", w.python, "-Pc", program).stdout
    assert re.search(r"%\s+shift\s+functions/kernels.py:20\n", recorded)

    def pids(kind):
        return (w.site / f"library.py.{kind}").read_text().split()

    with watching(w, words=("try", "--watch")) as watch:

        def tried(*edits):
            wait_for(lambda: len(pids("log")) > len(pids("users")) >= 2)
            ahead = pids("log")[-1]
            for each in edits:
                w.edit(*each)
            return watch.next()["replay"], pids("users")[-1] == ahead

        assert watch.next()["up_to_date"]
        replay, was_ahead = tried((SETTINGS, "(1.0)", "(1.5)"))
        assert (replay["result"], was_ahead, len(replay["calls"])) == ("wrong", True, 1)
        assert replay["skipped"][0]["reason"] == "it is judged as part of functions.amplifier:amplified"
        # The library has read the old value.
        replay, was_ahead = tried(("functions/amplifier.py", '"2"', '"3"'), (SETTINGS, "(1.5)", "(1.0)"))
        assert (replay["result"], was_ahead) == ("wrong", False)


# Compiles as a launch does, for a card that is not here, and prints the constants in the kernel's IR.
COMPILE = """
import re, triton
from triton.backends.compiler import GPUTarget
from functions import kernels
types = {"out": "*fp32", "x": "*fp32", "count": "i32", "BLOCK": "constexpr"}
source = triton.compiler.ASTSource(kernels.shift_kernel, types, {"BLOCK": 64})
print(*re.findall(r"dense<(\\S+)e", triton.compile(source, GPUTarget("hip", "gfx942", 64)).asm["ttir"]))
"""


@pytest.mark.slow
def test_triton_s_cache_outlives_an_edit_and_is_caught(pure, alone):
    w = pure
    w.rebuild()
    assert "1.000000" in w.service(COMPILE)
    assert w.json("verify", "--idle")["gates"][4]["status"] == "pass"
    time.sleep(0.02)
    w.edit(SETTINGS, "(1.0)", "(1.5)")
    assert "1.500000" in w.run("try", "--", w.python, "-Pc", COMPILE).stdout
    assert w.rebuild()["installed_files"] == ["settings.py"]
    assert "1.000000" in w.service(COMPILE), "Triton has mended its cache's key"

    error = w.json("verify", "--idle", code=1)["error"]
    assert "holds shift_kernel, from before settings.py changed" in error["message"]
    subprocess.run(re.search("`(rm .*)`", error["hint"])[1], shell=True, check=True)
    assert "1.500000" in w.service(COMPILE)
    assert w.json("verify", "--idle")["gates"][4]["status"] == "pass"


def test_sources_that_nothing_compiles_are_refused_unless_they_are_another_project_s(pure):
    pure.write("native/kernel.cu", "")
    assert "name native/kernel.cu under exclude" in pure.rebuild(code=2)["error"]["hint"]
    pure.configure(exclude=["native/"])
    pure.rebuild()
    pure.configure(exclude=None)
    pure.write("native/pyproject.toml", "")
    assert list(pure.rebuild("--force")["targets"]) == ["functions"]


def test_gate_3_says_why_it_cannot_judge_a_package_with_no_library(pure):
    pure.rebuild()
    assert "has no library to look for" in pure.json("verify", "--require=3", code=1)["error"]["message"]


@pytest.mark.slow
def test_a_reference_gets_a_function_s_own_arguments_and_a_watch_sees_its_edits(pure):
    w = pure
    source = "def scaled(x, by):\n    return {'out': x * by['factor'] * 2}\n"
    w.write(path := "functions/scaling.py", source)
    w.write("truth.py", "def scaled(x, by):\n    import formula\n    return formula.scaled(x, by)\n")
    w.write("formula.py", source)
    w.rebuild()
    w.append("buildkit.toml", '[check.scaled]\nreference = "truth:scaled"\n')
    program = "import numpy, functions.scaling as s; s.scaled(numpy.random.rand(99), {'factor': 3})"
    w.run("record", "--no-profile", "--op=functions.scaling:scaled", "--", w.python, "-Pc", program)
    w.edit(path, "* 2", "* 2.0")
    with watching(w, words=("try", "--watch")) as watch:
        assert watch.next()["replay"]["result"] == "same"
        w.edit("formula.py", "* 2", "* 4")
        w.edit(path, "* 2.0", "* (1 + 1)")
        assert watch.next()["replay"]["result"] == "wrong"


TIRING = """calls = []
def tiring(x):
    calls.append(1)
    assert len(calls) < 60
    return x * 2
def steady(x):
    return x * 2
"""


@pytest.mark.slow
def test_a_limit_on_the_slowdown_is_not_met_by_the_calls_that_could_be_timed(pure):
    w = pure
    w.write(path := "functions/pair.py", TIRING)
    w.rebuild()
    program = "import torch, functions.pair as p; p.tiring(p.steady(torch.randn(99)))"
    ops = "--op=functions.pair:tiring", "--op=functions.pair:steady"
    w.run("record", "--no-profile", *ops, "--", w.python, "-Pc", program)
    w.write(path, TIRING.replace("x * 2", "x + x"))
    error = w.json("try", "--max-slowdown=900", code=1)["error"]
    assert error["kind"] == "unproven" and "timed: functions.pair:tiring" in error["message"]
