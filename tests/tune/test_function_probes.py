"""What a replay of functions does inside the service's Python: it watches calls, and compiles kernels ahead."""

import copy
import json
import os
import subprocess
import sys

import pytest

from buildkit.probes.ops import table_usage
from tests.workspace import PROJECTS, ROOT

PROBES = ROOT / "buildkit/probes/ops"


def run(python, script, *arguments, path=(), **variables):
    env = os.environ | variables | {"PYTHONPATH": os.pathsep.join(map(str, [PROBES, *path]))}
    done = subprocess.run([python, "-B", script, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


WATCHED = """\
import functools
@functools.cache
def once():
    return 4
def steps():
    yield 1
    yield 2
    yield 3
    yield 4
    yield 5
def choose(x):
    if x:
        return once()
    return next(STEPS)
STEPS = steps()
next(STEPS)
"""
# As much of Triton as the observer knows: a function `run` in that folder, which returns what it has launched.
LAUNCHER = """
from types import SimpleNamespace as Box
def run(self):
    metadata = Box(target=Box(arch=90), shared=8)
    return Box(asm={}, hash=self, kernel=b"code", metadata=metadata)
"""
WATCHER = """
import json, sys, function_usage
from runtime import jit
observer, found = function_usage.Observer(sys.argv[1] + "/package/", sys.argv[1]), []
observer.edited = ["watched.py"]
with observer.watching():
    import watched
found.append(observer.take())
for x in (1, 0, 1):
    observer.call(lambda: (watched.choose(x), jit.run(f"kernel{x}")))
    found.append(observer.take())
print(json.dumps([{key: sorted(each[1] for each in seen[key]) for key in seen if seen[key]} for seen in found]))
"""


@pytest.mark.parametrize(
    "python", [sys.executable, ROOT / ".venv/python3.12/bin/python"], ids=["own", "3.12"]
)
def test_each_python_s_way_of_watching_sees_the_same_lines(python, tmp_path):
    if not os.path.exists(python):
        pytest.skip("scripts/setup installs it where there is micromamba")
    files = {"package/watched.py": WATCHED, "triton/runtime/jit.py": LAUNCHER, "watcher.py": WATCHER}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    path = [tmp_path / "package", tmp_path / "triton"]
    on_import, *calls = run(python, tmp_path / "watcher.py", tmp_path, path=path)
    assert on_import == {"places": [5], "lines": [6], "outer_lines": [1, 2, 3, 5, 11, 15, 16]}
    # What has run only once counts for all later calls.
    assert [each["lines"] for each in calls] == [[4, 12, 13], [4, 7, 8, 12, 14], [4, 7, 12, 13]]
    assert [each["binaries"] for each in calls] == [["sm_90"]] * 3


READS = {
    't["a"]["x"]': {"a.x"},
    't.get("a").get("z"), "x" in t["b"], list(t), len(t["b"])': set(),
    'dict(**t["a"])': {"a.x", "a.y"},
    't["b"].copy()': {"b.x"},
    't["b"] | {}': {"b.x"},
    "{key: entry for key, entry in t.items()}": {"n"},
    'copy.deepcopy(t["a"])': {"a.x", "a.y"},
    "json.dumps(t)": {"a.x", "a.y", "b.x", "n"},
    't.pop("n")': {"n"},
}


@pytest.mark.parametrize("code", READS)
def test_each_way_to_read_a_table_is_seen_and_gives_what_a_dict_does(code, tmp_path):
    text = '{"a": {"x": 1, "y": [2]}, "b": {"x": 3}, "n": 4}'
    (tmp_path / "t.json").write_text(text)
    tables, decode = table_usage.Tables(str(tmp_path)), json.JSONDecoder.decode
    with tables.watching(["t.json"]):
        table = json.loads(text)
        found = eval(code, {"t": table, "copy": copy, "json": json})
    assert found == eval(code, {"t": json.loads(text), "copy": copy, "json": json})
    assert table["b"]["x"] == 3 and json.JSONDecoder.decode is decode
    assert set(map(".".join, tables.read()["t.json"])) & {"a.x", "a.y", "b.x", "n"} == READS[code]


LAUNCHES = """
import hashlib, json, os, sys, torch, triton, triton.language as tl
import triton_code, triton_guesses
from functions import card, kernels, settings
role, folder, warps = sys.argv[1], sys.argv[2], int(sys.argv[3])
os.sched_getaffinity = lambda _: range(8)
triton_code.follow_compiles()
if role == "a":
    triton_guesses.note_compiles(f"{folder}/log")
if role == "b":
    triton_guesses.guess_from(f"{folder}/log", folder)
hits, found, x = [], [], torch.ones(64)
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
for block, offset in ((16, 1.0), (32, 1.0), (64, 2.0), (128, 1.0)):
    settings.OFFSET = tl.constexpr(offset)  # Triton's key does not hold it.
    done = kernels.shift_kernel[(1,)](x.clone(), x, 64, BLOCK=block, num_warps=warps)
    found.append([hashlib.sha256(done.kernel).hexdigest(), sorted(triton_code.lines_in(done))])
print(json.dumps([hits, found]))
"""


@pytest.mark.slow
def test_a_guessed_kernel_is_used_only_if_it_is_what_the_launch_would_compile(tmp_path):
    (script := tmp_path / "launches.py").write_text(LAUNCHES)

    def launches(role, warps):
        cache = {"TRITON_CACHE_DIR": str(tmp_path / role)}
        return run(sys.executable, script, role, tmp_path, warps, path=[PROJECTS / "functions"], **cache)

    launches("a", "4")
    (were_guessed, ours), (_, plain) = launches("b", "2"), launches("plain", "2")
    assert ours == plain and all(lines for _, lines in plain)
    assert were_guessed == [False, True, False, True]
