"""Plain explanations for the failures that users meet most."""

import re

NO_DEVICE_CODE = "For a project with no device code, pass --preset cpu."
_NO_NETWORK = (
    r"Failed to clone repository|Could not resolve host|Each download failed|unable to access"
    r"|file DOWNLOAD|File not found: |repository '\S+' does not exist"
)
_NO_COMPILER = (
    r"No CMAKE_\w+_COMPILER could be found|CMAKE_\w+_COMPILER not set|is not a full path to an existing compiler"
    r"|Could not find (the )?compiler|was not found in the PATH"
)

# Advice by pattern. The first that matches counts.
_KNOWN = {
    r"\bSIGILL\b": (
        "It holds an instruction that this processor lacks, as after -march=native on another machine, or it has "
        "run into a trap, as at the end of a function that lacks its `return`."
    ),
    r"(GLIBCXX|CXXABI)_[\d.]+' not found": (
        "The service's Python loads an older libstdc++ than the compiler's, as conda's is. Update it "
        "(conda install -c conda-forge libstdcxx-ng), or build with that environment's compiler: set CXX."
    ),
    r"patch does not apply|patch failed|Hunk #\d+ FAILED|previously applied\) patch": (
        "A dependency's patch does not fit the version that is fetched. Correct the patch, or its GIT_TAG or URL."
    ),
    r"same name and overload name multiple times|Only a single TORCH_LIBRARY": (
        "Two libraries define one op or namespace. Keep its `def` in one, and only add an `impl` in the other."
    ),
    r"undefined symbol: rsmi_init": (
        "A stub SMI library comes first on LD_LIBRARY_PATH. Put the driver's (/opt/hyhal/lib) before it."
    ),
    r"undefined symbol: _ZNK?\w?(2at|3c10|5torch)": (
        "That symbol is torch's: the extension was built against another torch than the service imports, "
        "or with another C++ ABI. Check that `python` is the service's interpreter, and rebuild."
    ),
    r"undefined symbol": (
        "A function is declared but was not compiled: add its source to the target, or its library to the link."
    ),
    r"'_OpNamespace' '?\w*'? ?object has no attribute": (
        "The op is not registered, usually because the extension failed to import and vLLM swallowed the error. "
        "`buildkit verify` shows the real one."
    ),
    r"cannot open shared object file": (
        "A library is not on the search path. Add its folder to LD_LIBRARY_PATH under [env]; "
        "on DTK, check that env.sh is there and /opt/hyhal is mounted."
    ),
    r"[Kk]illed signal|signal 9|: Killed|code=137|out of memory|Cannot allocate memory": (
        "The compiler was killed, most likely for lack of memory: one vLLM file takes up to 2.7 GB, "
        "and a container's limit does not show in `free`. Use a lower -j, or raise the limit."
    ),
    r"No space left on device|Disk quota exceeded": "The disk is full. Run `buildkit gc`, or set work_dir.",
    _NO_NETWORK: (
        "CMake's FetchContent needs the network. Set a proxy, or point it at a local copy: "
        "a *_SRC_DIR variable such as TRITON_KERNELS_SRC_DIR, or FETCHCONTENT_SOURCE_DIR_<NAME> under [cmake]."
    ),
    r"Compatibility with CMake < 3\.5 has been removed": (
        'CMake 4 refuses that old cmake_minimum_required. Set CMAKE_POLICY_VERSION_MINIMUM = "3.5" under [env].'
    ),
    r"cannot find ROCm device library": (
        "The SDK's device bitcode (amdgcn/bitcode) is missing or has no file for this arch. "
        "Install it, correct sdk_root, or set HIP_DEVICE_LIB_PATH."
    ),
    r"invalid target ID|unsupported HIP gpu architecture|Unsupported gpu architecture": (
        "This compiler does not know that arch. Check arch, and that the preset is the card's vendor's: "
        "only DTK's clang knows gfx926, gfx928, gfx936 and gfx938."
    ),
    r"dubious ownership": (
        "git distrusts a checkout that another user owns: git config --global --add safe.directory CHECKOUT."
    ),
    r"hipcc\s+wrapper": (
        "CMake refuses hipcc as the HIP compiler. Take CMAKE_HIP_COMPILER out of [cmake], or name the SDK's clang++."
    ),
    r"'cmath' file not found": (
        "clang picked a GCC whose C++ headers are not installed. Install the libstdc++-N-dev of the newest GCC there."
    ),
    _NO_COMPILER: "Install that compiler, or correct its path in CC, CXX or [cmake].",
    r"Can't find CUDA or HIP installation": (
        "The service's torch is a CPU build, or does not find its SDK. Check python and sdk_root."
    ),
}
# For a failure of no known kind.
_BY_STEP = {
    "configure": "Start at the file and line of the first error. The log has CMake's command and all that it printed.",
    "hipify": "Look at the source that was translated last. The log has hipify's command and all that it printed.",
    "compile": "Start at the first error: the others may follow from it. The log has the compiler's command.",
    "import": "Look at the code that runs as the library loads: its module init, TORCH_LIBRARY blocks and globals.",
}


def is_about_network(output: str) -> bool:
    return bool(re.search(_NO_NETWORK, " ".join(output.split())))


def explain(output: str) -> str | None:
    text = " ".join(output.split())
    return next((advice for pattern, advice in _KNOWN.items() if re.search(pattern, text)), None)


def for_failure(output: str, step: str) -> str:
    return explain(output) or f"{_BY_STEP[step]} Nothing was installed."
