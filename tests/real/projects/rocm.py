"""Lets a CUDAExtension build under ROCm with no GPU: the vLLM rig's SDK, a real hipcc, and CPU torch."""

import shutil
import subprocess
from pathlib import Path

SHIM = Path(__file__).parents[1] / "rig/torch-shim/include"
# It waits for the import, so that a Python which needs no torch does not pay for one.
POSING = """\
import importlib, sys
class Hook:
    def find_spec(self, name, *_):
        if name == "torch.utils.cpp_extension":
            sys.meta_path.remove(self)
            import torch
            torch.version.hip, is_compiled = "6.2.0", torch.cuda._is_compiled
            torch.cuda._is_compiled = lambda: True
            importlib.import_module(name)
            torch.cuda._is_compiled = is_compiled
            self.module = sys.modules.pop(name)
            return importlib.machinery.ModuleSpec(name, self)
    def create_module(self, spec):
        return self.module
    def exec_module(self, module):
        pass
sys.meta_path.insert(0, Hook())
"""


def variables(sdk):
    return {
        "ROCM_PATH": str(sdk),
        "PYTORCH_ROCM_ARCH": "gfx90a",
        "BUILDKIT_PRESET": "rocm",
        "HIP_PLATFORM": "amd",
        "HIP_CLANG_PATH": str(sdk / "lib/llvm/bin"),
        "HIP_CLANG_INCLUDE_PATH": str(sdk / "lib/llvm/include"),
        "DEVICE_LIB_PATH": str(sdk / "amdgcn/bitcode"),
        "LDFLAGS": f"-Wl,-rpath,{sdk}/runtime",
        "LD_LIBRARY_PATH": str(sdk / "lib"),
    }


def set_up(rig, sdk, site):
    source = rig / "rocm"
    shutil.copytree(source / "include/hip", sdk / "include/hip")
    shutil.copytree(SHIM, sdk / "include", dirs_exist_ok=True)
    shutil.copytree(source / "lib/llvm", sdk / "lib/llvm", symlinks=True)
    # Debian's hipcc asks for its own clang by name.
    clang = (sdk / "lib/llvm/bin/clang++").resolve()
    for name in ("clang", "clang++"):
        (sdk / f"lib/llvm/bin/{name}-15").symlink_to(clang.with_name(name))
    (sdk / "lib/llvm/include").symlink_to(next(clang.parents[1].glob("lib/clang/*/include")))
    for name in ("amdgcn", "share"):
        (sdk / name).symlink_to(source / name)
    (sdk / "lib/libamdhip64.so").symlink_to(source / "lib/libamdhip64.so")
    # The runtime finds its own libraries only in its own folder.
    (sdk / "runtime").symlink_to(source / "lib")
    for name in ("c10_hip", "torch_hip"):
        subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", sdk / f"lib/lib{name}.so"], check=True)
    (sdk / "bin").mkdir()
    # It looks for its other files beside itself.
    (sdk / "bin/hipcc").write_text(f'#!/bin/sh\nexec {shutil.which("hipcc")} "$@"\n')
    (sdk / "bin/hipcc").chmod(0o755)
    (site / "as_rocm.py").write_text(POSING)
    (site / "as_rocm.pth").write_text("import importlib.machinery, as_rocm\n")
