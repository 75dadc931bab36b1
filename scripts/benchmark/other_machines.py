"""A build of vLLM 0.18.1 leaves the machine: as a wheel, and as work for a second node."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time

from checkout import ATTENTION, ROOT, SKINNY, TARGET, timed
from table import Limit, Row

sys.path.append(str(ROOT))
from tests.cluster.rig import ADDRESS, Cluster

FIRST_CORE, SECOND_CORE = (
    ["taskset", "--cpu-list", str(core)]
    for core in (min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0)))
)
IMPORT = "import torch, vllm._rocm_C as m; torch.ops._rocm_C.LLMM1; print(m.__file__)"


def wheel(checkout, runs):
    checkout.edit(SKINNY)
    build = checkout.rebuild()[1]
    command = checkout.command("export", build["build"], "--wheel", "-o", checkout.folder / "dist", "--json")
    seconds, output = timed(command, env=checkout.env)
    shutil.rmtree(image := checkout.folder / "image", ignore_errors=True)
    subprocess.run([checkout.rig / "venv/bin/python", "-m", "venv", image], check=True)
    python, path = image / "bin/python", json.loads(output.splitlines()[-1])["path"]
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-index", "--no-deps", path], check=True)
    shutil.copy(checkout.site / "torch.pth", next(image.glob("lib/*/site-packages")))
    imported = subprocess.check_output([python, "-c", IMPORT], cwd="/", text=True).strip()
    with open(imported, "rb") as theirs, open(build["installed"], "rb") as ours:
        assert imported.startswith(str(image)) and theirs.read() == ours.read()
    yield Limit(
        f"writing {os.path.basename(path)}, which pip installed and Python imported", seconds, "s", 60
    )


def cold_attention(checkout, *wrapper, **env):
    """On the first core. The seconds, and the report."""
    for folder in checkout.folder.glob("work/cache/[hop]*"):
        shutil.rmtree(folder)
    source = checkout.path / ATTENTION
    source.write_text(f"{source.read_text()}// {time.time()}\n")
    command = checkout.command("rebuild", TARGET, "--no-install", "--json")
    seconds, output = timed([*wrapper, *FIRST_CORE, *command], env=checkout.env | env)
    print(output.partition("\n{")[0], file=sys.stderr, flush=True)
    report = json.loads(output.splitlines()[-1])
    assert report["targets"][TARGET]["compiled"] == [ATTENTION]
    return seconds, report


def cluster(checkout, runs):
    """buildkit has one core. The second node, and all of Ray but buildkit's own link, have another."""
    (checkout.site / "with_ray.pth").write_text(sysconfig.get_path("platlib"))
    checkout.edit(ATTENTION)
    with Cluster() as nodes:
        for name in ("head", "second"):
            nodes.add(name, checkout.python, wrapper=SECOND_CORE)
        while not nodes.are_up():
            time.sleep(0.1)
        together, shared = cold_attention(
            checkout, *nodes.inside, BUILDKIT_CLUSTER_RAY=ADDRESS, **nodes.credentials
        )
    print(shared["cluster"], file=sys.stderr, flush=True)
    (checkout.site / "with_ray.pth").unlink()
    alone, report = cold_attention(checkout)
    assert report["targets"][TARGET]["sha256"] == shared["targets"][TARGET]["sha256"]
    yield Row("a cold attention.cu, on one core and with a second node", [alone], [together], 1.6)
