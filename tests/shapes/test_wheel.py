"""Projects shaped like Hygon's own, in which more than a compile decides what pip installs."""

import zipfile

import pytest

from tests.shapes.shapes import (
    BOTH,
    BUILD_EXT,
    DRIVES_CMAKE,
    EXTENSION,
    KERNEL,
    LIBRARY,
    OWN,
    cmake,
    module,
    setup,
)
from tests.shapes.test_setup_script import with_extra
from tests.workspace import ROOT, script

COPYING = """import shutil
from setuptools.command.build_py import build_py
class Own(build_py):
    def run(self):
        super().run()
        shutil.copytree('configs', self.build_lib + '/toy/configs')"""
PLUGINS = "from importlib.metadata import entry_points as e; print([p.value for p in e(group='vllm.general_plugins')])"


def test_files_that_are_copied_in_follow_their_edits_and_no_others_are_installed(project):
    arguments = EXTENSION.replace("['toy']", "['toy', 'toy_plugin']").replace("csrc/k", "toy/csrc/k")
    changed = {
        "setup.py": setup(f"{arguments}, cmdclass={{'build_py': Own}}", COPYING),
        "configs/tuned.json": "1",
        "toy_plugin/ops.py": "WORD = 'old'",
        "toy/csrc/kernel.c": KERNEL.replace("tile.h", "../../csrc/tile.h"),
    }
    p = project(changed=changed)
    p.rebuild()
    p.write("configs/tuned.json", "2")
    p.edit("toy_plugin/ops.py", "old", "new")
    p.edit("toy/csrc/kernel.c", "1 * 100", "3 * 100")
    assert "\nconfigure " not in p.rebuild()["stderr"]
    assert (p.site / "toy/configs/tuned.json").read_text() == "2" and p.value() == 302
    assert (
        p.service("import toy_plugin.ops as o; print(o.WORD)") == "new" and not (p.site / "toy/csrc").exists()
    )
    wheel = zipfile.ZipFile(p.json("export", p.json("status")["build"], "--wheel", "-o", p.root)["path"])
    assert wheel.read("toy/configs/tuned.json") == b"2" and "csrc" not in str(wheel.namelist())

    (p.checkout / "configs/tuned.json").rename(p.checkout / "configs/other.json")
    p.rebuild()
    assert [path.name for path in (p.site / "toy/configs").iterdir()] == ["other.json"]


@pytest.mark.slow
def test_a_new_entry_point_is_tried_installed_exported_and_restored(project):
    points = "entry_points={'vllm.general_plugins': ['toy = toy:register']}"
    p = project(changed={"setup.py": setup(f"{EXTENSION}, {points}")})
    assert (p.run("try", "--", p.python, "-c", PLUGINS).stdout, p.service(PLUGINS)) == (
        "['toy:register']\n",
        "[]",
    )
    assert p.rebuild()["warnings"] == [] and p.service(PLUGINS) == "['toy:register']"
    assert "up to date" in p.run("rebuild").stderr
    names = zipfile.ZipFile(
        p.json("export", p.json("status")["build"], "--wheel", "-o", p.root)["path"]
    ).namelist()
    assert len({name.partition("/")[0] for name in names}) == 2 and "entry_points.txt" in str(names)
    p.run("restore")
    assert p.service(PLUGINS) == "[]"


@pytest.mark.slow
def test_a_header_that_is_written_anew_for_each_extension(project):
    own = f"""{BUILD_EXT}
class Own(build_ext):
    def build_extension(self, ext):
        open('csrc/config.h', 'w').write(f'#define EXTRA {{len(ext.name)}}')
        super().build_extension(ext)"""
    more = "), Extension('toy.more', ['more.c', 'csrc/second.c'])]"
    kernel = '#include "config.h"\n' + KERNEL.replace("+ TILE", "+ TILE + EXTRA")
    changed = {"more.c": module("more"), "csrc/kernel.c": kernel, "csrc/second.c": kernel}
    p = project(changed=changed | {"setup.py": setup(f"{EXTENSION.replace(')]', more)}, {OWN}", own)})
    assert (
        "setup.py changes config.h between its commands, so it runs again for each edit"
        in p.rebuild()["stderr"]
    )
    p.edit("csrc/tile.h", "2", "4")
    p.rebuild()
    assert p.service("from toy import _C, more; print(_C.value(), more.value())") == "110 112"
    assert "up to date" in p.run("rebuild").stderr


@pytest.mark.slow
def test_one_extension_from_cmake_and_one_from_setuptools(project):
    own = DRIVES_CMAKE.replace(
        "        out =",
        "        if ext.sources:\n            return super().build_extension(ext)\n        out =",
    )
    extensions = "[Extension('toy._C', []), Extension('toy.more', ['more.c', 'second.c'], ['csrc'])]"
    changed = {"setup.py": setup(f"packages=['toy'], ext_modules={extensions}, {OWN}", own)}
    p = project("setup.py drives CMake", changed | {"more.c": module("more"), "second.c": KERNEL})
    p.rebuild()
    for path, expected in (("second.c", "102 302"), ("csrc/kernel.c", "302 302")):
        p.edit(path, "1 * 100", "3 * 100")
        p.rebuild()
        assert p.service("from toy import _C, more; print(_C.value(), more.value())") == expected


@pytest.mark.slow
def test_cmake_runs_once_for_each_variant(project):
    own = f"""{BUILD_EXT}import shutil
class Own(build_ext):
    def build_extension(self, ext):
        for scale in (100, 101):
            shutil.rmtree('tree', ignore_errors=True)
            subprocess.check_call(['cmake', '-Btree', '-G', 'Unix Makefiles', f'-DSCALE={{scale}}'])
            subprocess.check_call(['make', '-C', 'tree'])
            shutil.copy('tree/libkernels.so', f'{{self.build_lib}}/toy/lib{{scale}}.so')"""
    lists = (
        "cmake_minimum_required(VERSION 3.20)\nproject(toy C)\nadd_library(kernels SHARED csrc/kernel.c)\n"
    )
    changed = {
        "setup.py": setup(f"packages=['toy'], ext_modules=[Extension('toy._C', [])], {OWN}", own),
        "CMakeLists.txt": lists + "add_compile_definitions(SCALE=${SCALE})",
    }
    p = project("setup.py drives CMake", changed)
    p.rebuild()
    p.edit("csrc/kernel.c", "1 * 100", "3 * 100")
    p.rebuild()
    ask = "import ctypes, toy; print(*(ctypes.CDLL(f'{toy.__path__[0]}/lib{n}.so').kernel() for n in (100, 101)))"
    assert p.service(ask) == "302 303"


@pytest.mark.slow
def test_a_variable_that_the_script_removes_reaches_no_compile(project):
    kernel = "#if __has_include(<unwanted.h>)\n#error\n#endif\n" + KERNEL
    changed = {"setup.py": setup(EXTENSION, "import os; del os.environ['CPATH']"), "../cpath/unwanted.h": ""}
    p = project(changed=changed | {"csrc/kernel.c": kernel})
    p.rebuild(CPATH=p.root / "cpath")
    p.edit("csrc/kernel.c", "1 * 100", "3 * 100")
    assert "\nconfigure " not in p.rebuild(CPATH=p.root / "cpath")["stderr"] and p.value() == 302


@pytest.mark.slow
def test_flags_from_pkg_config_are_asked_for_in_every_rebuild(project):
    p = project(
        changed=with_extra(
            "subprocess.check_output(['pkg-config', '--cflags', 'sdk'], text=True)[4:].strip()"
        )
    )
    p.env["PKG_CONFIG_PATH"] = str(p.root)
    builds = []
    for number in (1, 2, 2):
        p.write("../sdk.pc", f"Name: sdk\nDescription: d\nVersion: 1\nCflags: -DN={number}\n")
        builds.append(p.rebuild())
        assert p.value() == 102 + number and "setup.py runs `pkg-config --cflags sdk`" in builds[-1]["stderr"]
    assert [each["build"] for each in builds] == [1, 2, 2]


@pytest.mark.slow
def test_a_script_that_fails_before_it_calls_cmake_installs_nothing(project):
    p = project("setup.py drives CMake")
    p.edit("setup.py", "import os,", "import toy_generator, os,")
    error = p.json("rebuild", code=1)["error"]
    assert (
        "No module named 'toy_generator'" in error["message"]
        and not (p.site / ".buildkit-toy/pin.json").exists()
    )


@pytest.mark.slow
def test_an_editable_install_that_builds_on_import_is_refused(project):
    name = "scikit-build-core, with one component in two packages"
    p = project(name)
    p.append("pyproject.toml", 'editable.rebuild = true\nbuild-dir = "build"')
    p.pip_install(editable=True).configure(package="toy")
    assert "editable.rebuild=false" in p.json("rebuild", "--set", "TILE=5", code=2)["error"]["hint"]


@pytest.mark.slow
def test_two_vendors_scripts_are_a_question(project, hip_sdk):
    p = project(changed={"setup_hip.py": setup(EXTENSION), "setup_rocm.py": "raise SystemExit('AMD')"})
    p.env |= {"BUILDKIT_PRESET": "rocm", "ROCM_PATH": str(hip_sdk), "PYTORCH_ROCM_ARCH": "gfx90a"}
    error = p.json("rebuild", code=2)["error"]
    assert "setup_rocm.py and setup_hip.py" in error["message"] and "setup_script" in error["hint"]
    p.configure(setup_script="setup_hip.py")
    p.rebuild()


@pytest.mark.slow
def test_the_script_may_go_on_after_a_compile_that_fails(project):
    own = f"""{BUILD_EXT}
class Own(build_ext):
    def build_extension(self, ext):
        try:
            ext.extra_compile_args = ['-fno-such-flag']
            super().build_extension(ext)
        except Exception:
            ext.extra_compile_args = []
            super().build_extension(ext)"""
    extensions = (
        f"[Extension('toy._C', {BOTH}), Extension('toy.more', ['more.c', 'second.c'], optional=True)]"
    )
    changed = {"setup.py": setup(f"packages=['toy'], ext_modules={extensions}, {OWN}", own)}
    p = project(changed=changed | {"more.c": module("more"), "second.c": "#error"})
    assert set(p.rebuild()["targets"]) == {"_C"}
    p.write("second.c", "int kernel(void) { return 7; }")
    p.rebuild()
    assert p.service("from toy import _C, more; print(_C.value(), more.value())") == "102 7"


@pytest.mark.slow
def test_a_define_reaches_the_compiles(project):
    p = project(changed={"csrc/tile.h": "", "CMakeLists.txt": "unused"})
    for number in (5, 6):
        p.rebuild("-D", f"TILE={number}")
        assert p.value() == 100 + number


@pytest.mark.slow
def test_doctor_and_a_dry_run_know_a_project_that_was_never_built(project):
    p = project(changed={"CMakeLists.txt": cmake(f"include(FetchContent)\n{LIBRARY}")})
    assert p.rebuild("--dry-run")["targets"]["_C"]["compile"] == ["csrc/kernel.c", "csrc/module.c"]
    p.write("setup.py", setup(EXTENSION, "raise RuntimeError('broken')"))
    assert "RuntimeError: broken" in p.run("doctor", code=1).stdout


@pytest.mark.slow
@pytest.mark.parametrize("version", ["8", "latest"])
def test_the_first_build_after_pip_runs_the_script_once_and_gets_the_files_that_git_lists(project, version):
    """setuptools-scm is merely installed, and pip has left its build in the checkout."""
    p = project(
        changed={"setup.py": setup(f"{EXTENSION}, include_package_data=True"), "toy/data/a.json": "1\r\n"}
    )
    (p.site / "scm.pth").write_text(str(ROOT / ".venv/setuptools-scm" / version))
    p.commit()
    p.pip_install(in_place=True)
    p.write("toy/data/a.json", "2")
    report = p.rebuild()
    assert report["warnings"] == [] and report["stderr"].count("\nconfigure ") == 1
    assert (p.site / "toy/data/a.json").read_text() == "2"


@pytest.mark.slow
def test_a_project_with_no_device_code_needs_no_card(project):
    p = project()
    script(p.root / "cuda/bin/nvcc", "exit 1")
    del p.env["BUILDKIT_PRESET"]
    p.env["CUDA_HOME"] = str(p.root / "cuda")
    assert p.rebuild()["choices"]["preset"] == "cpu"
    p.run("verify", "--require=2")
    p.write("csrc/kernel.cu", "")
    assert p.json("rebuild", code=2)["error"]["kind"] == "arch"


@pytest.mark.slow
@pytest.mark.long
def test_meson(project):
    p = project("meson-python")
    p.rebuild()
    p.edit("csrc/tile.h", "2", "4")
    p.edit("toy/__init__.py", "old", "new")
    assert "kernel.c" in str(p.rebuild()["targets"]["_C"]["compiled"])
    assert (p.value(), p.service("import toy; print(toy.WORD)")) == (104, "new")
