"""`watch`, as a real process, with saves as editors make them."""

import contextlib
import json
import os
import queue
import shutil
import signal
import threading
import time

import psutil
import pytest

from tests.workspace import BUILDKIT, ROOT, wait_for

NORM, TUNING = "csrc/cpu/norm.cpp", "csrc/tuning.h"


class Watch:
    def __init__(self, child):
        self.child, self.results, self.said = child, queue.Queue(), []
        threading.Thread(
            target=lambda: [self.results.put(json.loads(line)) for line in child.stdout], daemon=True
        ).start()
        threading.Thread(
            target=lambda: [self.said.append(line) for line in child.stderr], daemon=True
        ).start()

    def next(self):
        return self.results.get(timeout=120)

    def has_said(self, words):
        return any(words in line for line in self.said)


@contextlib.contextmanager
def watching(workspace, *arguments, before=(), words=("watch",), **options):
    child = workspace.start(*before, *words, "--json", *arguments, **options)
    watch = Watch(child)
    try:
        yield watch
    finally:
        family = [psutil.Process(child.pid), *psutil.Process(child.pid).children()]
        next(process for process in family if process.cmdline()[:3] == BUILDKIT).send_signal(signal.SIGINT)
        assert child.wait(60) == 130, "".join(watch.said)
    assert watch.next()["error"]["kind"] == "interrupted", "a build that no save asked for"


def save_by_rename(workspace, path, text):
    folder, name = os.path.split(path)
    workspace.write(f"{folder}/.{name}.swp", "swap")
    workspace.write(f"{path}.tmp123", text)
    (workspace.checkout / f"{path}.tmp123").rename(workspace.checkout / path)
    (workspace.checkout / f"{folder}/.{name}.swp").unlink()


def test_every_kind_of_save_builds_once_and_nothing_else_does(cpu):
    cpu.git("checkout", "-qb", "other")
    cpu.edit(NORM, "MARK(3)", "MARK(103)")
    cpu.commit()
    cpu.git("checkout", "-q", "main")
    runs = cpu.checkout / "runs.log"
    with watching(cpu, "--exec", f"echo $BUILDKIT_BUILD | tee -a {runs}") as watch:
        first = watch.next()
        assert first.keys() == cpu.json("rebuild").keys() - {"stderr"}

        cpu.git("checkout", "-q", "other")
        assert watch.next()["targets"]["_C"]["compiled"] == [NORM] and 103 in cpu.marks()

        cpu.append("README.md", "No build reads this.")
        save_by_rename(cpu, TUNING, "#define TILE MARK(110)\n")
        assert watch.next()["ok"] and 110 in cpu.marks()

        cpu.write(TUNING, "#error typo\n")
        assert "typo" in watch.next()["error"]["message"] and 110 in cpu.marks()

        replacement = shutil.copytree(cpu.checkout / "csrc", cpu.root / "csrc")
        (replacement / "tuning.h").write_text("#define TILE MARK(111)\n")
        (cpu.checkout / "csrc").rename(cpu.root / "old")
        replacement.rename(cpu.checkout / "csrc")
        assert watch.next()["ok"] and 111 in cpu.marks()
        cpu.write(TUNING, "#define TILE MARK(112)\n")
        assert watch.next()["ok"] and 112 in cpu.marks()

        cpu.write("tiny/new/deep.py", "DEEP = 1\n")
        last = watch.next()
        assert (last["installed_files"], last["targets"]["_C"]["linked"]) == (["new/deep.py"], False)
        wait_for(lambda: runs.read_text().split() == ["1", "2", "3", "4", "5", "6"])


@pytest.mark.slow
def test_a_save_cancels_the_compile_that_reads_it_and_only_that(cpu):
    cpu.wrap_compiler(f'case "$*" in *norm*) echo $$ > {cpu.root}/pid; {cpu.hold};; esac')
    with watching(cpu, "-j2") as watch:
        watch.next()
        (cpu.root / "hold").touch()
        cpu.append("csrc/module.cpp", "int more;")
        cpu.edit(NORM, "MARK(3)", "MARK(103)")
        wait_for(
            lambda: (
                (cpu.root / "held").exists()
                and sum("compile   module.cpp" in line for line in watch.said) == 2
            )
        )
        compiler = psutil.Process(int((cpu.root / "pid").read_text()))
        cpu.write(TUNING, "#define TILE MARK(110)\n")
        wait_for(
            lambda: (
                watch.has_said("cancel")
                and int((cpu.root / "pid").read_text() or compiler.pid) != compiler.pid
            )
        )
        assert not compiler.is_running() or compiler.status() == psutil.STATUS_ZOMBIE

        cpu.write("tiny/ops.py", "VALUE = 2\n")
        wait_for(lambda: watch.has_said("running   csrc/cpu/norm.cpp"))
        (cpu.root / "hold").unlink()
        restarted, queued = watch.next(), watch.next()
        assert (restarted["targets"]["_C"]["compiled"], restarted["superseded"]) == ([NORM], True)
        assert queued["installed_files"] == ["ops.py"] and {103, 110} <= cpu.marks()
        assert sum(line.startswith("cancel") for line in watch.said) == 1


@pytest.mark.slow
@pytest.mark.parametrize("how", [[], ["--poll"]])
def test_the_fix_of_a_file_that_only_a_failed_configure_has_read(cpu, how):
    cpu.write("data/tile.txt", "none")
    cpu.cmake('file(READ data/tile.txt tile)\nmath(EXPR tile "${tile}")')
    with watching(cpu, *how) as watch:
        assert watch.next()["error"]["kind"] == "configure"
        cpu.write("data/tile.txt", "64")
        assert watch.next()["ok"]


def test_a_failure_is_tried_again_for_a_later_save_and_not_for_one_that_it_has_read(cpu):
    runs, go = cpu.root / "runs", cpu.root / "go"
    text = (cpu.checkout / NORM).read_text()
    waiting = f"echo >> {runs}; until [ -e {go} ]; do sleep 0.02; done"
    cpu.cmake(f"execute_process(COMMAND sh -c [[{waiting}]])\nmessage(FATAL_ERROR no)")
    with watching(cpu) as watch:
        wait_for(runs.exists)
        save_by_rename(cpu, NORM, text)
        time.sleep(0.2)
        go.touch()
        assert watch.next()["error"]["kind"] == "configure"
        wait_for(lambda: watch.has_said("saved"))
        time.sleep(1)
        assert runs.read_text() == "\n"
        save_by_rename(cpu, NORM, text)
        assert watch.next()["error"]["kind"] == "configure"


def test_the_json_has_the_exit_code_of_the_command_and_the_checkout_can_be_replaced(cpu):
    with watching(cpu, "--exec", "exit 3") as watch:
        assert watch.next()["exit_code"] == 3
        replacement = shutil.copytree(cpu.checkout, cpu.root / "replacement")
        (replacement / TUNING).write_text("#define TILE MARK(110)\n")
        cpu.checkout.rename(cpu.root / "old")
        replacement.rename(cpu.checkout)
        assert watch.next()["ok"] and 110 in cpu.marks()


@pytest.mark.slow
def test_a_write_from_another_host_behind_an_attribute_cache(cpu):
    slow = [ROOT / "tests/real/rig/slowfs", cpu.checkout, cpu.root / "mount", "200", *BUILDKIT]
    with watching(cpu, before=["-C", cpu.root / "mount"], command=slow, SLOWFS_CACHE="3600") as watch:
        watch.next()
        assert watch.has_said("polling") and watch.has_said("fuse.slowfs")
        # Longer than before: with the cached size, the read would be cut short.
        cpu.write(TUNING, "// A comment that makes the file longer than it was.\n#define TILE MARK(110)\n")
        assert watch.next()["ok"] and 110 in cpu.marks()
        cpu.write("tiny/new.py", "NEW = 1\n")
        assert watch.next()["installed_files"] == ["new.py"]


@pytest.mark.slow
def test_it_polls_when_inotify_has_too_few_watches(cpu):
    # The limit is set in a user namespace of the test's own.
    limited = [
        "unshare",
        "--map-root-user",
        "sh",
        "-ec",
        'echo 2 > /proc/sys/user/max_inotify_watches; exec "$@"',
        "sh",
    ]
    with watching(cpu, command=[*limited, *BUILDKIT]) as watch:
        watch.next()
        assert watch.has_said("inotify cannot watch it")
        cpu.write(TUNING, "#define TILE MARK(110)\n")
        assert watch.next()["ok"] and 110 in cpu.marks()
