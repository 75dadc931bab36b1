"""Runs `buildkit ops` as a user does, outside any checkout."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests import forks

HERE = Path(__file__).parent
SMALL = {"tokens": 128, "hidden": 512, "intermediate": 512, "matrix": 256, "heads": 4, "length": 128}


class Ops:
    def __init__(self, folder):
        self.folder = folder

    def run(self, *arguments, faults=None, code=0, **sizes):
        """With `faults`, on the toy device."""
        where = ["--python", sys.executable, *(f"--size={n}={v}" for n, v in (SMALL | sizes).items())]
        if faults is not None:
            where += ["--import", "toy_backend", "--dtype", "float32"]
        words = ["ops", arguments[0], *where, *map(str, arguments[1:])]
        done = forks.run(words, self.folder, self.env(faults))
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def rows(self, *arguments, **options):
        return {row["name"]: row for row in self.json("coverage", *arguments, **options)["ops"]}

    def env(self, faults):
        return os.environ | {"PYTHONPATH": str(HERE), "TOY_FAULTS": faults or "", "OMP_NUM_THREADS": "1"}

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path


@pytest.fixture
def ops(tmp_path):
    return Ops(tmp_path)


@pytest.fixture(scope="session")
def coverage_once(shared):
    """Runs `ops coverage` once for all workers. Gives the report, with the page under "html"."""

    def run(name, *arguments, **options):
        with shared(f"ops-{name}") as folder:
            saved = folder / "report.json"
            if not saved.exists():
                report = Ops(folder).json("coverage", *arguments, "--fast", 0, "--html", **options)
                saved.write_text(json.dumps(report | {"html": (folder / "buildkit-ops.html").read_text()}))
            return json.loads(saved.read_text())

    return run
