"""A CUDAExtension under ROCm, shaped like Hygon's vLLM plugin, through torch's real hipify and a real hipcc.

The tests' torch is the CPU build, so it is told that it is ROCm's, and its two HIP libraries are empty.
"""

import shutil
import subprocess

import pytest

from buildkit.binary.compare import compare
from tests.shapes.project import Project
from tests.shapes.shapes import Shape, module, setup
from tests.workspace import script

AS_ROCM = """\
import torch
torch.version.hip, is_compiled = "5.2.0", torch.cuda._is_compiled
torch.cuda._is_compiled = lambda: True
import torch.utils.cpp_extension
torch.cuda._is_compiled = is_compiled
"""
SCRIPT = """\
import shutil, subprocess, as_rocm
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
subprocess.run(['git', 'config', '--global', '--add', 'safe.directory', '*'], check=True)
open('toy/version.py', 'w').write('VERSION = "1.4+das"')
extension = CUDAExtension('toy._C', ['csrc/module.cpp', 'csrc/scale.cu', 'csrc/other.cu'], include_dirs=['csrc'],
                          extra_compile_args={'cxx': ['-O2'], 'nvcc': ['-O2', '-ldl', '-w']})
class Copying(BuildExtension.with_options(use_ninja=True)):
    def run(self):
        super().run()
        if not self.editable_mode:
            shutil.copy(self.get_ext_fullpath('toy._C'), 'toy')"""
PLUGIN = Shape(
    {
        "toy/__init__.py": "",
        "toy/version.py": "",
        "csrc/module.cpp": module("_C"),
        "csrc/tile.h": "#include <cuda_runtime.h>\ntypedef cudaStream_t Stream;\n#define TILE 2\n",
        "csrc/scale.cu": '#include <vector>\n#include "tile.h"\n'
        "__global__ void scale(int *out) { out[threadIdx.x] = 1 * 100 + TILE; }\n"
        "void launch(int *out, Stream stream) { scale<<<1, 64, 0, stream>>>(out); }\n"
        "int kernel() { return 1 * 100 + TILE; }\n",
        "csrc/other.cu": "#include <cuda_runtime.h>\n__global__ void other(int *out) { *out = 5; }\n",
        "setup.py": setup(
            "packages=['toy'], ext_modules=[extension], cmdclass={'build_ext': Copying}", SCRIPT
        ),
    },
    # Loading torch's libraries takes a fraction of importing it.
    "import ctypes, importlib.util as u; folder, = u.find_spec('torch').submodule_search_locations\n"
    "ctypes.CDLL(folder + '/lib/libtorch_python.so'); import toy._C; print(toy._C.value())",
)


@pytest.fixture
def plugin(tmp_path, hip_sdk, accelerator_cache):
    sdk = shutil.copytree(hip_sdk, tmp_path / "rocm", symlinks=True)
    # It looks for its other files beside itself.
    script(sdk / "bin/hipcc", f'exec {shutil.which("hipcc")} "$@"')
    for name in ("c10_hip", "torch_hip"):
        subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", sdk / f"lib/lib{name}.so"], check=True)
    p = Project(tmp_path, PLUGIN, ROCM_PATH=str(sdk), PYTORCH_ROCM_ARCH="gfx90a", BUILDKIT_PRESET="rocm")
    p.env |= {"HIP_PLATFORM": "amd", "HIP_CLANG_PATH": "/usr/bin", "LD_LIBRARY_PATH": str(sdk / "lib")}
    (p.site / "as_rocm.py").write_text(AS_ROCM)
    p.share_cache(accelerator_cache)
    return p


@pytest.mark.slow
@pytest.mark.long
def test_edits_cost_only_their_compiles_and_old_translations_in_the_checkout_do_not_count(plugin):
    p = plugin.pip_install(editable=True)
    (p.root / ".gitconfig").unlink()
    library = next(p.checkout.glob("toy/*.so"))
    pips, old = shutil.copy(library, p.root), (p.checkout / "csrc/scale.hip").read_text()
    p.configure(env={"HIPFLAGS": "--gpu-max-threads-per-block=1024"})  # As the dtk preset has it.
    assert "--gpu-max-threads-per-block=1024 is not applied" in p.rebuild()["warnings"][0]
    comparison = compare(p.root / pips, library)
    assert comparison.same and comparison.kernels == 2, comparison

    for path, before, after, value in (
        ("csrc/scale.cu", "1 * 100", "3 * 100", 302),
        ("csrc/tile.h", "TILE 2", "TILE 4", 304),
    ):
        p.edit(path, before, after)
        assert p.rebuild("--dry-run")["targets"]["_C"]["compile"] == ["csrc/scale.cu"]
        report = p.rebuild()
        assert p.value() == value and report["targets"]["_C"]["compiled"] == ["csrc/scale.cu"]
        assert "\nconfigure " not in report["stderr"] and "1 of 2 changed: scale" in report["stderr"]
    assert "confirmed csrc/scale.cu" in p.run("audit", "--quick").stderr

    p.edit("csrc/scale.cu", "return 3", "return three")
    assert "csrc/scale.cu:5:" in p.run("rebuild", code=1).stderr
    # With no CUDA name left, the header is no longer translated.
    p.edit("csrc/scale.cu", "return three", "return 3")
    p.edit("csrc/scale.cu", "<vector>", "<cuda_runtime.h>")
    p.write("csrc/tile.h", "#define Stream hipStream_t\n#define TILE 6\n")
    assert "hipify translates other files" in p.rebuild()["stderr"] and p.value() == 306
    assert (p.checkout / "csrc/scale.hip").read_text() == old and not (p.root / ".gitconfig").exists()
