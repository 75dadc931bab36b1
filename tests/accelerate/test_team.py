"""A colleague's first edit reuses the groups and the host code in the team's cache."""

import socket

from tests.accelerate.checks import assert_same_code, jobs_of

SOURCE = """#include <runtime.h>
#include <large.h>
template <class T> __global__ void one(T* x) { *x = 11; }
template <class T> __global__ void two(T* x) { *x = 22; }
template __global__ void one(int*);
template __global__ void two(int*);
"""


def generated(jobs):
    return [job for job in jobs if job[-2] == "ir" and "-emit-obj" in job]


def test_a_colleague_s_first_edit(new_work):
    ours, theirs = new_work("ours"), new_work("theirs")
    theirs.cache, theirs.environment["CCACHE_DIR"] = (
        theirs.root / "other cache",
        str(theirs.root / "other ccache"),
    )
    theirs.cache.mkdir()
    (theirs.cache / "facts").symlink_to(ours.cache / "facts")  # A self-test would generate code too.
    for work in (ours, theirs):
        work.environment["CCACHE_SECONDARY_STORAGE"] = f"file:{work.root}/remote"
        work.configure()
        work.write("k.hip", SOURCE)
    command = (ours.hip(), "k.hip", "--no-offload-new-driver")
    ours.compile(*command)
    assert theirs.compile(*command).outcome == "cached"
    counts = []
    for work, value in ((ours, "12"), (theirs, "13")):
        work.write("k.hip", SOURCE.replace("11", value))
        counts.append(len(generated(jobs_of(work, *command))))
    assert counts == [1, 1]
    assert_same_code(theirs, *command)

    with socket.socket() as deaf:  # Bound but not listening, so it refuses.
        deaf.bind(("127.0.0.1", 0))
        theirs.environment["CCACHE_SECONDARY_STORAGE"] = f"redis://127.0.0.1:{deaf.getsockname()[1]}"
        theirs.write("k.hip", SOURCE.replace("11", "14"))
        assert theirs.compile(*command).method == "kernels"
