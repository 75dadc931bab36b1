"""Accelerated objects are confirmed by a plain compile, and one that differs is neither kept nor measured."""

import json
import shutil

import msgspec
import psutil
import pytest

from buildkit.base import documents
from buildkit.model.record import Record
from tests.rebuild.test_watch import watching
from tests.workspace import contents, wait_for

GEMM, ATTENTION = "csrc/rocm/gemm.cu", "csrc/rocm/attention.cu"
# The accelerator runs the jobs that the compiler lists, so only a plain compile gets this wrapper's flag.
WRAPPER = """#!/bin/sh
case "$*" in
  *-###*|*-cc1*) ;;
  *rocm/gemm.hip|*rocm/attention.hip)
    root=${{PWD%/work/*}}
    echo $$ > "$root/pid"
    while [ -e "$root/hold" ]; do touch "$root/held"; sleep 0.05; done
    set -- -DUNLISTED "$@";;
esac
exec {} "$@"
"""
SKEWED = """
#ifdef UNLISTED
#define TILE MARK(111)
#else
#define TILE MARK(110)
#endif
"""


@pytest.fixture
def forked(workspace, hip_sdk, shared):
    """All tests share the SDK, so that the accelerator is proven for its compiler once."""
    with shared("forked-sdk") as folder:
        sdk = folder / "rocm"
        if not sdk.exists():
            compiler = shutil.copytree(hip_sdk, sdk, symlinks=True) / "lib/llvm/bin/clang++"
            real = compiler.readlink()
            compiler.unlink()
            compiler.write_text(WRAPPER.format(real))
            compiler.chmod(0o755)
    return workspace(sdk=sdk)


def quick(workspace, **options):
    report = workspace.json("audit", "--quick", **options)
    return report["targets"]["_rocm_C"] | report


def gate_2(report):
    return report["gates"][1]["status"], "\n".join(report["gates"][1]["evidence"])


@pytest.mark.slow
def test_only_what_is_unconfirmed_is_compiled_wherever_its_object_is(forked):
    forked.rebuild()
    assert forked.json("status")["unconfirmed"] == [ATTENTION, GEMM]
    (objects,) = forked.work.glob("*/rocm/build/CMakeFiles/_rocm_C.dir")
    before = contents(objects, times=True)
    found = quick(forked)
    assert (found["status"], found["compiled"], found["kernels"]) == ("same", [ATTENTION, GEMM], 3)
    assert contents(objects, times=True) == before

    for mark in (110, 112):
        forked.write("csrc/tuning.h", f"#define TILE MARK({mark})\n")
        forked.rebuild()
    forked.run("use", 2)
    refused = quick(forked, code=1)
    assert (refused["error"]["kind"], refused["unconfirmed"]) == ("edited", [GEMM])

    # As in a new container.
    forked.write("csrc/tuning.h", "#define TILE MARK(110)\n")
    shutil.rmtree(objects.parents[3])
    found = quick(forked)
    assert (found["status"], found["compiled"], found["unconfirmed"]) == ("same", [GEMM], [])
    assert forked.json("show", 3)["unconfirmed"] == [GEMM]

    # As release 0.2.0 recorded it: only a build of the whole target can confirm that.
    path = forked.checkout / ".buildkit/builds/2/record.json"
    record = json.loads(path.read_text())
    for unit in record["targets"]["_rocm_C"]["evidence"]["compiles"]:
        del unit["object"], unit["identity"]
    documents.save(path, msgspec.convert(record, Record))
    assert forked.run("show", 2).stdout.count("  unconfirmed\n") == 2
    found = quick(forked)
    assert (found["status"], len(found["compiled"]), found["unconfirmed"]) == ("same", 3, [])

    # Build 3 stays, as the one that was pinned before. Of the first build's objects, it has one.
    confirmations = forked.checkout / ".buildkit/confirmations"
    assert len(contents(confirmations)) == 5
    assert forked.json("gc", "--keep", 0)["removed"] == [1]
    assert len(contents(confirmations)) == 3


def test_a_difference_is_not_measured_and_the_next_rebuild_mends_it(forked, port, alone):
    forked.configure(service={"command": "true", "port": port})
    forked.write("csrc/tuning.h", SKEWED)
    forked.rebuild()
    status, evidence = gate_2(forked.json("verify", "--require", 2))
    assert status == "pass" and f"unconfirmed: {ATTENTION}, {GEMM}" in evidence
    assert forked.rebuild()["up_to_date"] and 110 in forked.marks()

    stopped = json.loads(forked.run("run", "--json", "--", "true", code=1).stdout)
    status, evidence = gate_2(stopped)
    assert (status, stopped["folder"]) == ("fail", None)
    assert f"differ from a plain compile, in {GEMM}" in evidence
    found = quick(forked, code=1)
    assert (found["error"]["kind"], found["compiled"], found["unconfirmed"]) == ("audit", [], [])
    assert found["differences"] == [f"{GEMM}: kernel gemm_kernel (gfx90a): its code differs"]

    mended = forked.rebuild()
    assert (mended["build"], mended["compiled"], mended["superseded"]) == (2, [GEMM], False)
    assert 111 in forked.marks() and forked.json("status")["unconfirmed"] == []

    assert "known to differ" in forked.json("use", 1)["warnings"][0]
    assert forked.json("status", code=1)["differing"] == [GEMM]
    assert "known to differ" in forked.run("compare", 2, 1, "--", "true", code=1).stderr
    assert forked.rebuild()["build"] == 2


@pytest.mark.slow
def test_watch_confirms_while_idle_gives_way_and_replaces_what_differs(forked):
    hold, held = forked.root / "hold", forked.root / "held"

    def held_compiler():
        held.unlink(missing_ok=True)
        wait_for(held.exists)
        return psutil.Process(int((forked.root / "pid").read_text()))

    def has_ended(process):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE

    hold.touch()
    with watching(forked, "-j1") as watch:
        watch.next()
        compiler = held_compiler()
        assert compiler.nice() == 19
        assert forked.json("use", 1)["unconfirmed"] == [ATTENTION, GEMM] and has_ended(compiler)

        compiler = held_compiler()
        forked.write("csrc/tuning.h", SKEWED)
        assert watch.next()["build"] == 2 and has_ended(compiler) and 110 in forked.marks()

        hold.unlink()
        assert watch.next()["targets"]["_rocm_C"]["compiled"] == [GEMM] and 111 in forked.marks()
        wait_for(lambda: watch.has_said(f"differs   {GEMM}"))
        assert not watch.has_said("interrupted")
