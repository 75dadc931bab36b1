"""Each way of building goes through a tuning round, with no config."""

import shutil

import pytest

from tests.shapes.shapes import SHAPES
from tests.workspace import contents, wait_for


@pytest.mark.parametrize(
    "name", [name if name == "extension" else pytest.param(name, marks=pytest.mark.slow) for name in SHAPES]
)
def test_a_round_of_edits(project, name):
    p = project(name)
    kernel, header = p.shape.kernel, p.shape.header
    pips, as_installed, sources = shutil.copytree(p.site, p.root / "pip's"), contents(p.site), p.sources()
    libraries = p.libraries()

    first = p.rebuild()
    assert (p.value(), p.libraries(), p.differences_from(pips)) == (102, libraries, [])
    assert p.sources() == sources and first["warnings"] == []
    assert "up to date" in p.run("rebuild").stderr

    p.edit(kernel, "1 * 100", "5 * 100")
    assert (p.tried(), p.value()) == (502, 102)
    p.edit(kernel, "5 * 100", "3 * 100")
    report = p.rebuild()
    assert p.value() == 302
    if name != "cython":
        assert "\nconfigure " not in report["stderr"]
        assert {source for each in report["targets"].values() for source in each["compiled"]} == {kernel}
    p.edit(header, "2", "4")
    assert "\nconfigure " not in p.rebuild()["stderr"] or name == "cython"
    assert p.value() == 304

    p.edit(kernel, "3 * 100", "3 * * 100")
    assert f"{kernel}:" in p.run("rebuild", code=1).stderr and p.value() == 304
    assert p.json("verify", code=1)["gates"][0]["status"] == "fail"
    p.git("checkout", ".")
    assert (p.rebuild()["build"], p.value()) == (first["build"], 102)

    words = {file: f"import {module}; print({module}.WORD)" for file, module in p.shape.words}
    for file, word in words.items():
        p.rebuild()
        p.edit(file, "old", "new")
        assert (p.run("try", "--", p.python, "-c", word).stdout, p.service(word)) == ("new\n", "old")
        assert "\nconfigure " not in p.rebuild()["stderr"]
        assert p.service(word) == "new"

    p.run("use", report["build"])
    assert p.value() == 302
    assert [gate["status"] for gate in p.json("verify", "--pinned")["gates"][:4]] == ["pass"] * 4
    p.run("restore")
    assert {path: held for path, held in contents(p.site).items() if ".pyc" not in path} == {
        path: held for path, held in as_installed.items() if ".pyc" not in path
    }
    assert all(p.service(word) == "old" for word in words.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "extension",
        "abi3 from the table in pyproject.toml",
        "top-level module",
        "two packages, and a module with a static library",
        "scikit-build-core, with one component in two packages",
    ],
)
def test_an_editable_install(project, name):
    p = project(name, editable=True)
    p.edit(p.shape.kernel, "1 * 100", "3 * 100")
    assert (p.tried(), p.value()) == (302, 102)
    p.rebuild()
    assert p.value() == 302
    assert "up to date" in p.run("rebuild").stderr
    assert [gate["status"] for gate in p.json("verify")["gates"][:4]] == ["pass"] * 4
    p.run("restore")
    assert p.value() == 102


@pytest.mark.slow
def test_a_process_with_an_older_top_level_module_fails_gate_5(project, alone):
    p = project("top-level module")
    p.rebuild()
    code = f"import toy_cuda, time; open({str(p.root / 'loaded')!r}, 'w'); time.sleep(100)"
    with p.start("-c", code, command=[p.python], cwd="/") as service:
        try:
            wait_for((p.root / "loaded").exists)
            assert p.json("verify", "--pid", service.pid)["gates"][4]["status"] == "pass"
            p.edit(p.shape.kernel, "1 * 100", "3 * 100")
            assert "restart it" in p.rebuild()["stderr"]
            assert p.json("verify", "--pid", service.pid, code=1)["gates"][4]["status"] == "fail"
        finally:
            service.kill()
