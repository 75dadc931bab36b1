"""Fixtures that all tests share."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.workspace import ROOT, Workspace

# A shell's background job ignores Ctrl-C, and so would every buildkit that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """A long test that starts last would leave the other workers idle."""
    items.sort(key=lambda item: not item.get_closest_marker("long"))


@pytest.fixture(scope="session")
def shared(tmp_path_factory, worker_id):
    """Opens a folder that all workers of this run share, one of them at a time."""
    own = tmp_path_factory.getbasetemp()
    # .ci/run names one, so that the slow tests find what the quick ones have made.
    base = Path(os.environ.get("TESTS_SHARE") or (own if worker_id == "master" else own.parent))

    @contextlib.contextmanager
    def opened(name):
        (folder := base / name).mkdir(exist_ok=True)
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield folder

    return opened


@pytest.fixture(scope="session")
def hip_sdk(shared):
    """A ROCm-shaped folder around the real clang, which is its lib/llvm/bin/clang++."""
    with shared("sdk") as folder:
        if not (folder / "rocm").exists():
            subprocess.run([ROOT / "tests/real/rig/hip-sdk", folder / "rocm"], check=True)
    return folder / "rocm"


@pytest.fixture(scope="session")
def accelerator_cache(shared):
    """Shared, as on a user's machine, so that the accelerator is proven once and not once per test."""
    with shared("accelerator") as folder:
        return folder


@pytest.fixture
def workspace(tmp_path, accelerator_cache):
    """Makes a `Workspace`, with its options."""

    def make(name="w", **options):
        made = Workspace(tmp_path / name, **options)
        made.work.mkdir(mode=0o700)
        (made.work / "cache").symlink_to(accelerator_cache)
        return made

    return make


@pytest.fixture
def cpu(workspace):
    """The tiny project's _C: plain C++, and the quickest to build."""
    return workspace()


@pytest.fixture
def hip(workspace, hip_sdk):
    """The tiny project's _rocm_C: two .cu files, through torch's hipify."""
    return workspace(sdk=hip_sdk)


@pytest.fixture
def in_memory():
    """A folder of ordinary files below /dev."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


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
