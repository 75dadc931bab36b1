"""The workers that use torch: probes that stay alive in the service's Python."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from buildkit import probes
from buildkit.workers.supervisor import Greeting, Supervisor, script_command

PROBES = Path(probes.__file__).parent / "ops"
# Importing a vendor's torch from a shared disk can take minutes.
_SLOW_STEPS = dict.fromkeys(("start", "import", "recipe", "profile"), 300.0)
# Otherwise glibc returns each large tensor to the kernel, and a CPU timing is mostly page faults.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


class WorkerSetup(NamedTuple):
    """How to get at the device. An empty `device` means the first accelerator, or else the CPU."""

    python: str
    env: Mapping[str, str] | None = None
    modules: Sequence[str] = ()
    device: str = ""
    timeout: float = 60.0

    def supervisor(self, probe: str, greeting: Greeting, count: int = 1) -> Supervisor:
        # A probe imports those beside it, whatever PYTHONSAFEPATH says.
        command = script_command(self.python, PROBES / probe, PROBES)
        env = {**_KEEP_FREED_MEMORY, **(self.env or os.environ)}
        return Supervisor(command, env, greeting, count, least_timeouts=_SLOW_STEPS)
