"""Unmodified vLLM 0.35.0 on clang 22: every object accelerated, the same code as a plain build's, and how fast."""

import argparse
import functools
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import table
from checkout import ATTENTION_HEADER, SKINNY_HEADER, TARGET, TOOLS, Checkout, default_jobs, timed

from buildkit.binary.compare import compare

# Each side has caches of its own, so these values are new to it.
EDITS = {ATTENTION_HEADER: "2.25e-6f", SKINNY_HEADER: "1.25e-6f"}
GOALS = [
    ("exact", "cold", 1.2),
    ("kernels", "cold", 1.2),
    ("exact", SKINNY_HEADER, 1.8),
    ("kernels", SKINNY_HEADER, 5),
    ("kernels", ATTENTION_HEADER, 8),
]
CACHE_LIMIT_GB = 3
IMPORT = "import torch, vllm._rocm_C; torch.ops._rocm_C.LLMM1, torch.ops._rocm_C.paged_attention"


def measure(checkout, case, build):
    """Keeps the seconds beside the checkout. The processor's show whether the machine was quiet."""

    def clocks():
        return time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    if case in EDITS:
        checkout.edit(case, EDITS[case])
    start = clocks()
    build()
    wall, processor = (after - before for before, after in zip(start, clocks(), strict=True))
    print(
        f"{checkout.folder.name}, {case}: {wall:.1f} s, and {processor:.1f} s of processor time", flush=True
    )
    (checkout.folder / f"{Path(case).name}.json").write_text(json.dumps([wall, processor]))


def seconds(checkout, case):
    return json.loads((checkout.folder / f"{Path(case).name}.json").read_text())[0]


def rebuild(checkout, mode, case):
    report = checkout.rebuild("--accelerate", mode)[1]
    print(report["output"].partition("\n{")[0], file=sys.stderr, flush=True)
    assert report["archs"] == ["gfx90a"] and not report["arch_unproven"] and report["compiled"]
    (checkout.folder / f"{Path(case).name}.sources").write_text(json.dumps(report["compiled"]))


def accelerated(checkout, *cases):
    mode = checkout.folder.name
    for case in cases:
        measure(checkout, case, functools.partial(rebuild, checkout, mode, case))
        checkout.wait_for_headers()
    build = checkout.rebuild("--accelerate", mode)[1]
    assert build["up_to_date"]
    units = [unit for unit in checkout.ask("show", build["build"])["compiles"] if unit["archs"]]
    others = {unit["source"]: unit["method"] for unit in units if unit["method"] != mode}
    print(f"{mode}: {len(units) - len(others)} of {len(units)} HIP objects; the others: {others}", flush=True)
    assert units and "plain" not in others.values()
    subprocess.run([checkout.python, "-c", IMPORT], cwd="/", check=True)


def bare(side):
    checkout = side("bare")
    measure(checkout, "cold", lambda: (checkout.bare_configure(), checkout.bare()))


def bare_edits(side):
    checkout = side("bare")
    library = checkout.bare_tree / f"{TARGET}.abi3.so"
    for header in EDITS:
        before = library.read_bytes()
        measure(checkout, header, functools.partial(checkout.bare_after_edit_of, header))
        assert library.read_bytes() != before


def bare_compiles(side):
    """In place of `bare` and `bare_edits`, in half their time: only the compiles that `kernels_edits` needed.

    That leaves out hipify, the link, the install and the second build, and so flatters the plain tools.
    """
    checkout = side("bare")
    checkout.bare_configure()
    ninja = [TOOLS / "ninja", "-C", checkout.bare_tree, f"-j{checkout.jobs}"]
    timed([*ninja, "hipify_all"], env=checkout.bare_env)
    inputs = timed([*ninja, "-t", "inputs", TARGET], env=checkout.bare_env)[1].split()
    for header in EDITS:
        sources = json.loads((side("kernels").folder / f"{Path(header).name}.sources").read_text())
        stems = {Path(source).stem for source in sources}
        objects = [
            name for name in inputs if name.endswith(".o") and Path(name).name.partition(".")[0] in stems
        ]
        assert len(objects) == len(stems), objects
        measure(checkout, header, functools.partial(timed, [*ninja, *objects], env=checkout.bare_env))


def kernels(side):
    accelerated(side("kernels"), "cold")


def kernels_edits(side):
    accelerated(side("kernels"), *EDITS)


def exact(side):
    # So that both modes end on the same sources.
    side("exact").edit(ATTENTION_HEADER, EDITS[ATTENTION_HEADER])
    accelerated(side("exact"), "cold")


def exact_edits(side):
    accelerated(side("exact"), SKINNY_HEADER)


def audit(side):
    found = side("kernels").ask("audit")
    print(
        f"audit, kernels: {found['status']}, {found['functions']} host functions, {found['kernels']} kernels"
    )
    assert found["status"] == "same"


def agree(side):
    """Audit's comparison between the two modes, which saves a second plain build."""
    found = compare(*(side(mode).site / f"vllm/{TARGET}.abi3.so" for mode in ("exact", "kernels")))
    print(f"exact against kernels: {found}")
    assert found.same and found.kernels


def figures(side):
    rows = [
        table.Row(
            f"{Path(case).name}, {mode}", [seconds(side("bare"), case)], [seconds(side(mode), case)], goal
        )
        for mode, case, goal in GOALS
    ]
    for mode in ("exact", "kernels"):
        size = sum(path.stat().st_size for path in side(mode).folder.glob("work/cache/*/*"))
        rows.append(table.Limit(f"the accelerator's cache, {mode}", size / 1e9, "GB", CACHE_LIMIT_GB))
    print(table.HEADER, *(table.line(row.summary()) for row in rows), sep="\n")
    sys.exit(not all(row.summary()["met"] for row in rows))


STEPS = {
    step.__name__: step
    for step in (bare, kernels, exact, bare_edits, kernels_edits, exact_edits, audit, agree, figures)
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("rig", type=Path)
parser.add_argument("--steps", nargs="+", choices=[*STEPS, "bare_compiles"], default=list(STEPS))
parser.add_argument("--jobs", type=int, default=default_jobs())
parser.add_argument(
    "--keep", type=Path, metavar="DIR", help="work in this folder, and leave it for more steps"
)
given = parser.parse_args()

with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
    folder = (given.keep or Path(scratch)).resolve()
    for name in given.steps:
        (STEPS | {"bare_compiles": bare_compiles})[name](
            lambda side: Checkout(given.rig.resolve(), folder / side, given.jobs)
        )
