"""Kills, full disks and damaged files: nothing is partial or lost, and the next run repairs the rest."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.forks import Fault
from tests.workspace import BUILDKIT, contents, wait_for

NORM = "csrc/cpu/norm.cpp"
# FAULT_STRIDE=1 puts a fault at every step.
STRIDE = int(os.environ.get("FAULT_STRIDE", "13"))
KINDS = ["kill", "full", "interrupt"]


def visible(package):
    """What an import can see."""
    return {path: data for path, (data, *_) in contents(package).items() if not path.startswith(".buildkit")}


@pytest.fixture
def two_builds(cpu):
    """Build 1 is installed. Build 2 replaces, adds, deletes and reverts files."""
    (cpu.root / "wheel/tiny/_C.abi3.so").write_text("the wheel's own")
    cpu.install_wheel()
    cpu.original = contents(cpu.site, times=True)
    cpu.write("tiny/layers/config.json", "{}")
    cpu.rebuild()
    cpu.git("checkout", "tiny")
    cpu.edit(NORM, "MARK(3)", "MARK(103)")
    cpu.write("tiny/ops.py", "VALUE = 2\n")
    cpu.write("tiny/new/table.json", "[]")
    (cpu.checkout / "tiny/layers/linear.py").unlink()
    cpu.rebuild("--no-install")
    return cpu


def each_fault(workspace, kind, command, first=1, stride=5):
    """Runs the command from the same start with the fault at a later step each time, and yields how it ended."""
    saved = shutil.copytree(workspace.site, workspace.root / "saved")
    for step in itertools.count(first, stride) if STRIDE > 1 else itertools.count(1):
        done = workspace.run(*command, fault=Fault(kind, str(workspace.site), step), code=None)
        if "fault injected" not in done.stderr:
            assert done.returncode == 0 and step > 15
            return
        yield done
        shutil.rmtree(workspace.site)
        shutil.copytree(saved, workspace.site)


def states(workspace):
    old = visible(workspace.installed)
    workspace.run("use", "2")
    new = visible(workspace.installed)
    workspace.run("use", "1")
    assert visible(workspace.installed) == old != new
    return old, new


@pytest.mark.slow
def test_a_kill_during_the_install(two_builds):
    old, new = states(two_builds)
    mixed = 0
    for done in each_fault(two_builds, "kill", ["rebuild"], stride=3):
        assert done.returncode == -signal.SIGKILL
        now = visible(two_builds.installed)
        assert all(data in (old.get(path), new.get(path)) for path, data in now.items())
        if now not in (old, new):
            mixed += 1
            assert json.loads(two_builds.run("status", "--json", code=1).stdout)["interrupted"]
        report = json.loads(two_builds.run("rebuild", "--json").stdout)
        assert visible(two_builds.installed) == new and (now in (old, new) or report["repaired"])
        two_builds.run("restore")
        assert contents(two_builds.site, times=True) == two_builds.original
    assert mixed > 1


@pytest.mark.slow
def test_a_kill_during_restore(two_builds):
    two_builds.run("use", "2")
    for _ in each_fault(two_builds, "kill", ["restore"]):
        two_builds.run("restore")
        assert contents(two_builds.site, times=True) == two_builds.original


@pytest.mark.parametrize(
    ("kind", "code", "first"), [("full", 2, 1), pytest.param("interrupt", 130, 3, marks=pytest.mark.slow)]
)
def test_an_error_during_the_install_leaves_one_whole_build(two_builds, kind, code, first):
    old, new = states(two_builds)
    for done in each_fault(two_builds, kind, ["use", "2"], first):
        pinned = json.loads((two_builds.site / ".buildkit-tiny/pin.json").read_text())["build"]
        assert visible(two_builds.installed) == {1: old, 2: new}[pinned]
        assert done.returncode == {1: code, 2: 0}[pinned]


@pytest.mark.parametrize("kinds", ["+".join(KINDS)] if STRIDE > 1 else KINDS)
@pytest.mark.parametrize("place", ["checkout/.buildkit", pytest.param("work", marks=pytest.mark.slow)])
def test_a_fault_in_the_store_or_the_work_dir(cpu, place, kinds):
    """Each round is a new build, on what the faults before it have left. The kinds take turns."""
    cpu.rebuild()
    mark = 3
    for step, kind in zip(itertools.count(1, STRIDE), itertools.cycle(kinds.split("+"))):
        cpu.edit(NORM, f"MARK({mark})", f"MARK({100 + step})")
        cpu.write("tiny/ops.py", f"VALUE = {step}\n")
        if step % 2:
            cpu.cmake("# configure")
        before, mark = visible(cpu.installed), 100 + step
        fault = Fault(kind, str(cpu.root / place), step)
        done = cpu.run("rebuild", "--name", f"n{step}", fault=fault, code=None)
        if done.returncode and kind != "kill":
            assert visible(cpu.installed) == before, done.stderr
        elif not done.returncode:
            assert mark in cpu.marks()
        if "fault injected" not in done.stderr:
            assert done.returncode == 0 and step > 15
            break
        cpu.run("rebuild")
        assert cpu.marks() == {mark, 4, 10, 40} and str(step) in (cpu.installed / "ops.py").read_text()


def in_own_mounts(script):
    """A command that runs buildkit after `script`, in a mount namespace that ends with it."""
    return ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, "sh", *BUILDKIT]


@pytest.mark.slow
def test_a_really_full_disk_and_a_read_only_one(two_builds):
    site, kept, after = two_builds.site, two_builds.root / "kept", two_builds.root / "after"
    shutil.copytree(site, kept)
    full = f"""
        mount -t tmpfs -o size=1m none {site}; cp -a {kept}/. {site}
        cat /dev/zero > {site}/filler 2>/dev/null || truncate -s -8K {site}/filler
        "$@" || code=$?; cp -a {site}/tiny {after}; exit $code"""
    assert two_builds.rebuild(command=in_own_mounts(full), code=2)["error"]["kind"] == "disk-full"
    assert contents(after) == contents(kept / "tiny")

    read_only = in_own_mounts(f'mount --bind -o ro {site} {site}; exec "$@"')
    error = two_builds.rebuild(command=read_only, code=2)["error"]
    assert "is read-only" in error["message"] and "--no-install" in error["hint"]


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 130)]
)
def test_no_compiler_outlives_buildkit(cpu, number, code):
    cpu.wrap_compiler(f"trap '' TERM INT; {cpu.hold}")
    (cpu.root / "hold").touch()
    with cpu.start("rebuild") as child:
        wait_for((cpu.root / "held").exists)
        family = psutil.Process(child.pid).children(recursive=True)
        child.send_signal(number)
        assert child.wait() == code

    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    assert len(family) > 3
    wait_for(lambda: not any(map(is_alive, family)), 30)
    (cpu.root / "hold").unlink()
    cpu.rebuild()
    assert 3 in cpu.marks()


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_digit(path):
    """In a JSON file, this leaves valid JSON."""
    data = bytearray(path.read_bytes())
    data[max(data.rfind(digit) for digit in b"1234")] += 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [truncate, flip_a_digit])
def test_each_damaged_file_is_repaired_and_said_to_be(two_builds, damage):
    cpu = two_builds
    store, ours = cpu.checkout / ".buildkit", cpu.site / ".buildkit-tiny"
    work = Path(cpu.rebuild()["work_dir"])

    def pinned_library():
        sha256 = cpu.json("status")["targets"]["_C"]["sha256"]
        return store / "objects" / sha256[:2] / sha256

    for find in (
        lambda: store / f"builds/{cpu.json('status')['build']}/record.json",
        lambda: store / "store.json",
        pinned_library,
        cpu.library,
        lambda: ours / "pin.json",
        lambda: ours / "originals.json",
    ):
        damage(path := find())
        assert cpu.rebuild()["repaired"], path
        assert 103 in cpu.marks() and (cpu.installed / "ops.py").read_text() == "VALUE = 2\n"
    assert list(store.glob("builds/*/record.json.damaged"))

    for mark, index in enumerate(
        (work.parent / "index", work / "overlay.index", work / "build/buildkit.state"), 110
    ):
        damage(index)
        cpu.write("csrc/tuning.h", f"#define TILE MARK({mark})\n")
        assert cpu.rebuild()["repaired"], index
        assert mark in cpu.marks()
    shutil.rmtree(cpu.work)
    cpu.write("csrc/tuning.h", "#define TILE MARK(120)\n")
    cpu.rebuild()
    assert 120 in cpu.marks()
    cpu.run("restore")
    assert contents(cpu.site, times=True) == cpu.original


def test_a_newer_format_is_left_alone_and_a_damaged_binary_or_backup_is_never_installed(two_builds):
    store, ours = two_builds.checkout / ".buildkit", two_builds.site / ".buildkit-tiny"
    for path in (
        store / "store.json",
        store / "builds/1/record.json",
        ours / "pin.json",
        ours / "originals.json",
    ):
        text = path.read_text()
        path.write_text(json.dumps(json.loads(text) | {"format": 99}))
        before = contents(store), contents(two_builds.site)
        for command in ("rebuild", "gc"):
            error = two_builds.json(command, code=2)["error"]
            assert error["kind"] == "newer-format" and str(path) in error["message"]
        assert (contents(store), contents(two_builds.site)) == before
        path.write_text(text)

    before = contents(two_builds.installed)
    flip_a_digit(Path(two_builds.json("show", "2")["targets"]["_C"]["files"]["_C.abi3.so"]["stored"]))
    truncate(two_builds.site / ".buildkit-tiny/originals/_C.abi3.so")
    for command in (["use", "2"], ["restore"]):
        assert two_builds.json(*command, code=1)["error"]["kind"] == "damaged"
        assert contents(two_builds.installed) == before


def test_secrets_reach_no_record_and_no_log(cpu):
    cpu.append(
        "CMakeLists.txt",
        'message(STATUS "$ENV{VLLM_API_KEY} $ENV{HF_TOKEN} $ENV{https_proxy}")',
    )
    cpu.configure(cache={"remote": "redis://me:hunter2-a@127.0.0.1:1"}, env={"HF_TOKEN": "hunter2-b"})
    (cpu.checkout / ".git/info/exclude").unlink()
    cpu.env |= {"VLLM_API_KEY": "hunter2-c", "https_proxy": "http://me:hunter2-d@127.0.0.1:1"}
    done = cpu.run("rebuild", "--json")
    assert "*** *** http://***@127.0.0.1:1" in (cpu.checkout / ".buildkit/builds/1/build.log").read_text()
    events = map(json.loads, (cpu.checkout / ".buildkit/builds/1/events.jsonl").read_text().splitlines())
    compiled = next(each for each in events if each["event"] in ("compile", "cached"))
    assert compiled.keys() == {"build", "event", "level", "message", "timestamp", "source", "method"}
    cpu.append("CMakeLists.txt", 'message(FATAL_ERROR "$ENV{VLLM_API_KEY}")')
    failed = cpu.run("rebuild", "--json", code=1)
    assert "hunter2" not in done.stdout + done.stderr + failed.stdout + failed.stderr
    assert subprocess.run(["grep", "-rl", "hunter2", cpu.checkout / ".buildkit", cpu.site]).returncode == 1
