"""Holds an accelerated compile against a plain one."""

import json
import os

from buildkit.accelerate import launcher
from buildkit.binary.compare import compare
from buildkit.shim import object_files
from buildkit.shim.processes import Processes


def fat_binary(image):
    return object_files.section(image, ".hip_fatbin")


def assert_as_plain(work, method, *command):
    """Compiles, and holds code and messages against a plain compile's. Returns the receipt.

    With no `method`, any will do.
    """
    made = work.compile(*command)
    ours = work.object.read_bytes()
    done, theirs = work.plain(*command)
    assert made.method == (method or made.method), made.notes
    assert work.stderr == done.stderr, f"{work.stderr}\nis not\n{done.stderr}"
    (work.root / "ours.o").write_bytes(ours)
    comparison = compare(work.root / "ours.o", work.object)
    assert comparison.same and comparison.functions, comparison
    if method == "exact" and b".hip_fatbin" in theirs and "-gz" not in command:
        assert fat_binary(ours) == fat_binary(theirs)
    return made


def headers(work):
    return work.entries("headers", "*.gch")


def jobs_of(work, *command):
    """Compiles in a fork, and returns the arguments of each process that the shim gave a core to."""
    work.log.write_text("")
    run = Processes.run

    def logged(self, argv, **options):
        with work.log.open("a") as log:
            log.write(json.dumps(argv) + "\n")
        return run(self, argv, **options)

    if not (child := os.fork()):
        try:
            os.chdir(work.build)
            os.environ.update(work.environment)
            Processes.run = logged
            os._exit(launcher.main([str(work.shim.parent), *map(str, work.command(*command)[1:])]))
        finally:
            os._exit(99)
    assert os.waitpid(child, 0)[1] == 0
    return list(map(json.loads, work.log.read_text().splitlines()))


def assert_same_code(work, *command):
    """As the object that was just compiled."""
    work.object.rename(ours := work.root / "ours.o")
    assert work.plain(*command)[0].returncode == 0
    comparison = compare(ours, work.object)
    assert comparison.same and comparison.functions, comparison
