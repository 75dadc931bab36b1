"""Copies of a checkout or of an environment have the same ids as the original, and must not be taken for it."""

import shutil
from pathlib import Path

import pytest

NORM = "csrc/cpu/norm.cpp"


def test_two_copies_of_a_checkout_each_get_their_own_build_2(cpu):
    cpu.rebuild()
    other = cpu.copy("checkout", "other")
    cpu.edit(NORM, "MARK(3)", "MARK(103)")
    other.edit(NORM, "MARK(3)", "MARK(104)")
    assert cpu.rebuild()["build"] == other.rebuild()["build"] == 2
    assert 104 in cpu.marks()

    assert "is another checkout's" in cpu.json("status", code=1)["problems"][0]
    assert "another checkout" in cpu.json("verify", code=1)["error"]["message"]
    assert not any(build["pinned"] for build in cpu.json("history")["builds"])
    assert not cpu.json("use", "2")["up_to_date"]
    assert 103 in cpu.marks()

    # Before that came the copy's build 2, which this store does not have.
    assert "a copy of this checkout" in cpu.json("rollback", code=2)["error"]["message"]
    other.run("rollback")
    assert 104 in cpu.marks()

    work = Path(other.rebuild()["work_dir"]).parent
    assert cpu.json("gc")["work_dirs"] == []
    shutil.rmtree(other.checkout)
    assert cpu.json("gc")["work_dirs"] == [str(work)] and not work.exists()


@pytest.mark.slow
def test_gc_in_a_copy_of_an_environment_keeps_what_the_original_has_pinned(cpu):
    cpu.rebuild()
    other = cpu.copy("service", "second")
    for value in range(2, 6):
        cpu.write("tiny/ops.py", f"VALUE = {value}\n")
        other.rebuild()
    assert other.json("gc", "--keep", "0")["kept"] == [1, 4, 5]
    assert cpu.json("verify", "--pinned")["build"] == 1
