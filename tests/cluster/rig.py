"""A real Ray cluster on this machine, in a network namespace that has only loopback, so it can reach nothing else."""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import psutil

from tests.workspace import wait_for

ADDRESS = "127.0.0.1:6379"
HOLD_LOOPBACK = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS: up
print(*(name for _, name in socket.if_nameindex()), flush=True)
sys.stdin.read()
"""
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Every node's housekeeping runs on this one machine, at the cost of the compiles.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    # A node that is killed is missed in seconds, and one on a busy machine is not.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "30000",
    "RAY_health_check_failure_threshold": "3",
}


def without_torch(folder):
    """For a .pth file: the tests' own packages, but for the one that takes seconds to import."""
    folder.mkdir()
    for path in Path(sysconfig.get_path("platlib")).iterdir():
        if not path.name.startswith("torch"):
            (folder / path.name).symlink_to(path)
    return folder


class Cluster(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        # Ray's sockets need a short path.
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        self.callback(shutil.rmtree, self.folder, ignore_errors=True)
        as_root = ["--map-root-user"] * bool(os.getuid())
        command = ["unshare", "--net", *as_root, sys.executable, "-c", HOLD_LOOPBACK]
        holder = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline().split()[0] == b"lo"
        self.inside = [
            "nsenter",
            f"--target={holder.pid}",
            "--net",
            *["--user", "--preserve-credentials"] * bool(as_root),
        ]
        self.nodes = {}
        self.credentials = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}

    def start(self, command, env=os.environ, **options):
        """In the namespace, until the cluster ends."""
        options["env"] = {**env, **self.credentials}
        child = subprocess.Popen(
            [*self.inside, *map(str, command)], text=True, start_new_session=True, **options
        )
        self.callback(kill, child)
        return child

    def add(self, name, python, *, wrapper=(), cores=1):
        """The first is the head. It waits only for those before it, as two would take the same sockets."""
        wait_for(self.are_up)
        (temporary := self.folder / name).mkdir(exist_ok=True)
        port = 10000 + 1000 * len(list(self.folder.glob("*.log")))
        options = [
            f"--node-name={name}",
            f"--num-cpus={cores}",
            "--num-gpus=0",
            "--include-log-monitor=false",
            "--object-store-memory=200000000",
        ]
        options += [
            "--node-ip-address=127.0.0.1",
            f"--min-worker-port={port}",
            f"--max-worker-port={port + 999}",
        ]
        head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={self.folder}/ray"]
        options += [f"--address={ADDRESS}"] if self.nodes else head
        env = {"PATH": os.environ["PATH"], "HOME": str(temporary), "TMPDIR": str(temporary), **SETTINGS}
        env["BUILDKIT_WORK_DIR"] = str(temporary / "work")
        log = self.folder / f"{port}.log"
        command = [
            *wrapper,
            python,
            "-um",
            "ray.scripts.scripts",
            "start",
            "--block",
            "--disable-usage-stats",
            *options,
        ]
        with log.open("w") as stream:
            self.nodes[name] = self.start(command, cwd="/", env=env, stdout=stream, stderr=stream)
        self.nodes[name].log = log

    def are_up(self):
        for node in self.nodes.values():
            assert node.poll() is None or node.returncode == -9, node.log.read_text()
        return all("Ray runtime started" in node.log.read_text() for node in self.nodes.values())

    def kill(self, name):
        kill(self.nodes[name])


def kill(child):
    """With all that it has started, as when a machine loses power."""
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [] if child.returncode else [top := psutil.Process(child.pid), *top.children(recursive=True)]
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    child.communicate()
