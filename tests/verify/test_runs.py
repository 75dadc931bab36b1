"""`buildkit run` and `compare`, around a real HTTP service that calls the extension."""

import json
import re
import shlex
import signal
import socket
from pathlib import Path

import pytest

from buildkit.install import processes
from buildkit.measure import noise
from tests.workspace import contents, wait_for

SERVE = Path(__file__).parent / "data/serve.py"


@pytest.fixture
def served(cpu, port, alone):
    """Build 1, whose kernel gives 3, is pinned."""
    cpu.configure(
        service={
            "command": shlex.join([str(cpu.python), str(SERVE), "serve", str(port), "--detach"]),
            "port": port,
        }
    )
    cpu.rebuild()
    cpu.results = cpu.root / "results.json"
    cpu.workload = ["--results", cpu.results, "--", cpu.python, SERVE, "ask", port, cpu.results]
    yield cpu
    assert not survivors(cpu)


def survivors(workspace):
    mapping = (
        each
        for each in processes.ProcessTable()
        if any(str(workspace.site) in m.path for m in each.mappings or ())
    )
    return [str(process) for process in mapping]


def build(workspace, mark):
    workspace.git("checkout", "csrc")
    workspace.edit("csrc/cpu/norm.cpp", "MARK(3)", f"MARK({mark})")
    return workspace.rebuild()["build"]


def report(workspace, command, *arguments, code=0):
    return json.loads(workspace.run(command, "--json", *arguments, code=code).stdout)


def pin(workspace):
    stored = json.loads((workspace.site / ".buildkit-tiny/pin.json").read_text())
    return stored["build"], stored["history"]


def test_run_passes_seven_gates_and_keeps_the_evidence(served, port):
    found = report(served, "run", "--require", 7, "--expect", "shape=(1, 4096)", *served.workload)
    assert [gate["status"] for gate in found["gates"]] == ["pass"] * 7
    assert found["metrics"]["output_throughput"] == 3
    folder = served.checkout / ".buildkit/builds/1/runs/1"
    assert json.loads((folder / "run.json").read_text())["gates"] == found["gates"]
    assert "selected=True" in (folder / "service.log").read_text()
    assert (folder / "results.json").read_bytes() == served.results.read_bytes()

    # The file of the run before is still there.
    stale = report(served, "run", "--results", served.results, "--", "true", code=1)
    assert "this run did not write" in stale["error"]["message"] and not stale["metrics"]
    assert report(served, "run", "--", "false", code=1)["error"]["kind"] == "workload"

    # `vllm bench serve` is told to save its results.
    script = f'exec "$0" {shlex.quote(str(SERVE))} ask {port} "$@"'
    found = report(served, "run", "--require", 7, "--", "sh", "-c", script, served.python, "bench", "serve")
    assert found["metrics"]["output_throughput"] == 3


def test_run_leaves_others_alone_and_says_why_a_service_did_not_start(served, port):
    with socket.create_server(("127.0.0.1", port)):
        found = report(served, "run", *served.workload, code=1)
    assert f"listens on port {port}" in found["error"]["message"] and found["folder"] is None
    served.configure(service={"command": "echo no such model; exit 3"})
    assert (
        "exited with 3 before it was ready:\nno such model" in served.run("run", "--", "true", code=1).stderr
    )
    served.configure(service={"command": "echo --api-key opensesame $HF_TOKEN; exit 3"})
    said = served.run("run", "--", "true", code=1, HF_TOKEN="swordfish").stderr
    kept = str(contents(served.checkout / ".buildkit/builds/1/runs/2"))
    assert "--api-key *** ***" in kept and not re.search("opensesame|swordfish", said + kept)
    served.configure(service={"command": "sleep 600", "timeout": 0.2})
    assert "did not answer 200" in served.run("run", "--", "true", code=1).stderr
    served.configure(service={"command": None})
    assert "no service to start" in served.run("run", "--", "true", code=2).stderr


def test_compare_alternates_and_puts_the_pin_back(served):
    build(served, 6)
    build(served, 13)
    before = pin(served)
    found = report(served, "compare", 1, 2, "--runs", 2, *served.workload)
    assert [(run["build"], run["metrics"]["output_throughput"]) for run in found["runs"]] == [
        (1, 3),
        (2, 6),
        (2, 6),
        (1, 3),
    ]
    throughput, ttft = found["metrics"]["output_throughput"], found["metrics"]["mean_ttft_ms"]
    assert (throughput["change"], throughput["within_noise"], ttft["within_noise"]) == (100, False, True)
    assert pin(served) == before and 13 in served.marks()
    assert "+100.0%" in served.run("compare", 1, 2, "--runs", 1, *served.workload).stdout

    # Build 3 takes the fallback.
    found = report(served, "compare", 1, 3, *served.workload, code=1)
    assert "gate 6" in found["error"]["message"]
    assert (found["metrics"], found["runs"][1]["metrics"], len(found["runs"])) == ({}, {}, 2)
    assert pin(served) == before


@pytest.mark.slow
def test_compare_puts_the_pin_back_when_it_is_killed(served):
    build(served, 6)
    served.configure(service={"command": served.settings["service"]["command"].removesuffix(" --detach")})
    for number, code in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        flag = served.root / number.name
        child = served.start("compare", 1, 2, "--", "sh", "-c", f"touch {flag}; sleep 600")
        wait_for(lambda flag=flag, child=child: flag.exists() or child.poll())
        assert pin(served)[0] == 1
        child.send_signal(number)
        child.communicate(timeout=60)
        assert child.returncode == code
        wait_for(lambda: pin(served)[0] == 2, 30)
        served.run("verify", "--idle", "--require", 5)


def test_noise():
    # The gaps are 1, 2 and 3. With 2 degrees of freedom, the margin is 4.303 / √3.
    close, far = (noise.paired([99, 100, 101], other) for other in ([100, 102, 104], [119, 121, 123]))
    assert (close.change, close.margin) == (2, pytest.approx(2.484, abs=0.01))
    assert (close.within_noise, far.within_noise) == (True, False)
    assert noise.paired([1], [9]).margin is None
    assert noise.paired([0, 0], [1, 2]).change is None
