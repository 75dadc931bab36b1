"""`buildkit verify` and `kernels`, on real builds."""

import json
import os
import shutil
import signal
import time
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

from tests.workspace import contents, wait_for

DATA = Path(__file__).parent / "data"
NORM = "csrc/cpu/norm.cpp"
# The real dispatcher, reached through Python: compiling torch's headers would take most of a minute.
REGISTER = r"""
  PyRun_SimpleString("import os, torch\n"
    "library = torch.library.Library('tiny', 'DEF')\n"
    "for name in 'norm', 'on_gpu', 'declared': library.define(name + '(Tensor x) -> Tensor')\n"
    "library.impl('norm', lambda x: x, 'CPU'); library.impl('on_gpu', lambda x: x, 'CUDA')");
  return PyModule_Create"""


def failing(workspace, number, *arguments, **options):
    """What the gate says, having checked that it is the first to fail and that none ran after it."""
    report = workspace.json("verify", *arguments, code=1, **options)
    statuses = [gate["status"] for gate in report["gates"]]
    assert statuses.index("fail") == number - 1, report
    assert statuses[number:] == ["unproven"] * (7 - number)
    assert not report["ok"] and report["error"]["hint"]
    return "\n".join(report["gates"][number - 1]["evidence"])


def test_gates_with_nothing_to_judge_are_unproven_and_nothing_is_written(cpu):
    assert "no build is pinned" in failing(cpu, 1)
    cpu.rebuild()
    before = contents(cpu.checkout, times=True), contents(cpu.site, times=True)
    report = cpu.json("verify", "--require", 4)
    names = ["source", "compile", "install", "ops", "process", "dispatch", "results"]
    assert [(gate["number"], gate["name"]) for gate in report["gates"]] == list(enumerate(names, 1))
    assert [gate["status"] for gate in report["gates"]] == ["pass"] * 4 + ["unproven"] * 3
    assert "gate 5 (process) is unproven, and required" in cpu.run("verify", "--require", 5, code=1).stderr
    assert (contents(cpu.checkout, times=True), contents(cpu.site, times=True)) == before
    for wrong in (
        ["_D"],
        ["--expect", "shape"],
        ["--expect", "a=1"],
        ["--kernel", "k"],
        ["--log", "missing"],
    ):
        assert cpu.json("verify", *wrong, code=2)["error"]["hint"]

    cpu.edit("csrc/tuning.h", "MARK(10)", "MARK(11)")
    assert "csrc/tuning.h" in failing(cpu, 1)
    cpu.edit("csrc/tuning.h", "MARK(11)", "MARK(10)")
    (cpu.outside / "sdk.h").write_text((cpu.outside / "sdk.h").read_text() + "\n// updated\n")
    assert "sdk.h" in failing(cpu, 2)


def test_only_part_of_the_python_change_is_installed(cpu):
    cpu.edit("tiny/ops.py", "1", "2")
    cpu.write("tiny/added.py", "")
    cpu.rebuild()
    cpu.install_wheel()
    said = failing(cpu, 1)
    assert "only 1 of 2 changed package files" in said and "ops.py differs" in said
    cpu.rebuild()
    cpu.run("verify", "--require", 4)
    cpu.edit("tiny/layers/linear.py", "8", "9")
    assert "tiny/layers/linear.py" in failing(cpu, 1)


def test_the_same_name_holds_another_binary_or_none(cpu):
    cpu.rebuild()
    first = shutil.copy(cpu.library(), cpu.root / "first.so")
    cpu.edit(NORM, "MARK(3)", "MARK(5)")
    cpu.rebuild()
    shadow = shutil.copy(first, cpu.installed / f"_C{EXTENSION_SUFFIXES[0]}")
    assert f"{shadow} is build 1, not build 2, and Python imports it instead" in failing(cpu, 3)
    os.replace(shadow, cpu.library())
    assert "is build 1, not build 2" in failing(cpu, 3)
    cpu.library().write_bytes(b"")
    assert "no build that buildkit knows" in failing(cpu, 3)
    cpu.library().unlink()
    cpu.service("import tiny")
    assert "finds tiny, but not its _C.abi3.so" in failing(cpu, 3)


@pytest.mark.slow
def test_the_file_is_new_but_an_old_process_or_an_orphan_runs_the_old_one(cpu, spawn, port):
    def start():
        return spawn(cpu.python, DATA / "serve.py", "serve", str(port), env=cpu.env)

    cpu.rebuild()
    server = start()
    engine = server.said.split()[1]
    cpu.run("verify", "--port", port, "--require", 5)
    assert f"pid {server.pid} " in failing(cpu, 5, "--idle")
    cpu.edit(NORM, "MARK(3)", "MARK(5)")
    for _ in ("building", "with nothing to do"):
        assert f"pid {engine} (TINY::EngineCore) still runs build 1" in cpu.rebuild()["stderr"]
    assert f"pid {engine} (TINY::EngineCore) still runs build 1" in failing(cpu, 5)
    server.kill()
    server.wait()
    start()
    assert f"pid {engine} (TINY::EngineCore) is an orphan" in failing(cpu, 5, "--port", port)
    os.kill(int(engine), signal.SIGKILL)
    wait_for(lambda: cpu.run("verify", "--port", port, "--require", 5, code=None).returncode == 0, 10)


@pytest.mark.slow
def test_ops_need_a_kernel_for_the_device(cpu):
    cpu.include_python_h()
    cpu.edit("csrc/module.cpp", "  return PyModule_Create", REGISTER)
    cpu.configure(ops={"_C": ["norm"]})
    cpu.rebuild()
    said = failing(cpu, 4, "--op", "declared", "--op", "on_gpu", "--op", "nrom")
    assert "tiny::norm has a CPU kernel" in said
    assert "tiny::declared has a schema, but no CPU kernel" in said
    assert "tiny::on_gpu has a schema, but no CPU kernel" in said
    assert "no op nrom" in said

    # torch has an op of that name too, which proves nothing about ours.
    for op, code in (("aten::norm", 1), ("tiny::norm", 0)):
        event = {"ph": "X", "cat": "cpu_op", "name": op, "ts": time.time() * 1e6}
        (cpu.root / "trace.json").write_text(json.dumps({"traceEvents": [event]}))
        cpu.run("verify", "--trace", cpu.root / "trace.json", code=code)


def test_the_real_import_error_is_shown(cpu):
    guard = """
      if (getenv("CRASH")) abort();
      if (getenv("REFUSE")) return PyErr_Format(PyExc_ImportError, "no driver today");
      return PyModule_Create"""
    cpu.include_python_h()
    cpu.edit("csrc/module.cpp", "  return PyModule_Create", guard)
    cpu.rebuild()
    assert "ImportError: no driver today" in failing(cpu, 4, REFUSE="1")
    assert "killed by signal 6" in failing(cpu, 4, CRASH="1")


@pytest.mark.slow
def test_device_code(hip):
    def trace(kernel):
        event = {"ph": "X", "ts": time.time() * 1e6, "args": {"External id": 1}}
        events = [event | {"cat": "cpu_op", "name": "tiny::gemm"}, event | {"cat": "kernel", "name": kernel}]
        (hip.root / "trace.json").write_text(json.dumps({"traceEvents": events}))
        return "--trace", hip.root / "trace.json"

    hip.rebuild("--name", "first")
    hip.edit("csrc/rocm/gemm.cu", "MARK(1)", "MARK(2)")
    assert "changed: gemm_kernel" in hip.rebuild()["stderr"]
    listed = hip.json("kernels")["kernels"]
    assert {(each["arch"], each["spills"]) for each in listed} == {("gfx90a", 0)}
    assert "bias_kernel(int volatile*)" in [each["name"] for each in listed]
    (change,) = hip.json("kernels", "--diff", "first")["changes"]
    assert change["name"].startswith("gemm_kernel") and change["before"]["code"] != change["after"]["code"]
    table = hip.run("kernels", "1", "--match", "bias").stdout
    assert "bias_kernel" in table and "gemm_kernel" not in table

    assert "the binary holds gfx90a" in hip.run("verify", *trace("gemm_kernel(int volatile*)")).stdout
    assert "no kernel that this build changed" in failing(hip, 6, *trace("bias_kernel(int volatile*)"))
    assert "compiled for gfx90a, not for gfx906" in failing(hip, 2, BUILDKIT_ARCH="gfx906")

    hip.append("csrc/rocm/gemm.cu", "#ifdef __gfx942__\n__global__ void tuned() {}\n#endif")
    assert "csrc/rocm/gemm.cu changed, but no device code did" in hip.rebuild()["stderr"]
