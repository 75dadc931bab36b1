"""Which archs are built, and which code counts for them. Only the programs that list cards are made up."""

import os
import shutil

import pytest

from buildkit.backends.api import BuildContext
from buildkit.backends.choose import backend_for
from buildkit.backends.ninja.graph import Edge
from buildkit.base.errors import Failure, UsageError
from buildkit.base.events import Events
from buildkit.doctor.checks import settings
from buildkit.project import archs
from buildkit.project.resolve import Request, resolve
from buildkit.rebuild.check import Checker
from buildkit.session import Session
from tests.workspace import script

NINE = "gfx90a;gfx942;gfx950;gfx1100;gfx1101;gfx1200;gfx1201;gfx1150;gfx1151"
ROCMINFO = """
echo called >> "$HOME/rocminfo.log"
agent() { printf '  Name:      %s   \\n  Uuid:      %s   \\n      Name:  amdgcn-amd-amdhsa--%s\\n' "$1" "$2" "$1"; }
agent "AMD Ryzen 9" CPU-XX
for card in $(echo "${ROCR_VISIBLE_DEVICES-0,1,2}" | tr , ' '); do
  case $card in
    0) agent "${HSA_OVERRIDE_GFX_VERSION:-gfx1036}" GPU-XX;;
    1) agent gfx90a GPU-aa11;;
    2) agent gfx908 GPU-bb22;;
  esac
done
"""


@pytest.fixture
def resolved(cpu, monkeypatch):
    """Resolves the project in this process. Upper-case options are the environment, the rest flags."""
    monkeypatch.chdir(cpu.checkout)

    def load(**options):
        env = cpu.env | {name: value for name, value in options.items() if name.isupper()}
        monkeypatch.setattr(os, "environ", env)
        return resolve(Request(None, {name: value for name, value in options.items() if name.islower()}))[0]

    return load


@pytest.fixture
def amd(cpu, hip_sdk):
    """An integrated GPU and two cards, in an image that names nine archs."""
    script(cpu.root / "bin/rocminfo", ROCMINFO)
    cpu.env |= {"PATH": f"{cpu.root}/bin:{cpu.env['PATH']}", "PYTORCH_ROCM_ARCH": NINE}
    cpu.configure(preset="rocm", sdk_root=str(hip_sdk), cmake={"VLLM_TARGET_DEVICE": "cpu"})
    return cpu


@pytest.fixture
def nvidia(cpu):
    script(cpu.root / "cuda/bin/nvcc", "exit 1")
    script(cpu.root / "cuda/bin/nvidia-smi", "echo 8.6, GPU-aa11-22; echo 9.0, GPU-bb33-44")
    cpu.configure(preset="cuda", sdk_root=str(cpu.root / "cuda"))
    return cpu


def test_native_is_the_cards_that_hip_would_show(amd, resolved):
    for env, expected in (
        ({}, "gfx1036;gfx908;gfx90a"),
        ({"HIP_VISIBLE_DEVICES": "2,1"}, "gfx908;gfx90a"),
        ({"HIP_VISIBLE_DEVICES": "1,7,2"}, "gfx90a"),
        ({"HIP_VISIBLE_DEVICES": "GPU-bb"}, "gfx908"),
        ({"CUDA_VISIBLE_DEVICES": "2"}, "gfx908"),
        ({"CUDA_VISIBLE_DEVICES": "2", "HIP_VISIBLE_DEVICES": "1"}, "gfx90a"),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, "gfx908"),
        ({"HIP_VISIBLE_DEVICES": "0"}, "gfx1036"),
        ({"HIP_VISIBLE_DEVICES": "0", "HSA_OVERRIDE_GFX_VERSION": "gfx1030"}, "gfx1030"),
    ):
        assert resolved(arch="native", **env).build_env["PYTORCH_ROCM_ARCH"] == expected, env
    amd.configure(arch="Native, gfx942", env={"HIP_VISIBLE_DEVICES": 1})
    assert resolved().archs == ["gfx90a", "gfx942"]


def test_native_with_no_visible_card_is_an_error_whatever_else_names_an_arch(amd, resolved):
    for name, value in (("HIP", ""), ("HIP", "-1"), ("CUDA", "3"), ("ROCR", "")):
        with pytest.raises(UsageError) as caught:
            resolved(arch="native", **{f"{name}_VISIBLE_DEVICES": value})
        assert f"{name}_VISIBLE_DEVICES='{value}'" in caught.value.message
        assert "--arch gfx90a" in caught.value.hint
    # Without it, a build that is kept off the cards is still for them.
    assert len(resolved(PYTORCH_ROCM_ARCH="", HIP_VISIBLE_DEVICES="").archs) == 3


def test_native_on_cuda_keeps_every_card_that_a_number_could_mean(nvidia, resolved):
    for env, expected in (
        ({"CUDA_VISIBLE_DEVICES": "GPU-bb33"}, ["sm_90"]),
        ({"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, ["sm_86"]),
        ({"CUDA_VISIBLE_DEVICES": "0"}, ["sm_86", "sm_90"]),
        ({"CUDA_VISIBLE_DEVICES": "MIG-cc55"}, ["sm_86", "sm_90"]),
    ):
        assert resolved(arch="native", TORCH_CUDA_ARCH_LIST="7.5", **env).archs == expected, env


def test_torch_settles_what_the_lister_cannot(nvidia, resolved):
    (torch := nvidia.site / "torch").mkdir()
    (torch / "version.py").write_text("__version__ = '2.13.0'\ncuda = '13.0'\n")
    (torch / "__init__.py").write_text(
        "from types import SimpleNamespace as S\n"
        "card = S(name='H100', major=9, minor=0)\n"
        "cuda = S(device_count=lambda: 1, get_device_properties=lambda index: card)\n"
        "version, compiled_with_cxx11_abi = S(hip=None), bool\n"
    )
    assert resolved(arch="native", CUDA_VISIBLE_DEVICES="0").archs == ["sm_90"]


def test_the_saving_is_told_until_init_writes_native(amd):
    amd.env["HIP_VISIBLE_DEVICES"] = "1"
    told = amd.rebuild()
    assert told["warnings"] == []
    assert "$PYTORCH_ROCM_ARCH names 9 archs, and the cards here need only gfx90a" in told["stderr"]
    assert "2 compiler passes for each GPU source instead of 10, which saves about 80%" in told["stderr"]

    def init(*arguments, **env):
        (path := amd.root / "new.toml").unlink(missing_ok=True)
        found = {"ROCM_PATH": amd.settings["sdk_root"], "VIRTUAL_ENV": str(amd.root / "service")}
        report = amd.json("--config", path, "init", *arguments, **found, **env)
        line = next(line for line in path.read_text().splitlines() if line.startswith("arch"))
        return line.partition("  #")[0], report["settings"]["arch"]

    assert init() == ('arch = "native"', ["gfx90a"])
    assert init("--arch", "gfx90a") == ('arch = ["gfx90a"]', ["gfx90a"])
    assert init(PYTORCH_ROCM_ARCH="gfx942") == ('arch = ["gfx942"]', ["gfx942"])

    amd.configure(arch="native")
    native = amd.rebuild()
    assert "arch gfx90a (native, by rocminfo)" in native["stderr"] and "saves" not in native["stderr"]
    (amd.root / "rocminfo.log").unlink()
    assert amd.rebuild()["up_to_date"] and not (amd.root / "rocminfo.log").exists()
    assert not amd.json("rebuild", "--dry-run", HIP_VISIBLE_DEVICES="2")["up_to_date"]


def test_doctor_tells_of_spare_archs_and_of_the_wheels_flags(amd, resolved):
    def said(**options):
        resolved(**options)
        return [f"{check.message} {check.fix}" for check in settings(Session.open(Request(), Events()))]

    assert said(HIP_VISIBLE_DEVICES="2") == said(BUILDKIT_ARCH=NINE) == []
    amd.write("setup.py", 'default_cfg = "Debug" if debug else "RelWithDebInfo"\n')
    spare, flags = said(HIP_VISIBLE_DEVICES="1,2")
    assert "need only gfx908, gfx90a" in spare and 'arch = "native"' in spare and "70%" in spare
    assert "Release (-O3)" in flags and "(-O2 -g)" in flags and 'CMAKE_BUILD_TYPE = "RelWithDebInfo"' in flags
    amd.configure(arch="native", cmake={"CMAKE_BUILD_TYPE": "RelWithDebInfo"})
    assert said() == []


def test_the_build_that_replaces_the_wheel_says_that_its_flags_differ(cpu):
    cpu.write("setup.py", 'cfg = os.environ.get("CMAKE_BUILD_TYPE", "RelWithDebInfo")\n')
    cpu.append("setup.py", 'arguments = ["-DVLLM_PYTHON_EXECUTABLE"]')
    assert "a comparison with the wheel measures the flags too" in cpu.rebuild()["stderr"]
    assert "wheel" not in cpu.run("status").stderr


@pytest.mark.parametrize(
    ("code", "runs", "does_not_run"),
    [
        ("sm_120", "sm_120 sm_121 sm_121a", "sm_100 sm_130"),
        ("sm_100f", "sm_100 sm_100f sm_103", "sm_110 sm_120"),
        ("sm_103", "sm_103", "sm_100"),
        ("sm_100a", "sm_100 sm_100a", "sm_103 sm_100f"),
        ("sm_80", "sm_86 sm_89", "sm_75 sm_87 sm_90"),
        ("sm_87", "sm_87", "sm_89"),
        ("compute_80", "sm_80 sm_87 sm_90 sm_121", "sm_75"),
        ("compute_90a", "sm_90", "sm_100"),
        ("compute_100f", "sm_103", "sm_120"),
        ("lto_80", "", "sm_80"),
        ("gfx90a", "gfx90a gfx90a:xnack-", "gfx908 gfx90c gfx942"),
    ],
)
def test_code_counts_for_the_cards_that_it_runs_on(code, runs, does_not_run):
    assert archs.lacking([*runs.split(), *does_not_run.split()], [code]) == does_not_run.split()


def test_a_wrong_cuda_arch_is_refused_without_blaming_the_list_of_hip_archs(nvidia, resolved):
    project = resolved(arch="8.6 9.0")
    shutil.copytree(nvidia.checkout, project.work.overlay)
    context = BuildContext(project, fingerprints=None, digests=None, events=None)
    with pytest.raises(Failure) as caught:
        Checker(context, backend_for(context), importer=None).require_archs(["sm_80"], "it holds")
    assert caught.value.message == "sm_90 was asked for, but it holds only sm_80"


def test_ptx_is_handed_to_torch_and_read_from_the_commands(nvidia, resolved):
    project = resolved(TORCH_CUDA_ARCH_LIST="7.5 8.0+PTX;9.0a+ptx")
    assert project.archs == ["sm_75", "sm_80", "sm_90a"]
    assert project.build_env["TORCH_CUDA_ARCH_LIST"] == "7.5;8.0+PTX;9.0a+PTX"
    assert project.cache_variables["CMAKE_CUDA_ARCHITECTURES"] == "75;80;90a"
    for flags, expected in (
        ("-gencode arch=compute_80,code=sm_86", "sm_86"),
        ("-gencode=arch=compute_80,code=sm_80 -gencode arch=compute_80,code=compute_80", "compute_80 sm_80"),
        ('"--generate-code=arch=compute_90a,code=[compute_90a,sm_90a]"', "compute_90a sm_90a"),
        ("-O3 -arch=sm_90a", "compute_90 sm_90a"),
        ("-arch=compute_75", "compute_75"),
    ):
        edge = Edge(
            outputs=["a.o"], rule="CUDA_COMPILER__a", inputs=["a.cu"], variables={"FLAGS": flags}, needed=[]
        )
        assert edge.archs(project.preset) == expected.split()
