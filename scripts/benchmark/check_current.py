"""vLLM 0.35.0's own CMake and hipify scripts, unmodified, on the 0.18.1 rig's SDK and torch.

The rig lacks the ROCm libraries that most of its kernels need. So every source file is emptied but
LLMM1's, and the bindings are replaced by one op each. The sdist has no git, which is checked too.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from checkout import CONSTANTS, SKINNY, Checkout, default_jobs, timed

VERSION = "0.35.0"
LLMM1, HEADER = "csrc/rocm/skinny_gemms_llmm1.cu", "csrc/rocm/skinny_gemms.cuh"
# The configure generates dozens of attention sources around this header, a minute's compile each.
ATTENTION_HEADER = "csrc/rocm/attention_kernels.cuh"
NO_ATTENTION = "#define ATTN_ENTRY(name) void name()\n#define CALL_CUSTOM_LAUNCHER_OUT(...)\n"
BINDINGS = {
    "csrc/rocm/torch_bindings.cpp": """
        #include <torch/library.h>
        at::Tensor LLMM1(at::Tensor&, at::Tensor&, const int64_t);
        TORCH_LIBRARY(_rocm_C, ops) { ops.def("LLMM1", &LLMM1); }
    """,
    "csrc/torch_bindings.cpp": """
        #include <torch/csrc/stable/library.h>
        STABLE_TORCH_LIBRARY_FRAGMENT(_C, ops) { ops.def("rms_norm(Tensor input) -> ()"); }
    """,
}


def unpack(checkout):
    """Puts the new version in place of the rig's, in the checkout and in the environment."""
    pip, folder = [checkout.rig / "venv/bin/python", "-m", "pip"], checkout.folder
    timed(
        [*pip, "install", "--no-deps", "--target", folder / "rust", "setuptools-rust", "semantic-version"],
        env=os.environ,
    )
    env = {
        **os.environ,
        "PYTHONPATH": str(folder / "rust"),
        "VLLM_TARGET_DEVICE": "empty",
        "VLLM_VERSION_OVERRIDE": VERSION,
    }
    timed(
        [
            *pip,
            "download",
            "--no-deps",
            "--no-binary=vllm",
            "--no-build-isolation",
            "-d",
            folder,
            f"vllm=={VERSION}",
        ],
        env=env,
    )
    subprocess.run(["tar", "--no-same-owner", "-xf", f"vllm-{VERSION}.tar.gz"], cwd=folder, check=True)
    config = (checkout.path / "buildkit.toml").read_text() + '_C_stable_libtorch = ["rms_norm"]\n'
    for old in (checkout.path, *checkout.site.glob("vllm*")):
        shutil.rmtree(old)
    (folder / f"vllm-{VERSION}").rename(checkout.path)
    shutil.copytree(checkout.path / "vllm", checkout.site / "vllm")
    (checkout.path / "buildkit.toml").write_text(config)
    for source in (
        path for path in checkout.path.glob("csrc/**/*") if path.suffix in (".cu", ".cpp", ".hip")
    ):
        name = str(source.relative_to(checkout.path))
        if name != LLMM1:
            source.write_text(BINDINGS.get(name, ""))
    (checkout.path / ATTENTION_HEADER).write_text(NO_ATTENTION)


def rebuild(checkout, *options):
    output = timed(
        checkout.command("rebuild", "_rocm_C", "_C_stable_libtorch", "--json", *options), env=checkout.env
    )[1]
    shown, _, report = output.partition('{"ok"')
    print("$ buildkit rebuild _rocm_C _C_stable_libtorch\n" + shown, flush=True)
    return json.loads('{"ok"' + report)


with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
    checkout = Checkout(Path(sys.argv[1]).resolve(), Path(scratch), default_jobs())
    unpack(checkout)
    # Precompiling headers for seventy empty files would only take time.
    first = rebuild(checkout, "--accelerate=off")["targets"]
    assert first["_C_stable_libtorch"]["ops"] == ["_C::rms_norm"] and first["_rocm_C"]["ops"] == [
        "_rocm_C::LLMM1"
    ]
    assert first["_rocm_C"]["archs"] == ["gfx90a"] and not first["_rocm_C"]["arch_unproven"]
    assert b"CCOB" in Path(first["_rocm_C"]["installed"]).read_bytes(), "the bundle is not compressed"

    CONSTANTS[HEADER] = CONSTANTS[SKINNY]
    checkout.edit(HEADER)
    second = rebuild(checkout)["targets"]
    assert (second["_rocm_C"]["hipified"], second["_rocm_C"]["compiled"]) == ([HEADER], [LLMM1])
    assert (
        second["_rocm_C"]["sha256"] != first["_rocm_C"]["sha256"]
        and not second["_C_stable_libtorch"]["linked"]
    )
    assert "compiled plainly" not in (checkout.path / ".buildkit/builds/2/events.jsonl").read_text()
    assert rebuild(checkout)["up_to_date"]
print("passed")
