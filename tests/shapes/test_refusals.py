"""What cannot be built is refused before any compile, by `doctor` too, with its cause."""

import pytest

from tests.shapes.shapes import EXTENSION, LIBRARY, cmake, setup

DOWNLOAD = """import os, urllib.request
if not os.getenv('TOY_FORCE_BUILD'):
    urllib.request.urlretrieve('file://' + os.getcwd() + '/toy-1.4-linux.whl', 'got.whl')"""
REQUIRES = '[build-system]\nrequires = ["setuptools", "toy-generator>=2", "ninja"]\n'
CASES = {
    "prebuilt": ({"setup.py": setup(EXTENSION, DOWNLOAD)}, "TOY_FORCE_BUILD"),
    "missing-requirement": (
        {"setup.py": setup(EXTENSION, "import toy_generator"), "pyproject.toml": REQUIRES},
        "pip install 'toy-generator>=2'",
    ),
    "jit": (
        {"setup.py": setup("packages=['toy']"), "toy/jit/core.py": ""},
        "compiles its kernels at run time",
    ),
    "no-extension": ({"setup.py": setup("packages=['toy']"), "kernels/setup.py": ""}, "-C DIR: kernels"),
    "configure": (
        {"setup.py": "import os\nraise RuntimeError('no CUDA here')"},
        "RuntimeError: no CUDA here",
    ),
    "stage": (
        {
            "CMakeLists.txt": cmake(LIBRARY + "install(TARGETS _C DESTINATION /opt/toy)"),
            "buildkit.toml": 'targets = ["_C"]\nbackend = "cmake"',
        },
        "installs /opt/toy/_C.",
    ),
}


@pytest.mark.slow
def test_each_cause_is_named(project):
    p = project()
    for kind, (files, words) in CASES.items():
        p.git("checkout", ".")
        p.git("clean", "-qfd")
        for path, text in files.items():
            p.write(path, text)
        report = p.json("rebuild", code=None)
        assert report["error"]["kind"] == kind and "\ncompile " not in report["stderr"], report
        assert words in report["stderr"] and "probes/" not in report["error"]["message"]
        assert words in "".join(p.run("doctor", code=1).stdout.splitlines()), kind
    p.git("checkout", ".")
    p.git("clean", "-qfd")
    assert "setuptools, with the targets _C" in p.run("doctor").stdout


@pytest.mark.slow
def test_the_top_of_a_monorepo_lists_its_projects(project):
    p = project("a subfolder that reaches above")
    assert "-C DIR: kernels" in p.run("rebuild", cwd=p.checkout, code=2).stderr


def test_a_script_that_compiles_when_it_gets_no_ready_made_wheel_compiles(project):
    fallback = DOWNLOAD.replace("    urllib", "    with contextlib.suppress(OSError): urllib")
    p = project(changed={"setup.py": setup(EXTENSION, f"import contextlib\n{fallback}")})
    p.edit("csrc/kernel.c", "1 * 100", "3 * 100")
    p.rebuild()
    assert p.value() == 302
