"""buildkit against `cmake --build` and `cmake --install` with a warm ccache, on real vLLM."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import day
import edit_loop
import other_machines
import storage
import table
from checkout import Checkout, default_jobs

# In the order in which each leaves the trees as the next needs them.
CASES = {
    case.__name__: case
    for case in (
        *(edit_loop.cold, edit_loop.idle, edit_loop.back, edit_loop.error),
        *(storage.team, storage.slow, storage.configure, storage.large, storage.watch),
        *(day.day, edit_loop.audit, edit_loop.audit_exact),
        *(other_machines.wheel, other_machines.cluster),
    )
}
ONLY_BY_NAME = {"drafts": day.drafts, "instances": day.instances}
ON_EVERY_VERSION = ["cold", "idle", "day", "audit"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("rig", type=Path)
parser.add_argument(
    "--cases",
    nargs="+",
    choices=CASES | ONLY_BY_NAME,
    help="each needs `cold` first; 0.35.0 has only cold, idle, day, drafts, instances and audit",
)
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--jobs", type=int, default=default_jobs())
parser.add_argument(
    "--keep", type=Path, metavar="DIR", help="work in this folder, and leave it for more cases"
)
parser.add_argument("--json", type=Path, metavar="FILE", default=Path(".rigs/bench.json"))
given = parser.parse_args()

with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
    checkout = Checkout(given.rig.resolve(), (given.keep or Path(scratch)).resolve(), given.jobs)
    results = []
    print(table.HEADER, flush=True)
    given.json.parent.mkdir(exist_ok=True)
    for name in given.cases or (CASES if checkout.version == "0.18.1" else ON_EVERY_VERSION):
        for row in (CASES | ONLY_BY_NAME)[name](checkout, given.runs):
            results.append(row.summary())
            print(table.line(results[-1]), flush=True)
            given.json.write_text(json.dumps({"jobs": given.jobs, "results": results}, indent=1))
print(f"as JSON: {given.json}")
sys.exit(not all(result["met"] for result in results))
