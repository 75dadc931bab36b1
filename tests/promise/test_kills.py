"""Each command is killed at each of its writes. The environment stays whole, and `gc` leaves nothing behind."""

import json

import pytest

from tests.leftovers import each_kill
from tests.workspace import contents

NORM = "csrc/cpu/norm.cpp"
EXPORTS = [["export", 1, "-o", "out"], ["export", 1, "--wheel", "-o", "out"]]
TRIALS = [
    ["try", "--set=TILE=MARK(12)", "--", "true"],
    ["sweep", "--set=TILE=MARK(11)", "--runs=2", "--", "true"],
    ["compare", 1, 2, "--runs=2", "--", "true"],
]


@pytest.fixture
def two_builds(cpu):
    cpu.append(".git/info/exclude", "out")
    cpu.rebuild()
    cpu.edit(NORM, "MARK(3)", "MARK(103)")
    cpu.write("tiny/ops.py", "VALUE = 2\n")
    cpu.rebuild()
    return cpu


@pytest.mark.parametrize(
    "commands", [EXPORTS, pytest.param(TRIALS, marks=pytest.mark.slow)], ids=["exports", "trials"]
)
def test_a_command_that_installs_nothing(two_builds, commands):
    # The service's environment is not the one that the config names.
    other = two_builds.copy("service", "other")
    before = contents(two_builds.site), contents(other.site)
    for command in commands:
        for _ in each_kill(other, command):
            assert (contents(two_builds.site), contents(other.site)) == before, command


@pytest.mark.slow
def test_use_of_a_file(two_builds):
    path = two_builds.json("export", 1, "-o", "out")["path"]

    def pin():
        return json.loads((two_builds.site / ".buildkit-tiny/pin.json").read_text())

    history = pin()["history"]
    for _ in each_kill(two_builds, ["use", path]):
        now = pin()
        assert now["history"] == {1: [*history, 2], 2: history}[now["build"]]
        assert {1: 3, 2: 103}[now["build"]] in two_builds.marks()
        assert ("VALUE = 2" in (two_builds.installed / "ops.py").read_text()) == (now["build"] == 2)
        two_builds.run("use", 2)
        history = pin()["history"]
