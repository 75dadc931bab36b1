"""A checkout, a service environment and a work dir in a temporary folder, and the real command to run there."""

import base64
import compileall
import copy
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import time
import venv
from pathlib import Path

from buildkit.accelerate.draft.clang import WORTH_PRECOMPILING
from tests import forks

ROOT = Path(__file__).parent.parent
PROJECTS = ROOT / "tests/projects"
BUILDKIT = [sys.executable, "-m", "buildkit"]
# For a .pth file. Looking for garbage is a third of what it takes to import torch and exit.
OUR_PACKAGES = sysconfig.get_path("platlib")
OUR_PACKAGES += "\nimport atexit, gc; gc.set_threshold(50_000); atexit.register(gc.freeze)\n"
_MARK = re.compile(rb"(.)\xa1\xed\x5e", re.DOTALL)


def marks_in(path):
    """The n of every MARK(n) in a binary."""
    return {match[0] for match in _MARK.findall(Path(path).read_bytes())}


def contents(folder, *, times=False):
    """Every file below a folder, byte for byte."""
    return {
        str(path.relative_to(folder)): (
            path.read_bytes(),
            path.stat().st_mode,
            times and path.stat().st_mtime_ns,
        )
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def repository(folder, **versions):
    """A git repository with a commit and a tag for each version, which is a map of names to text."""
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    folder.mkdir(exist_ok=True)
    subprocess.run([*git, "init", "-qb", "main"], check=True, capture_output=True)
    for tag, files in versions.items():
        for name, text in files.items():
            (folder / name).write_text(text)
        for command in (["add", "-A"], ["commit", "-qm", tag], ["tag", tag]):
            subprocess.run([*git, *command], check=True)
    return folder


def as_ordinary_user(*command):
    """Root's own files, without root's right to ignore their modes."""
    return ["unshare", "--map-user=1000", "--map-group=1000", *(command or BUILDKIT)]


class Workspace:
    """`sdk` gives the rocm preset and the target _rocm_C; without it, the cpu preset and _C."""

    # Whether every command starts a Python of its own, and not a fork.
    real_processes = False
    # What starts buildkit, if not this Python.
    command = None

    def __init__(
        self, root, *, sdk=None, accelerate=None, project=PROJECTS / "tiny", package="tiny", git=True
    ):
        self.root, self.package = root, package
        self.checkout, self.outside, self.work = root / "checkout", root / "outside", root / "work"
        self.target = "_rocm_C" if sdk else "_C"
        shutil.copytree(project, self.checkout, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copytree(ROOT / "scripts/demo-project/cmake", self.checkout / "cmake", dirs_exist_ok=True)
        shutil.copytree(PROJECTS / "outside", self.outside)
        shutil.copytree(self.checkout / package, root / "wheel" / package)
        self.python = root / "service/bin/python"
        self.site = Path(sysconfig.get_path("platlib", vars={"platbase": root / "service"}))
        self.installed = self.site / package
        self.new_environment()
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(root),
            "BUILDKIT_WORK_DIR": str(self.work),
            "CCACHE_DIR": str(root / "ccache"),
            "TORCHINDUCTOR_CACHE_DIR": str(root / "inductor"),
            "OMP_NUM_THREADS": "1",  # More would only spin while the other tests want the cores.
        }
        self.settings = {"python": str(self.python), "accelerate": accelerate, "targets": [self.target]}
        self.settings |= (
            {"preset": "rocm", "sdk_root": str(sdk), "arch": ["gfx90a"]} if sdk else {"preset": "cpu"}
        )
        self.configure(cmake={"OUTSIDE": str(self.outside)})
        if git:
            self.git("init", "-q", "-b", "main")
            self.write(".git/info/exclude", "buildkit.toml\n")
            self.commit()
            self.git("tag", "v1.0")

    def new_environment(self):
        """As a new container has it: the wheel, and the torch of the tests' own environment."""
        shutil.rmtree(self.root / "service", ignore_errors=True)
        venv.create(self.root / "service", symlinks=True)
        (self.site / "torch.pth").write_text(OUR_PACKAGES)
        self.install_wheel()

    def install_wheel(self, version="1.0"):
        """Does with root/wheel what pip does with a wheel, in a fraction of the time."""
        for record in self.site.glob(f"{self.package}-*.dist-info/RECORD"):
            for line in record.read_text().splitlines():
                (self.site / line.partition(",")[0]).unlink(missing_ok=True)
            shutil.rmtree(record.parent)
        shutil.copytree(self.root / "wheel", self.site, dirs_exist_ok=True)
        compileall.compile_dir(self.installed, quiet=2, force=True)
        info = self.site / f"{self.package}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {self.package}\nVersion: {version}\n")
        rows = [
            f"{path},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}\n"
            for path, (data, _, _) in sorted(contents(self.root / "wheel").items())
        ]
        (info / "RECORD").write_text("".join(rows))

    def make_editable(self):
        shutil.rmtree(self.installed)
        (self.site / f"{self.package}-1.0.dist-info/RECORD").write_text("")
        (self.site / "editable.pth").write_text(str(self.checkout))
        self.installed = self.checkout / self.package

    def configure(self, **settings):
        """Sets keys of buildkit.toml. A dict is merged into its table, and None removes a key."""
        for key, value in settings.items():
            self.settings[key] = self.settings.get(key, {}) | value if isinstance(value, dict) else value

        def lines(table):
            return [
                f"{key} = {json.dumps(value)}"
                for key, value in table.items()
                if not isinstance(value, dict | None)
            ]

        tables = [
            [f"[{name}]", *lines(table)] for name, table in self.settings.items() if isinstance(table, dict)
        ]
        self.write(
            "buildkit.toml", "".join(f"{line}\n" for part in (lines(self.settings), *tables) for line in part)
        )

    def write(self, path, text):
        (self.checkout / path).parent.mkdir(parents=True, exist_ok=True)
        (self.checkout / path).write_text(text)

    def append(self, path, text):
        self.write(path, (self.checkout / path).read_text() + text + "\n")

    def cmake(self, text):
        self.append("CMakeLists.txt", textwrap.dedent(text))

    def edit(self, path, old, new):
        text = (self.checkout / path).read_text()
        assert old in text
        self.write(path, text.replace(old, new))

    def include_python_h(self):
        self.edit("csrc/module.cpp", "#ifndef Py_PYTHON_H", "#include <Python.h>\n#ifndef Py_PYTHON_H")

    def wrap_compiler(self, script):
        """Runs a line of shell before each compile, as the project's own launcher."""
        (launcher := self.root / "launcher").write_text(f'#!/bin/sh\n{script}\nexec "$@"\n')
        launcher.chmod(0o755)
        self.configure(
            cmake={f"CMAKE_{language}_COMPILER_LAUNCHER": str(launcher) for language in ("CXX", "HIP")}
        )

    @property
    def hold(self):
        """A command that waits while root/hold exists, and makes root/held to say so."""
        return f"while [ -e '{self.root}/hold' ]; do touch '{self.root}/held'; sleep 0.05; done"

    def make_headers_heavy(self):
        """A draft takes no shortcut for a source whose headers are not worth precompiling."""
        (self.outside / "ballast.h").write_text(f"// {'x' * 200}\n" * (WORTH_PRECOMPILING // 200))
        with (self.outside / "sdk.h").open("a") as header:
            header.write("#include <ballast.h>\n")

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        done = subprocess.run(
            ["git", *identity, *arguments], cwd=self.checkout, env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-qm", "change", "--allow-empty")

    def start(self, *arguments, cwd=None, command=None, **env):
        return subprocess.Popen(
            [*(command or self.command or BUILDKIT), *map(str, arguments)],
            cwd=cwd or self.checkout,
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, code=0, cwd=None, command=None, fault=None, **env):
        """Runs buildkit, and checks its exit code. Upper-case options are environment variables."""
        # A fork has its modules already, so it cannot be given others.
        if command or self.command or self.real_processes or "PYTHONPATH" in self.env | env:
            child = self.start(*arguments, cwd=cwd, command=command, **env)
            stdout, stderr = child.communicate(timeout=900)
            done = subprocess.CompletedProcess(arguments, child.returncode, stdout, stderr)
        else:
            variables = {name: str(value) for name, value in (self.env | env).items()}
            done = forks.run(list(map(str, arguments)), cwd or self.checkout, variables, fault)
        assert "Traceback" not in done.stderr, done.stderr
        assert code is None or done.returncode == code, done.stdout + done.stderr
        return done

    def json(self, *arguments, **options):
        """The --json report, with what went to standard error under "stderr"."""
        done = self.run(*arguments, "--json", **options)
        return json.loads(done.stdout) | {"stderr": done.stderr}

    def rebuild(self, *arguments, **options):
        """The report, with the keys of the default target at the top level too."""
        report = self.json("rebuild", *arguments, **options)
        return report.get("targets", {}).get(self.target, {}) | report

    def copy(self, part, name):
        """`cp -a` of the checkout or of the service's environment, and a workspace that uses that copy."""
        other = copy.copy(self)
        subprocess.run(["cp", "-a", self.root / part, self.root / name], check=True)
        if part == "checkout":
            other.checkout, other.settings = self.root / name, copy.deepcopy(self.settings)
        else:
            other.python = self.root / name / "bin/python"
            other.site = self.root / name / self.site.relative_to(self.root / part)
            other.installed = other.site / self.package
            other.env = self.env | {"BUILDKIT_PYTHON": str(other.python)}
        return other

    def library(self, target=None):
        return self.installed / f"{target or self.target}.abi3.so"

    def marks(self, target=None):
        return marks_in(self.library(target))

    def service(self, code):
        """What the service's Python prints."""
        done = subprocess.run(
            [self.python, "-c", code], cwd="/", env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()
