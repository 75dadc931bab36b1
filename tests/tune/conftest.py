"""The recorder and the judge in the tests' own process, on ops that are Python functions."""

import importlib
import sys

import msgspec
import pytest

from buildkit.tune import record
from buildkit.workers.channel import PROBES


class Op:
    def __init__(self, schema):
        self._schema = importlib.import_module("torch")._C.parse_schema(schema)

    def name(self):
        return self._schema.name


def _as_op(op, function):
    def call(**arguments):
        result = function(**arguments)
        return result if op._schema.returns else None

    return call


class Bench:
    """What `record` and a replay do, without building a library for each kernel."""

    def __init__(self, folder, limit=2e9):
        self.folder = folder
        for name in ("calls", "counts", "data"):
            (folder / name).mkdir(parents=True)
        self.recorder = importlib.import_module("ops_recorder").Recorder(
            {"folder": str(folder), "limit": limit, "samples_time": False}
        )

    def call(self, op, *arguments):
        self.recorder.note(op, arguments, {})

    def calls(self):
        return record.collect(self.folder)

    def verdict(self, op, a, b, **check):
        """The worst finding over the op's calls, and `unproven` if none could show a kernel wrong."""
        torch, checking, memory = map(importlib.import_module, ("torch", "replay_check", "replay_memory"))
        declared = importlib.import_module("ops_calls").written_by(op)
        findings = []
        for call in (call for call in self.calls() if call.op == op.name()):
            placed = memory.Placed(msgspec.to_builtins(call), self.folder / "data", torch.device("cpu"))
            table = {"tolerance": None, "scratch": []} | check
            expected = checking.expect(_as_op(op, a), declared, placed, table, may_poison=True)
            found = checking.judge(_as_op(op, b), placed, expected)
            findings += [found] if expected.is_telling or not found.is_right else []
        return max(findings, key=checking.Finding.badness, default=checking.Finding("unproven"))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Makes a `Bench`."""
    monkeypatch.setattr(sys, "path", [str(PROBES), *sys.path])
    importlib.import_module("torch").set_num_threads(1)
    folders = (tmp_path / str(number) for number in range(10**6))
    return lambda **options: Bench(next(folders), **options)
