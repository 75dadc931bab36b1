"""A project with no buildkit.toml, installed by the real pip."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from buildkit.binary.compare import compare
from tests.workspace import OUR_PACKAGES, Workspace, contents

PLATLIB = sysconfig.get_path("platlib")
PIP = ["-m", "pip", "install", "-q", "--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]
PIP += ["--use-pep517", "--disable-pip-version-check"]


def _without_plugins(folder):
    """Fills a folder with links to the tests' packages, but for those that only slow setuptools and pip down."""
    folder.mkdir()
    for path in Path(PLATLIB).iterdir():
        if path.suffix == ".dist-info":
            is_wanted = path.name.partition("-")[0] in ("setuptools", "pip", "packaging", "torch")
        else:
            is_wanted = path.name not in ("Cython", "cython.py", "pyximport", "scikit_build_core")
        if is_wanted:
            (folder / path.name).symlink_to(path)
    return folder


def _comparable(files):
    """Without bytecode, and of the metadata only the entry points."""
    return {
        name: content
        for name, content in files.items()
        if not name.endswith(".pyc")
        and (".dist-info/" not in name or ("entry_points" in name and content.count(b"=")))
    }


class Project(Workspace):
    target = None

    def __init__(self, root, shape, **env):
        self.root, self.shape, self.settings = root, shape, {}
        self.checkout, self.python = root / "checkout", root / "service/bin/python"
        self.site = Path(sysconfig.get_path("platlib", vars={"platbase": root / "service"}))
        venv.create(root / "service", symlinks=True)
        packages = PLATLIB if shape.plugins else _without_plugins(root / "packages")
        (self.site / "tools.pth").write_text(OUR_PACKAGES.replace(PLATLIB, str(packages)))
        self.env = {
            "PATH": f"{os.environ['PATH']}:{Path(sys.executable).parent}",
            "HOME": str(root),
            "VIRTUAL_ENV": str(root / "service"),
            "BUILDKIT_WORK_DIR": str(root / "work"),
            "BUILDKIT_PRESET": "cpu",
            "CCACHE_DIR": str(root / "ccache"),
        } | env
        for path, text in shape.files.items():
            self.write(path, text)
        self.write(".gitignore", "*.so\nbuild/\n*.egg-info\n*.hip\n*_hip.*\n")
        self.git("init", "-q", "-b", "main")
        self.commit()

    def share_cache(self, cache):
        (self.root / "work").mkdir(mode=0o700)
        (self.root / "work/cache").symlink_to(cache)

    def pips_files(self, *, install=False):
        """Those of the wheel that pip makes of the checkout as it is."""
        shutil.rmtree(folder := self.root / "wheels", ignore_errors=True)
        self._call(self.python, "-m", "pip", "wheel", *PIP[3:], "-w", folder, self._copy())
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            if install:  # All that pip does besides is to compile bytecode.
                wheel.extractall(self.site)
            return _comparable({name: wheel.read(name) for name in wheel.namelist()})

    def installed_files(self):
        found = contents(self.site).items()
        return _comparable({name: held[0] for name, held in found if name.startswith("toy")})

    def pip_install(self, *, editable=False, in_place=False):
        """By default from a copy, so that the checkout stays clean."""
        source = self.checkout if editable or in_place else self._copy()
        if (
            "install" not in self.shape.files.get("CMakeLists.txt", "install")
            and "cmake" not in (self.shape.files["setup.py"])
        ):
            # Such a project's README says to run CMake first.
            self._call("cmake", "-GNinja", "-DCMAKE_BUILD_TYPE=Release", "-B", source / "build", source)
            self._call("cmake", "--build", source / "build")
        self._call(self.python, *PIP, *["-e"] * editable, source / self.shape.folder)
        return self

    def run(self, *arguments, cwd=None, **options):
        return super().run(*arguments, cwd=cwd or self.checkout / self.shape.folder, **options)

    def value(self):
        return int(self.service(self.shape.ask))

    def tried(self):
        """The value in a draft's view, from the checkout's top, where Python looks first."""
        done = self.run("try", "--", self.python, "-c", self.shape.ask)
        assert "\nwarning " not in done.stderr, done.stderr
        return int(done.stdout)

    def libraries(self):
        found = (path.relative_to(self.site) for path in self.site.rglob("*.so"))
        return sorted(path for path in found if not path.parts[0].startswith(".buildkit"))

    def differences_from(self, other_site):
        found = (compare(self.site / path, other_site / path) for path in self.libraries())
        return [each for each in found if not each.same]

    def sources(self):
        return {
            path: held
            for path, held in contents(self.checkout).items()
            if not {".git", ".buildkit"} & set(Path(path).parts)
        }

    def _copy(self):
        shutil.rmtree(copy := self.root / "copy", ignore_errors=True)
        return shutil.copytree(self.checkout, copy, ignore=shutil.ignore_patterns(".buildkit"))

    def _call(self, *command):
        done = subprocess.run(command, env=self.env, cwd="/", capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
