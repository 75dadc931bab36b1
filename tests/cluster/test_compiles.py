"""Groups of kernels are compiled on a node that has the same toolchain, and on no other."""

import contextlib
import fcntl
import json
import os
import re
import shutil

import pytest

from tests.workspace import wait_for

pytestmark = pytest.mark.slow

SOURCE = "csrc/rocm/attention.cu"
GROUPS = "*/*/tools/running/*/*.ir"


def kernels(seed):
    """Each is large enough for a group of its own."""
    body = "".join(f"x[{line}] = x[{line + 1}] * NUMBER + {seed};\n" for line in range(150))
    return "".join(
        f"__global__ void large{number}(int* x) {{\n{body.replace('NUMBER', str(number + 2))}}}\n"
        for number in range(10)
    )


@contextlib.contextmanager
def local_core_held(w, rebuild):
    """From the first group on, so that the others find the one core busy."""

    def has_begun():
        assert rebuild.poll() is None, rebuild.communicate()
        with contextlib.suppress(FileNotFoundError):
            return any(
                re.search(rb"amdgpu_kernel .*large", path.read_bytes()) for path in w.work.glob(GROUPS)
            )

    wait_for(has_begun)
    with next(w.work.glob("*/*/tools/slots/0")).open() as core:
        fcntl.flock(core, fcntl.LOCK_EX)
        yield


def test_groups_are_compiled_elsewhere_and_a_lost_node_costs_only_time(workspace, hip_sdk, cluster, join):
    w = workspace(sdk=hip_sdk, accelerate="kernels")
    w.configure(jobs=1)
    bundler = (hip_sdk / "lib/llvm/bin/clang++").resolve().with_name("clang-offload-bundler")
    shutil.copy(shutil.which("true"), fork := w.root / "fork")
    mounting = ["unshare", "--mount", "sh", "-c", f'mount --bind "$0" {bundler} && exec "$@"', fork]
    cluster.add("head", w.python)
    cluster.add("same", w.python)
    cluster.add("fork", w.python, wrapper=mounting)
    join(w)
    wait_for(cluster.are_up)
    original, seen = (w.checkout / SOURCE).read_text(), set()

    def parts_begun():
        seen.update(path.name for path in (cluster.folder / "same").glob("buildkit-part-*"))
        return len(seen)

    def rebuild(seed, meanwhile, *options):
        w.write(SOURCE, original + kernels(seed))
        running = w.start("rebuild", *options, "--json")
        with local_core_held(w, running):
            meanwhile()
        stdout, stderr = running.communicate()
        assert running.returncode == 0, stderr
        return json.loads(stdout), stderr

    number = os.getpid()  # Other tests share the accelerator's cache.
    report, stderr = rebuild(number, lambda: wait_for(lambda: parts_begun() >= 3), "--no-install")
    assert list(report["cluster"]["nodes"]) == ["same"] and report["cluster"]["nodes"]["same"]["parts"] >= 3
    assert "node fork compiles nothing: its toolchain is another" in stderr and " on same (" in stderr

    def kill():
        seen.clear()
        wait_for(parts_begun)
        cluster.kill("same")

    after_loss, stderr = rebuild(number + 1, kill)
    assert "it dropped out" in stderr and "node same has left" in stderr
    assert [node["build"] for node in after_loss["nodes"]] == [after_loss["build"]] * 2

    for seed, made in enumerate((report, after_loss), number):
        w.write(SOURCE, original + kernels(seed))
        here = w.rebuild("--force", "--no-install", BUILDKIT_CLUSTER_RAY="off")
        assert SOURCE in here["compiled"] and here["sha256"] == made["targets"][w.target]["sha256"]
