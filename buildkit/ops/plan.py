"""An acceptance plan: what was ordered and what was agreed, gate by gate."""

import glob
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from buildkit.base.errors import UsageError
from buildkit.measure.catalogue import Dtype
from buildkit.project import schema

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
# The least change, or the least and the most.
Bound = float | Annotated[list[float], msgspec.Meta(min_length=2, max_length=2)]
Files = str | list[str]
# Each gate's name is also its table's.
GATES = {"G1": "devices", "G2": "operators", "G3": "performance", "G4": "stability"}


class Devices(msgspec.Struct, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    count: Count
    memory_gb: Positive | None = None


class Operators(msgspec.Struct, forbid_unknown_fields=True):
    core: Annotated[list[str], msgspec.Meta(min_length=1)] | None = None
    targets: list[str] = []
    compile: bool = True
    catalogue: Files = []
    dtype: Dtype | None = None


class Performance(msgspec.Struct, forbid_unknown_fields=True):
    concurrency: list[Count]
    baseline: Files
    candidate: Files
    ttft_down_percent: Bound
    throughput_up_percent: Bound
    ttft: Literal["mean", "median", "p99"] = "mean"


class Stability(msgspec.Struct, forbid_unknown_fields=True):
    results: Files
    hours: Positive
    max_gap_minutes: Positive = 10
    max_decline_percent: Positive = 5


class AcceptancePlan(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal[1] = 1
    devices: Devices | None = None
    operators: Operators | None = None
    performance: Performance | None = None
    stability: Stability | None = None


def read(path: Path, gates: list[str]) -> AcceptancePlan:
    plan = schema.convert_document(schema.read_toml(path, "plan"), AcceptancePlan, str(path), "plan")
    for gate in gates:
        if getattr(plan, GATES[gate]) is None:
            hint = "Add it as docs/operators.md shows, or choose the gates to run with --gate."
            raise UsageError("plan", f"{path} has no [{GATES[gate]}] table, which {gate} needs", hint)
    if agreed := plan.performance:
        if len(set(agreed.concurrency)) < 2:
            message = f"{path}: performance.concurrency needs two levels or more, as one alone hides problems"
            raise UsageError("plan", message, "Benchmark at another level too: concurrency = [8, 16].")
        for key in ("ttft_down_percent", "throughput_up_percent"):
            least, most = limits(getattr(agreed, key))
            if least > most:
                raise UsageError("plan", f"{path}: performance.{key} is reversed", "Write [least, most].")
    return plan


def limits(bound: Bound) -> tuple[float, float]:
    return (bound[0], bound[1]) if isinstance(bound, list) else (bound, float("inf"))


def locate(plan: Path, patterns: Files) -> list[Path]:
    """Finds files, folders of .json files, or glob patterns, relative to the plan."""
    found: list[Path] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        path = plan.parent / Path(pattern).expanduser()
        if path.is_dir():
            matches = list(path.glob("*.json"))
        elif path.exists():
            matches = [path]
        else:
            names = glob.glob(pattern, root_dir=plan.parent, recursive=True)
            matches = [plan.parent / name for name in names]
        if not matches:
            hint = "Paths start at the plan's folder."
            raise UsageError("plan", f"{plan}: no file matches {pattern}", hint)
        # `--save-result` can leave a summary for PyTorch's dashboard beside each result.
        found += sorted(match for match in matches if not match.name.endswith(".pytorch.json"))
    return list(dict.fromkeys(found))
