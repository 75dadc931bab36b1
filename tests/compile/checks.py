"""Holds an accelerated compile against a plain one."""

from buildkit.binary.compare import compare
from buildkit.compile.methods import object_files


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
