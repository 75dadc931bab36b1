"""The script that `ops repro` writes is run as a vendor would run it."""

import subprocess
import sys

import pytest


def run_script(ops, faults):
    script = ops.folder / "out/repro.py"
    assert "buildkit" not in script.read_text()
    return subprocess.run([sys.executable, script], env=ops.env(faults), capture_output=True, text=True)


def test_the_script_fails_with_the_layout_that_failed_until_the_kernel_is_fixed(ops):
    report = ops.json("repro", "_softmax", "-o", "out", "--html", "page.html", faults="_softmax.out=dense")
    assert (report["kind"], report["files"]) == ("run", ["out/repro.py"])
    assert "#   x: [128, 512] torch.float32, strides [576, 1]" in (ops.folder / "out/repro.py").read_text()
    broken = run_script(ops, "_softmax.out=dense")
    assert (broken.returncode, "WRONG" in broken.stderr) == (1, True)
    assert run_script(ops, "").returncode == 0


@pytest.mark.slow
def test_the_script_of_a_collective_starts_its_own_group(ops):
    ops.run("repro", "c10d::allreduce_", "-o", "out")
    done = run_script(ops, "")
    assert (done.returncode, done.stdout.count("right;")) == (0, 2)


def test_an_ambiguous_name_is_refused(ops):
    assert "aten::rms_norm, _C::rms_norm" in ops.run("repro", "rms_norm", code=2).stderr
