"""After any sequence of changes, rebuild fails as a clean build does, or installs the code that one gives.

It also does no more than `--dry-run` said. SEQUENCES=40 runs 2,000 steps, and SEQUENCE_SEED is the first seed.
"""

import json
import os
import random
import shutil
from collections import Counter

import pytest

from buildkit.binary.compare import compare
from tests.promise.sequences import steps
from tests.promise.sequences.oracle import Oracle, sources
from tests.workspace import PROJECTS, contents, marks_in, repository

SEQUENCES = int(os.environ.get("SEQUENCES", "0"))
FIRST = int(os.environ.get("SEQUENCE_SEED", "0"))
STEPS = 50 if SEQUENCES else 10
# The rest are plain C++, which takes a fraction of the time.
HIP_EVERY = 4

pytestmark = pytest.mark.slow


class Day:
    def __init__(self, workspace, seed, oracle):
        self.w, self.workspaces = workspace, [workspace]
        self.random, self.oracle = random.Random(seed), oracle
        self.story, self.tally = [], Counter()

    def step(self):
        (step,) = self.random.choices(list(steps.WEIGHTS), steps.WEIGHTS.values())
        self.story.append(step.__name__)
        step(self)
        if self.random.random() < 0.5:
            self.check()

    def check_draft(self, expected):
        w, copy = self.w, self.w.root / "drafted.so"
        code = f"import shutil, tiny.{w.target} as library; shutil.copy(library.__file__, {str(copy)!r})"
        done = w.run("try", "--", w.python, "-Bc", code, code=None)
        self.story += ["try", *(f"  {line}" for line in done.stderr.splitlines())]
        assert done.returncode == (0 if expected else 1)
        assert not expected or marks_in(copy) == marks_in(expected)

    def check(self):
        w, expected = self.w, self.oracle.library(self.w)
        if self.tally.total() % 3 == 1:  # What a draft leaves must not reach the build.
            self.check_draft(expected)
        before = contents(w.installed)
        plan = json.loads(w.run("rebuild", "--dry-run", "--json").stdout)["targets"][w.target]
        done = w.run("rebuild", "--json", code=None)
        self.story += [
            f"rebuild, after a forecast of {plan}",
            *(f"  {line}" for line in done.stderr.splitlines()),
        ]
        report = json.loads(done.stdout)
        self.tally[report["error"]["kind"] if done.returncode else plan["action"]] += 1
        assert done.returncode == (0 if expected else 1)
        assert plan["configure"] == ("\nconfigure " in done.stderr)
        if expected:
            comparison = compare(w.library(), expected)
            assert comparison.same and w.marks() == marks_in(expected), comparison
            assert sources(w.installed) == sources(w.checkout / "tiny")
            did = report["targets"][w.target]
            assert plan["configure"] or {*did["compiled"], *did["cached"]} <= set(plan["compile"])
        else:
            assert report["error"]["kind"] in ("configure", "compile")
            assert "repaired" in done.stderr or contents(w.installed) == before


@pytest.mark.parametrize("seed", range(FIRST, FIRST + (SEQUENCES or 2)))
def test_any_sequence_of_changes_installs_what_a_clean_build_gives(workspace, hip_sdk, tmp_path, seed):
    is_hip = seed % HIP_EVERY == 0
    w = workspace(sdk=hip_sdk if is_hip else None, accelerate=["kernels", "exact", "off"][seed % 3])
    shutil.copytree(PROJECTS / "moving", w.checkout, dirs_exist_ok=True)
    w.cmake(f"set(TARGET {w.target})\ninclude(more.cmake)")
    versions = {f"v{n}": {"dep.h": f"#define DEP MARK({60 + n})\n"} for n in (1, 2)}
    w.configure(cmake={"ORIGIN": str(repository(w.root / "origin", **versions))})
    if is_hip:
        w.make_headers_heavy()
    w.commit()
    w.git("tag", "start")
    w.git("branch", "other")
    day = Day(w, seed, Oracle(tmp_path, hip_sdk))
    try:
        day.check()
        assert day.tally == {"build": 1}
        for _ in range(STEPS):
            day.step()
        day.check()
    finally:
        print(*day.story, sep="\n")
        print(f"seed {seed}: {dict(day.tally)}, against {len(day.oracle.libraries)} clean builds")
    shutil.rmtree(w.root)
