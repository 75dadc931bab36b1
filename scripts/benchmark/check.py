"""The edit loop on real vLLM: a cold build, a one-line edit, and a run with nothing to do."""

import argparse
import hashlib
import subprocess
import tempfile
from pathlib import Path

from checkout import ATTENTION, SKINNY, Checkout, default_jobs, timed

LOADED = """
import torch, vllm._rocm_C as module
print(module.__file__, torch._C._dispatch_has_kernel_for_dispatch_key(torch.ops._rocm_C.LLMM1.default.name(), "CUDA"))
"""


def rebuild(checkout):
    print("\n$ buildkit rebuild _rocm_C", flush=True)
    report = checkout.rebuild()[1]
    print(
        "".join(line for line in report["output"].splitlines(keepends=True) if not line.startswith("{")),
        end="",
    )
    return report


def check(checkout, audit):
    cold = rebuild(checkout)
    assert sorted(cold["compiled"]) == [ATTENTION, SKINNY, "csrc/rocm/torch_bindings.cpp"]
    checkout.edit(SKINNY)
    edited = rebuild(checkout)
    assert (edited["hipified"], edited["compiled"], edited["cached"]) == ([SKINNY], [SKINNY], [])
    assert ATTENTION in edited["untouched"] and edited["linked"] and edited["archs"] == ["gfx90a"]
    assert edited["sha256"] != cold["sha256"]
    assert rebuild(checkout)["up_to_date"]

    file, registered = subprocess.check_output([checkout.python, "-c", LOADED], cwd="/", text=True).split()[
        -2:
    ]
    sha256 = hashlib.sha256(Path(file).read_bytes()).hexdigest()
    assert (file, sha256, registered) == (edited["installed"], edited["sha256"], "True")
    print(f"\ntorch.ops._rocm_C.LLMM1 is registered from the pinned file, sha256 {sha256[:12]}", flush=True)
    if audit:
        print("\n$ buildkit audit\n" + timed(checkout.command("audit"), env=checkout.env)[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rig", type=Path)
    parser.add_argument("--audit", action="store_true", help="end with an audit, which is another cold build")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        check(Checkout(given.rig.resolve(), Path(scratch), default_jobs()), given.audit)
    print("passed")
