"""Slow disks, the work dir, and the team's cache."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from buildkit.doctor.configure_benchmark import BenchReport, Timing, advise
from tests.workspace import BUILDKIT, ROOT, contents, wait_for


def slow(backing, mount, delay_us):
    return [ROOT / "tests/real/rig/slowfs", backing, mount, str(delay_us)]


@pytest.mark.slow
def test_bench_configure_reports_each_place_and_leaves_nothing(cpu):
    mount, extra = cpu.root / "mount", cpu.root / "extra"
    extra.mkdir()
    before = contents(cpu.checkout)
    arguments = ["-C", mount, "bench", "configure", "--runs", "1", "--dir", extra]
    report = cpu.json(*arguments, command=[*slow(cpu.checkout, mount, 1000), *BUILDKIT])
    shared, work, other = report["locations"]
    assert [place["path"] for place in report["locations"]] == [str(mount), str(cpu.work), str(extra)]
    assert shared["filesystem"] == "fuse.slowfs" != work["filesystem"] == other["filesystem"]
    assert shared["latency_ms"]["stat"] >= 1 and report["mixed"]["median_s"] > 0
    assert report["ratio"] == round(shared["median_s"] / work["median_s"], 2)
    assert contents(cpu.checkout) == before and not (cpu.checkout / ".buildkit").exists()
    assert not list(extra.iterdir()) and not list(cpu.work.glob("buildkit-bench-*"))

    cpu.append("CMakeLists.txt", 'file(WRITE ${CMAKE_SOURCE_DIR}/generated.h "")')
    assert "█" in cpu.run("bench", "configure", "--runs", "1").stdout
    assert not (cpu.checkout / "generated.h").exists()


@pytest.mark.parametrize(
    ("checkout", "mixed", "other", "words"),
    [
        ((110, 111, 112), 50, 13, ["8.2 times as fast", "No other folder"]),
        ((110, 111, 112), 14, 5, ["put -B on local disk", "/scratch is faster"]),
        ((13.5, 20, 30), 14, 13, ["No difference"]),
        ((5, 6, 7), 14, 13, ["slower than the checkout's disk"]),
    ],
)
def test_the_advice_follows_from_the_figures(checkout, mixed, other, words):
    def place(low, median, high):
        return Timing("a place", "/scratch", median, low, high)

    locations = [place(*checkout), place(13, 13.5, 14), place(other, other, other)]
    report = BenchReport(3, locations, place(mixed, mixed, mixed), checkout[1] / 13.5, overlay_s=9, files=1)
    assert all(word in " ".join(advise(report)) for word in words)


def without_programs(folder):
    folder.mkdir(mode=0o700)
    return f"mount -t tmpfs -o noexec,size=40g,mode=700 none {folder}"


def test_the_default_work_dir_is_not_remote_a_small_tmpfs_or_noexec(tmp_path):
    remote, small, noexec, local = places = [
        tmp_path / name for name in ("remote", "small", "noexec", "local")
    ]
    small.mkdir()
    local.mkdir()
    choose = f"from buildkit.base import workroot; print(workroot.choose({list(map(str, places))}))"
    script = f'mount -t tmpfs -o size=64m none {small}; {without_programs(noexec)}; exec "$@"'
    command = [*slow(local, remote, 0), "sh", "-ec", script, "sh", sys.executable, "-c", choose]
    assert subprocess.check_output(command, text=True).startswith(f"{local}/buildkit-")


def test_a_build_in_a_noexec_work_dir_names_the_cause(cpu):
    script = f'{without_programs(work := cpu.root / "noexec")}; exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, "sh", *BUILDKIT]
    error = cpu.rebuild(command=command, code=2, BUILDKIT_WORK_DIR=str(work))["error"]
    assert error["kind"] == "work-dir" and "mounted noexec" in error["message"]


def test_a_work_dir_that_others_can_write_to_is_refused(cpu):
    for folder, mode in ((cpu.work, 0o1777), (cpu.root, 0o777)):
        folder.chmod(mode)
        error = cpu.rebuild(code=2)["error"]
        assert error["kind"] == "work-dir" and f"write to {folder}," in error["message"]
        folder.chmod(0o700)


@pytest.mark.slow
def test_in_a_rootless_container_the_hosts_folders_may_lie_above_the_work_dir(cpu):
    rootless = ["unshare", "--map-root-user", *BUILDKIT]
    if os.getuid() == 0:  # For anyone else, the owner of / is such a stranger already.
        cpu.root.parent.chmod(0o755)
        os.chown(cpu.root.parent, 12345, 12345)
        assert cpu.rebuild(code=2)["error"]["kind"] == "work-dir"
    assert cpu.rebuild(command=rootless)["compiled"]
    strangers = cpu.root.parent if os.getuid() == 0 else "/usr"
    assert (
        cpu.rebuild(command=rootless, code=2, BUILDKIT_WORK_DIR=str(strangers))["error"]["kind"] == "work-dir"
    )


@pytest.fixture
def redis(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    command += ["--requirepass", "sesame"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as server:
        ping = ["redis-cli", "-p", str(port), "ping"]
        wait_for(lambda: subprocess.run(ping, capture_output=True).returncode == 0)
        yield f"redis://sesame@127.0.0.1:{port}"
        server.terminate()


@pytest.mark.parametrize(
    ("kind", "project", "marks"),
    [
        pytest.param("redis", "hip", {1, 2, 10, 20, 30, 40}, marks=pytest.mark.slow),
        ("folder", "cpu", {3, 4, 10, 40}),
    ],
)
def test_a_colleagues_checkout_builds_from_the_teams_cache(kind, project, marks, request):
    ours = request.getfixturevalue(project)
    (ours.root / "team").mkdir()
    remote = request.getfixturevalue("redis") if kind == "redis" else str(ours.root / "team")
    ours.configure(cache={"remote": remote})
    first = ours.rebuild()
    home = ours.root / "elsewhere"
    theirs = shutil.copytree(
        ours.checkout, home / "their checkout", ignore=shutil.ignore_patterns(".buildkit")
    )
    (theirs / "csrc/scratch.h").write_text("// Not included anywhere.\n")
    report = ours.rebuild(
        cwd=theirs, HOME=str(home), USER="them", CCACHE_DIR=f"{home}/ccache", BUILDKIT_WORK_DIR=f"{home}/w"
    )
    assert (report["compiled"], report["cached"]) == ([], first["compiled"])
    assert ours.marks() == marks


@pytest.mark.slow
def test_a_cache_that_is_down_or_hangs_costs_a_warning(cpu):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        cpu.configure(cache={"remote": f"http://127.0.0.1:{silent.getsockname()[1]}"})
        assert "is down (timed out)" in cpu.rebuild()["warnings"][0]
    assert "is down (Connection refused)" in cpu.rebuild("--force")["warnings"][0]
    assert 3 in cpu.marks()


def test_an_idle_run_starts_no_process_and_imports_nothing_slow(cpu):
    # A new Python may set LC_CTYPE for itself, which a fork does not. The stamp is for one environment.
    cpu.real_processes = True
    cpu.rebuild()
    cpu.rebuild()
    spy = """if True:
        import atexit, json, sys
        started = []
        sys.addaudithook(lambda event, details: event == "subprocess.Popen" and started.append(details[0]))
        atexit.register(lambda: print(json.dumps([started, list(sys.modules)])))
        from buildkit.cli import main
        main()"""
    started, modules = json.loads(cpu.run("rebuild", command=[sys.executable, "-c", spy]).stdout)
    assert started == [] and not {"git", "rich", "torch", "msgspec"} & set(modules)


def test_weights_environments_and_build_trees_stay_out_of_the_overlay(cpu):
    for path in (
        "env/pyvenv.cfg",
        "env/bin/python",
        "env/lib/a.py",
        "out/CMakeCache.txt",
        "out/CMakeFiles/rules.ninja",
        "out/a.cpp",
        "data/big.txt",
        "notes.txt",
        "m/w.safetensors",
    ):
        cpu.write(path, "x")
    os.truncate(cpu.checkout / "m/w.safetensors", 5 << 30)
    os.truncate(cpu.checkout / "data/big.txt", 2 << 30)
    error = cpu.rebuild(code=2)["error"]
    assert error["kind"] == "limit" and "data/big.txt" in error["message"]
    cpu.configure(exclude=["data/", "tiny/layers/"])
    copied = contents(f"{cpu.rebuild()['work_dir']}/src")
    assert "notes.txt" in copied and not [
        path for path in copied if path.startswith(("env", "out", "data", "m/"))
    ]
    assert (cpu.installed / "layers/linear.py").exists()
