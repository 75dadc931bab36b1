"""Which edits of Python code count as run, and the values that a recording of a function can hold."""

import functools
import importlib
import trace

import pytest

from buildkit.tune.python_reach import PythonReach, Usage

FILES = {
    "settings.py": "BASE = 4\nTILE = BASE * 2\nWIDTH = 1\nLATE = 1\nTABLE = {1: 2}\nOTHER = 1\n",
    "launch.py": """import settings
from settings import TILE as ROWS, TABLE
OTHER = 2
def launch():
    "Launches."
    from settings import LATE
    return ROWS + settings.WIDTH + TABLE[1] + OTHER + LATE
class Layer:
    def forward(self):
        return 1
""",
}


@pytest.mark.parametrize(
    ("path", "old", "new", "unused"),
    [
        ("settings.py", "BASE = 4", "BASE = 5", ""),
        ("settings.py", "WIDTH = 1", "WIDTH = 2", ""),
        ("settings.py", "LATE = 1", "LATE = 2", ""),
        ("settings.py", "OTHER = 1", "OTHER = 3", "OTHER of settings.py:6"),
        ("settings.py", "OTHER = 1", "OTHER = 1\nTABLE[1] = 3", ""),
        ("launch.py", "return 1", "return 2", "Layer.forward of launch.py:10"),
        ("launch.py", "return 1", "'A comment.'; return (1)  # And another.", ""),
    ],
)
def test_a_change_must_be_used_by_a_function_that_ran(tmp_path, path, old, new, unused):
    for side in "ab":
        (tmp_path / side).mkdir()
        for name, text in FILES.items():
            (tmp_path / side / name).write_text(
                text.replace(old, new) if (side, name) == ("b", path) else text
            )
    reach = PythonReach(tmp_path / "a", tmp_path / "b", [path])
    reach.note_judged(Usage([("launch.py", 4)], list(FILES), outer_lines=[(path, n) for n in range(9)]), [])
    expected = unused and f"the edit changes {unused}, which no judged call has used"
    assert reach.why_unproven(is_chosen=False) == expected


BRANCHES = """
FAST = 3
def launch(size, tile=1):
    if size < 0:
        note = "negative"
        raise ValueError(note)
    if size > 100:
        tile *= 8
        tile += FAST
    else:
        tile = max(
            tile, 2
        )
    try:
        return tile
    except KeyError:
        return 0
"""


@pytest.mark.parametrize(
    ("edits", "unused"),
    [
        ({"tile, 2": "tile, 3"}, ""),
        ({"tile=1": "tile=2"}, ""),
        ({"size > 100": "size > 200"}, ""),
        ({'"negative"': '"below zero"'}, ""),
        ({"    try:": "    if size == 7:\n        raise KeyError\n    try:"}, ""),
        ({"*= 8": "*= 4"}, "launch of launch.py:8"),
        ({"*= 8": "*= 4", "tile, 2": "tile, 3", "tile=1": "tile=2"}, "launch of launch.py:8"),
        ({"        tile += FAST\n": ""}, "launch of launch.py:8"),
        ({"    try:": "    if size == 7:\n        tile = 7\n    try:"}, "launch of launch.py:15"),
        ({"return 0": "return 1"}, "launch of launch.py:17"),
        ({"FAST = 3": "FAST = 4"}, "FAST of launch.py:2"),
    ],
)
def test_a_change_in_a_branch_must_have_been_entered(tmp_path, edits, unused):
    edited = functools.reduce(lambda text, edit: text.replace(*edit), edits.items(), BRANCHES)
    for side, text in zip("ab", (BRANCHES, edited), strict=True):
        (tmp_path / side).mkdir()
        (tmp_path / side / "launch.py").write_text(text)
    scope = {"__file__": "launch.py"}
    exec(compile(edited, "launch.py", "exec"), scope)
    tracer = trace.Trace(count=True, trace=False)
    tracer.runfunc(scope["launch"], 5)
    lines = list(tracer.results().counts)
    reach = PythonReach(tmp_path / "a", tmp_path / "b", ["launch.py"])
    reach.note_judged(
        Usage([("launch.py", 3)], ["launch.py"], lines=lines, outer_lines=[("launch.py", 2)]), []
    )
    expected = unused and f"the edit changes {unused}, which no judged call has used"
    assert reach.why_unproven(is_chosen=False) == expected


def test_arrays_that_overlap_still_do_and_nothing_that_a_recording_names_is_called(bench, tmp_path):
    numpy, values, calls = map(importlib.import_module, ("numpy", "function_values", "ops_calls"))
    whole = numpy.arange(24, dtype="uint16").reshape(4, 6)
    given = (whole[1:, ::2], {"all": whole.T, "more": [b"ab", numpy.float32(0.5), None]})
    boxed = values.Boxer().boxed(given)
    part, rest = values.unboxed(boxed)
    assert (part == given[0]).all() and (rest["all"] == whole.T).all() and rest["more"] == given[1]["more"]
    assert len(calls.describe(None, (), {"given": boxed})[1]) == 2

    for kind, place in [("dataclass", "subprocess:Popen"), ("enum", "os:system"), ("namedtuple", "this:x")]:
        with pytest.raises(calls.Unsupported):
            values.unboxed(calls.Box(kind, [place, f"touch {tmp_path}/ran"]))
    assert not (tmp_path / "ran").exists()
    for value, words in [
        (whole[::-1], "reversed"),
        (str(tmp_path), "may name a file"),
        ([0] * 20_000, "10,000"),
    ]:
        with pytest.raises(calls.Unsupported, match=words):
            values.Boxer().boxed(value)
