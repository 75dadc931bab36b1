"""Plain explanations for the failures that users meet most."""

import re

_KNOWN = [
    (
        r"undefined symbol: rsmi_init",
        "A stub SMI library comes first on LD_LIBRARY_PATH. Put the driver's (/opt/hyhal/lib) before it.",
    ),
    (
        r"undefined symbol: _ZNK?\w?(2at|3c10|5torch)",
        "That symbol is torch's: the extension was built against another torch than the service imports, "
        "or with another C++ ABI. Check that `python` is the service's interpreter, and rebuild.",
    ),
    (
        r"undefined symbol",
        "A function is declared but was not compiled: add its source to the target, or its library to the link.",
    ),
    (
        r"'_OpNamespace' '?\w*'? ?object has no attribute",
        "The op is not registered, usually because the extension failed to import and vLLM swallowed the error. "
        "`buildkit verify` shows the real one.",
    ),
    (
        r"cannot open shared object file",
        "A library is not on the search path. Add its folder to LD_LIBRARY_PATH under [env]; "
        "on DTK, check that env.sh is there and /opt/hyhal is mounted.",
    ),
    (
        r"[Kk]illed signal|signal 9|: Killed|code=137|out of memory|Cannot allocate memory",
        "The compiler was killed, most likely for lack of memory: one vLLM file takes up to 2.7 GB, "
        "and a container's limit does not show in `free`. Use a lower -j, or raise the limit.",
    ),
    (r"No space left on device|Disk quota exceeded", "The disk is full. Run `buildkit gc`, or set work_dir."),
    (
        r"Failed to clone repository|Could not resolve host|Each download failed|unable to access",
        "CMake's FetchContent needs the network. Set a proxy, or point it at a local copy: "
        "a *_SRC_DIR variable such as TRITON_KERNELS_SRC_DIR, or FETCHCONTENT_SOURCE_DIR_<NAME> under [cmake].",
    ),
    (
        r"Compatibility with CMake < 3\.5 has been removed",
        'CMake 4 refuses that old cmake_minimum_required. Set CMAKE_POLICY_VERSION_MINIMUM = "3.5" under [env].',
    ),
    (
        r"cannot find ROCm device library",
        "The SDK's device bitcode (amdgcn/bitcode) is missing or has no file for this arch. "
        "Install it, correct sdk_root, or set HIP_DEVICE_LIB_PATH.",
    ),
    (
        r"invalid target ID|unsupported HIP gpu architecture|Unsupported gpu architecture",
        "This compiler does not know that arch. Check arch, and that the preset is the card's vendor's: "
        "only DTK's clang knows gfx926, gfx928, gfx936 and gfx938.",
    ),
    (
        r"dubious ownership",
        "git distrusts a checkout that another user owns: git config --global --add safe.directory CHECKOUT.",
    ),
    (
        r"hipcc\s+wrapper",
        "CMake refuses hipcc as the HIP compiler. Take CMAKE_HIP_COMPILER out of [cmake], or name the SDK's clang++.",
    ),
    (
        r"'cmath' file not found",
        "clang picked a GCC whose C++ headers are not installed. Install the libstdc++-N-dev of the newest GCC there.",
    ),
    (
        r"No CMAKE_\w+_COMPILER could be found|CMAKE_\w+_COMPILER not set|is not a full path to an existing compiler"
        r"|Could not find (the )?compiler|was not found in the PATH",
        "Install that compiler, or correct its path in CC, CXX or [cmake].",
    ),
    (
        r"Can't find CUDA or HIP installation",
        "The service's torch is a CPU build, or does not find its SDK. Check python and sdk_root.",
    ),
]


def explain(output: str) -> str | None:
    text = " ".join(output.split())
    return next((advice for pattern, advice in _KNOWN if re.search(pattern, text)), None)


def for_failure(output: str, otherwise: str = "Correct that and run again. Nothing was installed.") -> str:
    return explain(output) or otherwise
