"""Kills a command at one write after another, and looks for what it leaves. FAULT_STRIDE=1 takes every write."""

import os
import signal

from buildkit.base.files import TEMPORARY_SUFFIX
from tests.forks import Fault

_STRIDE = int(os.environ.get("FAULT_STRIDE", "0"))


def each_kill(workspace, command):
    """Yields after each kill and the `gc` that follows it. By default it kills at writes 1, 2, 4, 8 and so on."""
    (temporary := workspace.root / "tmp").mkdir(exist_ok=True)
    edits, step = workspace.git("status", "--short"), 1
    while True:
        fault = Fault("kill", str(workspace.root), step)
        done = workspace.run(*command, fault=fault, code=None, TMPDIR=temporary)
        if "fault injected" not in done.stderr:
            assert done.returncode == 0 and step > 5, done.stderr
            return
        assert done.returncode == -signal.SIGKILL
        workspace.run("gc", TMPDIR=temporary)
        left = [*workspace.root.rglob(f"*{TEMPORARY_SUFFIX}"), *temporary.iterdir()]
        left += workspace.work.glob("temporary/*/*")
        left += (workspace.checkout / ".buildkit").glob("recordings/.*")
        assert not left and workspace.git("status", "--short") == edits, (step, left)
        yield
        step += _STRIDE or step
