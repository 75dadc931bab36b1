"""Every node runs the build. The nodes have no buildkit and no checkout, and `c` shares the site-packages of `b`."""

import fcntl
import json
import subprocess
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from tests.cluster.rig import ADDRESS, without_torch
from tests.workspace import contents, wait_for

pytestmark = pytest.mark.slow

NORM = "csrc/cpu/norm.cpp"
OTHER_RAY = "import sys; 'link' in str(sys.orig_argv) and setattr(__import__('ray'), '__version__', '9.9.0')"
# Every one of Ray's many processes imports it.
LESS_GARBAGE = "import atexit, gc; gc.set_threshold(50_000); atexit.register(gc.freeze)"
ALONE = {"BUILDKIT_CLUSTER_RAY": "off"}


@pytest.fixture
def far(cpu, cluster, join):
    """The environment of the other nodes."""
    (cpu.site / "torch.pth").write_text(f"{without_torch(cpu.root / 'packages')}\n{LESS_GARBAGE}\n")
    far = cpu.copy("service", "far")
    cluster.add("a", cpu.python)
    cpu.rebuild()
    cluster.add("b", far.python)
    join(cpu)
    return far


def holds(report):
    return {node["name"].partition("/")[0]: node["holds"] for node in report["nodes"]}


def test_installs_reach_every_node_or_say_which(cpu, far, cluster):
    cluster.add("c", far.python)
    before = contents(far.site)
    wait_for(cluster.are_up)
    assert subprocess.run([far.python, "-c", "import buildkit"], cwd="/", capture_output=True).returncode
    assert "node b holds the files from before buildkit" in cpu.json("status", code=1)["problems"]

    # Real Ray, which takes its own version to be another.
    (other := cpu.site / "with-another-ray.pth").write_text(OTHER_RAY)
    error = cpu.json("use", 1, code=2)["error"]
    other.unlink()
    assert "has Ray 9.9.0" in error["message"] and f"ray=={version('ray')}`" in error["hint"]

    cpu.edit(NORM, "MARK(3)", "MARK(30)")
    cpu.append("tiny/ops.py", "EDITED = 1")
    (far.installed / "ops.py").write_text("patched = True\n")
    report = cpu.rebuild(code=1)
    assert "installed nowhere" in report["stderr"] and "has patched it" in report["stderr"]
    assert 3 in cpu.marks() and not far.library().exists()
    (far.installed / "ops.py").write_bytes(before["tiny/ops.py"][0])

    report = cpu.rebuild()
    assert holds(report) == dict.fromkeys("abc", "build 2") and not report["up_to_date"]
    assert report["stderr"].count("changed 2 files") == 1
    assert 30 in far.marks() and far.service("import tiny.ops; print(tiny.ops.EDITED)") == "1"

    # A node dies while it commits.
    cluster.kill("c")
    cpu.edit(NORM, "MARK(30)", "MARK(31)")
    cpu.rebuild()
    with open(far.site / ".buildkit-tiny/lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        rollback = cpu.start("rollback", "--json")
        wait_for(lambda: 30 in cpu.marks())
        cluster.kill("b")
    report = json.loads(rollback.communicate()[0])
    assert rollback.returncode == 1 and "this machine holds build 2" in report["error"]["message"]
    assert holds(report) == {"a": "build 2", "b": "build 3 or build 2"} and 31 in far.marks()

    cluster.add("b", far.python)
    wait_for(cluster.are_up)
    report = cpu.json("rollback")
    assert holds(report) == dict.fromkeys("ab", "build 2") and 30 in far.marks()
    assert "node c has left" in report["stderr"]
    cpu.run("restore")
    assert {path: each[0] for path, each in contents(far.site).items()} == {
        path: each[0] for path, each in before.items()
    }
    assert not cpu.library().exists()


def test_gates_are_judged_on_every_node(cpu, far, cluster, alone):
    wait_for(cluster.are_up)
    service = cluster.start(
        [cpu.python, Path(__file__).with_name("serve.py"), ADDRESS, "b"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd="/",
    )
    workers = []

    def start_worker(module):
        print(module, file=service.stdin, flush=True)
        workers.append(int(service.stdout.readline()))
        wait_for(lambda: not any(map(psutil.pid_exists, workers[:-1])))
        return f"node b: pid {workers[-1]} (ray::RayWorkerWrapper)"

    def gate(number, code=0, **env):
        found = cpu.json("verify", "--pid", service.pid, code=code, **env)["gates"][number - 1]
        return found["status"], "\n".join(found["evidence"])

    assert "node b: holds the files from before buildkit" in gate(3, code=1)[1]
    wait_for(lambda: not list(cluster.folder.glob("*/buildkit-node-*")))
    killed = cpu.start("status")
    wait_for(lambda: killed.poll() is not None or list(cluster.folder.glob("*/buildkit-node-*")))
    killed.kill()
    killed.communicate()
    wait_for(lambda: not list(cluster.folder.glob("*/buildkit-node-*")))
    cpu.run("use", "1")
    assert service.stdout.readline() == "ready\n"
    worker = start_worker("tiny._C")
    gates = cpu.json("verify", "--pid", service.pid, "--require=5")["gates"]
    assert any(line.startswith("node b: _C.abi3.so imports") for line in gates[3]["evidence"])
    assert any(line.startswith(f"{worker} runs the pinned") for line in gates[4]["evidence"])
    status, evidence = gate(5, **ALONE)
    assert status == "unproven" and "is part of a Ray cluster" in evidence

    cpu.edit(NORM, "MARK(3)", "MARK(30)")
    assert f"{worker} still runs build 1" in cpu.rebuild()["stderr"]
    status, evidence = gate(5, code=1)
    assert status == "fail" and f"{worker} still runs build 1" in evidence
    assert f"{start_worker('tiny')} has not loaded _C.abi3.so" in gate(5, code=1)[1]


def test_a_cluster_that_is_not_there(cpu, join):
    join(cpu)
    report = cpu.rebuild(code=2)
    assert (report["error"]["kind"], report["build"]) == ("cluster", 1) and not cpu.library().exists()
    assert cpu.rebuild("--no-install")["build"] == cpu.rebuild(**ALONE)["build"] == 1
    assert cpu.json("verify")["gates"][2]["status"] == "unproven"
    for address in ("local", "http://head:8265", "head"):
        assert "is no address" in cpu.run("status", code=2, BUILDKIT_CLUSTER_RAY=address).stderr
