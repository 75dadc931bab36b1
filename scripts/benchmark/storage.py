"""Slow disks, the team's cache, large checkouts and `watch`."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import psutil
from checkout import ROOT, SKINNY, TARGET, Checkout, timed
from edit_loop import COLD_SECONDS, in_turn
from table import Limit, Row

FIRST_OVERLAY = """
from buildkit.base.events import Events
from buildkit.project.resolve import Request
from buildkit.source.overlay import Overlay
from buildkit.session import Session
session = Session.open(Request(), Events())
Overlay(session.project.work).sync(session.project.checkout, session.scan().snapshot, session.events)
"""
OWN_PEAK = """
import atexit, resource
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
from buildkit.cli import main
main()
"""


def behind_slowfs(case, checkout, runs):
    """Runs a case with slowfs over the checkout and the bare build tree, at 1 ms with no attribute cache."""
    inside = [sys.executable, __file__, case.__name__, checkout.rig, checkout.folder, checkout.jobs, runs]
    mounting = [ROOT / "tests/real/rig/slowfs", checkout.shared, checkout.shared, 1000]
    for row in json.loads(timed([*mounting, *inside], env=os.environ, cwd="/")[1].splitlines()[-1]):
        yield Limit(*row) if isinstance(row[2], str) else Row(*row)


def slow(checkout, runs):
    checkout.bare(), checkout.rebuild()
    yield from behind_slowfs(idle_and_overlay, checkout, runs)


def configure(checkout, runs):
    yield from behind_slowfs(against_hand_timing, checkout, runs)


def idle_and_overlay(checkout, runs):
    def ours():
        seconds, report = checkout.rebuild()
        assert report["up_to_date"]
        return seconds

    ours()
    yield Row(
        "slow disk: nothing to do",
        *zip(*(in_turn(n, checkout.bare, ours) for n in range(runs)), strict=True),
        10,
    )

    copy, work = checkout.folder / "copy", checkout.folder / "first-work"
    copy.mkdir()
    sources = [path for path in checkout.path.iterdir() if path.name not in (".git", ".buildkit")]
    copying, overlays = timed(["cp", "-a", *sources, copy], env=checkout.env)[0], []
    for _ in range(runs):
        env = checkout.env | {"BUILDKIT_WORK_DIR": str(work)}
        overlays.append(timed([sys.executable, "-c", FIRST_OVERLAY], env=env, cwd=checkout.path)[0])
        shutil.rmtree(work)
    yield Row("slow disk: first overlay against cp -a", [copying], overlays, 10)
    shutil.rmtree(copy)


def against_hand_timing(checkout, runs):
    copy = shutil.copytree(
        checkout.rig / "vllm", checkout.folder / "copy", ignore=shutil.ignore_patterns(".git")
    )
    output = timed(checkout.command("bench", "configure", f"--runs={runs}", "--json"), env=checkout.env)[1]
    reported = [place["median_s"] for place in json.loads(output.splitlines()[-1])["locations"]]
    places = (("slow", checkout.path, checkout.path / "by-hand"), ("local", copy, copy / "by-hand"))
    for (name, sources, tree), seconds in zip(places, reported, strict=True):
        by_hand = checkout.bare_configure(sources, tree)
        case = f"bench configure, {name}: {seconds:.1f} s, by hand {by_hand:.1f} s"
        yield Limit(case, abs(seconds / by_hand - 1) * 100, "% apart", 20)
        shutil.rmtree(tree)
    shutil.rmtree(copy)


def team(checkout, runs):
    """Against the bare cold build. The colleague has another checkout, environment and work dir."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    remote = {"BUILDKIT_CACHE_REMOTE": f"redis://127.0.0.1:{port}"}
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=checkout.folder, stdout=subprocess.DEVNULL) as server:
        try:
            checkout.git("checkout", "csrc")
            checkout.rebuild("--clean", CCACHE_RESHARE="1", **remote)
            samples = []
            for _ in range(runs):
                colleague = Checkout(checkout.rig, checkout.folder / "colleague", checkout.jobs)
                seconds, report = colleague.rebuild(**remote)
                assert (report["compiled"], len(report["cached"])) == ([], 3), report["output"]
                samples.append(seconds)
                shutil.rmtree(colleague.folder)
        finally:
            server.terminate()
    cold = float((checkout.folder / COLD_SECONDS).read_text())
    yield Row("second checkout from Redis, against cold", [cold], samples, 20)


def large(checkout, runs):
    """The checkout and its package, grown to 50,000 files with copies of their own folders."""
    big = Checkout(checkout.rig, checkout.folder / "large", checkout.jobs)
    big.env["CCACHE_DIR"] = checkout.env["CCACHE_DIR"]

    def count():
        return sum(
            len(names)
            for top, _, names in os.walk(big.path)
            if "/.git" not in top and "/.buildkit" not in top
        )

    def peak():
        command = [sys.executable, "-c", OWN_PEAK, *big.command("rebuild", TARGET)[1:]]
        return int(timed(command, env=big.env)[1].split()[-1]) * 1024

    def measure():
        first = peak()
        big.rebuild()
        stamped = [big.rebuild()[0] for _ in range(3 * runs)]
        # Another environment makes the stamp useless, and the whole checkout is scanned.
        scanned = [big.rebuild(ROUND=str(number))[0] for number in range(runs)]
        return count(), median(stamped), median(scanned), first

    files, stamped, scanned, _ = measure()
    skipped = shutil.ignore_patterns("copy-*", ".git", ".buildkit", "__pycache__", "vllm.egg-info")
    for number in range(-(-50_000 // files) - 1):
        shutil.copytree(
            checkout.rig / "vllm", big.path / f"copy-{number}", ignore=skipped, copy_function=shutil.copy
        )
        (big.path / f"copy-{number}/vllm").rename(big.path / f"vllm/copy-{number}")
        shutil.copytree(big.path / f"vllm/copy-{number}", big.site / f"vllm/copy-{number}")
    big.git("add", "--force", "--all", "--", ".", ":!.buildkit")
    big.git("commit", "-qm", "Grow")
    big.git("tag", "-f", "v0.18.1")
    more, slower, scanned_slower, first = measure()
    big.edit(SKINNY)
    peaks = {"the first build": first, "a kernel's edit": peak()}
    growth = round(more / files, 1)
    yield Limit(f"{more:,} files: nothing to do, {slower:.2f} s", slower / stamped, "times as long", growth)
    yield Limit(
        f"{more:,} files: the same with a full scan, {scanned_slower:.2f} s",
        scanned_slower / scanned,
        "times as long",
        growth,
    )
    for name, used in peaks.items():
        yield Limit(f"{more:,} files: own peak memory in {name}", used / 1e6, "MB", 200)
    shutil.rmtree(big.folder)


def watch(checkout, runs):
    """200 saves of a Python file, each with new content."""
    module = checkout.path / "vllm/envs.py"
    original, delays, planned, memory = module.read_text(), [], [], []
    with subprocess.Popen(
        checkout.command("watch", TARGET), env=checkout.env, stderr=subprocess.PIPE, text=True
    ) as child:

        def wait_for(words):
            assert any(words in line for line in child.stderr)

        process = psutil.Process(child.pid)
        try:
            wait_for("waiting for a save")
            time.sleep(2)
            process.cpu_percent()
            time.sleep(30)
            idle_cpu = process.cpu_percent()
            for number in range(200):
                start = time.perf_counter()
                module.write_text(f"{original}# {time.time()} {number}\n")
                wait_for("saved")
                delays.append(time.perf_counter() - start)
                wait_for("changed")
                planned.append(time.perf_counter() - start)
                wait_for("waiting for a save")
                memory.append(process.memory_info().rss / 1e6)
        finally:
            child.terminate()
            module.write_text(original)
    yield Limit(f"watch: save to start (to the plan: {median(planned):.2f} s)", median(delays), "s", 0.3)
    yield Limit("watch: CPU while idle", idle_cpu, "%", 1)
    early, late = median(memory[10:30]), median(memory[-20:])
    yield Limit(
        f"watch: memory over 200 saves, {early:.0f} to {late:.0f} MB", (late / early - 1) * 100, "% more", 10
    )


if __name__ == "__main__":
    case, rig, folder, jobs, runs = sys.argv[1:]
    print(json.dumps(list(globals()[case](Checkout(Path(rig), Path(folder), int(jobs)), int(runs)))))
