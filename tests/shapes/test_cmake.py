"""CMake as projects write it, and as their scripts call it."""

import pytest

from tests.shapes.shapes import KERNEL, LIBRARY, cmake


def test_a_variable_that_only_setup_py_passes_follows_the_environment_and_yields_to_the_config(project):
    p = project("setup.py drives CMake")
    p.rebuild(TOY_SCALE="105")
    assert p.value() == 107
    p.configure(cmake={"SCALE": 101})
    p.rebuild(TOY_SCALE="105")
    assert p.value() == 103


@pytest.mark.parametrize("destination", ["${CMAKE_CURRENT_SOURCE_DIR}/toy", "${Python_SITEARCH}/toy"])
def test_an_absolute_destination(project, destination):
    p = project(changed={"CMakeLists.txt": cmake(f"{LIBRARY}install(TARGETS _C DESTINATION {destination})")})
    p.configure(backend="cmake")
    p.edit("csrc/kernel.c", "1 * 100", "3 * 100")
    p.rebuild("--no-install")
    assert p.value() == 102
    p.rebuild()
    assert p.value() == 302 and not list(p.checkout.glob("toy/*.so"))


@pytest.mark.slow
def test_a_library_that_is_checked_in_is_not_taken_for_the_built_one(project):
    p = project("CMake with no install rule")
    p.rebuild()
    (p.checkout / "toy/libkernels.so").write_bytes(old := (p.site / "toy/libkernels.so").read_bytes())
    p.git("add", "-f", "toy/libkernels.so")
    p.edit("csrc/kernel.c", "1 * 100", "3 * 100")
    p.rebuild()
    (p.checkout / "toy/libkernels.so").write_bytes(old + b"\0")
    p.append("csrc/module.c", "")
    p.rebuild("--accelerate", "off")
    assert p.value() == 302


@pytest.mark.slow
def test_a_placeholder_in_the_config_is_filled_only_when_asked(project):
    lists = f"{LIBRARY}target_include_directories(_C PRIVATE ${{MORE}})\ninstall(TARGETS _C DESTINATION toy)"
    p = project(changed={"CMakeLists.txt": cmake(lists), "csrc/kernel.c": KERNEL.replace("tile.h", "site.h")})
    (p.site / "more").mkdir()
    (p.site / "more/site.h").write_text("#define TILE 7\n")
    p.write("buildkit.toml", '[cmake]\nMORE = "{site_packages}/more"\n')
    p.run("rebuild", code=1)
    assert 'write MORE = { fill = "…" }' in p.run("doctor").stdout
    p.write("buildkit.toml", '[cmake]\nMORE = { fill = "{site_packages}/more" }\n')
    assert p.rebuild()["warnings"] == [] and p.value() == 107
    p.write("buildkit.toml", '[cmake]\nMORE = { fill = "{site_package}" }\n')
    assert "site_packages" in p.json("rebuild", code=2)["error"]["hint"]
