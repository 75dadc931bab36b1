"""An object's key covers the code that can change that object, and no other."""

import modulefinder
import shutil
from pathlib import Path

from buildkit.shim import receipt, settings, version
from tests.workspace import ROOT

PACKAGE = ROOT / "buildkit"


def imported_by(*modules, but=()):
    """The files that these modules import, directly or not, at once or later."""
    finder = modulefinder.ModuleFinder([str(ROOT)], excludes=list(but))
    for name in modules:
        finder.import_hook(name)
    # The package's own file holds only the release's number, which must be in no key.
    return {Path(each.__file__) for each in finder.modules.values() if each.__file__} - {
        PACKAGE / "__init__.py"
    }


def test_the_keys_cover_what_a_compile_imports():
    covered = set(map(Path, version.shim_files()))
    everything = imported_by("buildkit.accelerate.launcher")
    assert everything == covered.union((PACKAGE / "accelerate").rglob("*.py"))
    lazy = ["buildkit.accelerate.methods", "buildkit.accelerate.draft"]
    assert imported_by("buildkit.accelerate.launcher", but=lazy) == covered


def test_an_upgrade_keeps_the_hits_that_it_cannot_change(work, monkeypatch):
    work.write("a.cpp", "int one() { return 1; }\n")
    work.write("k.hip", "#include <runtime.h>\n__global__ void fill(int* out) { *out = 1; }\n")
    copy = shutil.copytree(PACKAGE, work.root / "installed/buildkit")
    monkeypatch.setattr(settings, "__file__", str(copy / "shim/settings.py"))  # So the shim runs the copy.
    compiles = {"c++": (["g++"], "a.cpp"), "hip": (work.hip(), "k.hip"), "hip, off": (work.hip(), "k.hip")}

    def compiled_after_editing(*modules, among=compiles):
        for name in modules:
            (copy / name).write_text((copy / name).read_text() + "# Upgraded.\n")
        found = []
        for name in among:
            work.configure(**({"accelerate": "off"} if name.endswith("off") else {}))
            assert work.start(*compiles[name]).wait() == 0
            found += [name] * (receipt.load(work.object).outcome == "compiled")
        return found

    assert compiled_after_editing() == list(compiles)
    others = ("__init__.py", "base/units.py", "model/config.py", "accelerate/draft/methods.py")
    assert compiled_after_editing(*others) == []
    assert compiled_after_editing("accelerate/kernel_groups/ir.py") == ["hip"]
    for name in ("base/files.py", "shim/plain.py"):
        assert compiled_after_editing(name, among=["c++"]) == ["c++"]
