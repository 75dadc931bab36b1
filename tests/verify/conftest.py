"""Real processes for the gates to look at."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import tempfile

import pytest


@pytest.fixture
def alone():
    """Gate 5 looks at the whole machine, so tests that start or forbid services take turns."""
    with open(f"{tempfile.gettempdir()}/buildkit-tests-{os.getuid()}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture
def spawn(alone):
    """Starts a command and waits for its first line. Its process group ends with the test."""
    children = []

    def spawn(*command, **options):
        child = subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, start_new_session=True, **options
        )
        children.append(child)
        child.said = child.stdout.readline().strip()
        assert child.said, f"{command} ended at once"
        return child

    yield spawn
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.communicate()


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
