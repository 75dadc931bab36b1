"""Generated programs come out of every build as they do from the bare compiler, whatever drafts came before.

`PROGRAMS=1000 scripts/test tests/accelerate/generated -k agree` is the long run.
"""

import os

import pytest

from buildkit.accelerate.kernel_groups import callers, groups
from tests.accelerate.conftest import CLANGS, clang_command
from tests.accelerate.generated.runner import Runner

pytestmark = pytest.mark.slow

PROGRAMS = int(os.environ.get("PROGRAMS", "4"))
BATCHES = 4

# Each takes one safeguard out. With it goes a seed whose program then comes out wrong.
FAULTS = {
    "each group has its own copy": (23, (groups, "left_in", lambda *_: set())),
    "a helper is inlined in each group": (823, (callers.Callers, "stand_ins", lambda *_: [])),
}


@pytest.mark.parametrize("batch", range(BATCHES))
def test_all_methods_agree_with_the_bare_compiler(tmp_path, hip_sdk, facts, batch):
    """The batches take turns with the compilers."""
    runner = Runner(tmp_path, clang_command(CLANGS[batch % len(CLANGS)], hip_sdk), facts)
    assert [each for seed in range(batch, PROGRAMS, BATCHES) for each in runner.differences(seed)] == []
    print(dict(runner.methods), dict(runner.notes))
    assert runner.methods["exact as exact"] > runner.methods["exact as plain"]


@pytest.mark.parametrize("batch", range(min(2, PROGRAMS // 4)))
def test_nvcc_s_steps_agree_with_bare_nvcc(tmp_path, facts, batch):
    runner, seeds = Runner(tmp_path, [], facts), range(batch, max(2, PROGRAMS // 4), 2)
    assert [each for seed in seeds for each in runner.differences(seed, language="cuda")] == []
    print(dict(runner.methods), dict(runner.notes))
    assert (
        runner.methods["kernels as exact"]
        > runner.methods["kernels as plain"] + runner.methods["refused by both"]
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_the_programs_show_a_fault(tmp_path, hip_sdk, facts, fault):
    seed, patch = FAULTS[fault]
    runner = Runner(tmp_path, clang_command("clang++-22", hip_sdk), facts)
    found = runner.differences(seed, edits=0, patches=[patch])
    assert found and not any("exited" in each for each in found)


def test_a_string_that_has_a_symbol_in_one_object_only_is_no_difference(tmp_path, hip_sdk, facts):
    """clang 22 leaves one in a plain compile, and none in a compile in groups."""
    runner = Runner(tmp_path, clang_command(CLANGS[-1], hip_sdk), facts)
    assert runner.differences(201, edits=0) == [] and runner.methods["kernels as kernels"]
