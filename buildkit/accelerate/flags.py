"""The commands that the faster methods understand. Any other is left to the compiler's own driver."""

import itertools
import os
import re

from buildkit.shim.command import is_inside
from buildkit.shim.task import Declined, Task
from buildkit.shim.toolchain import without

WITH_VALUE = dict.fromkeys(["-I", "-D", "-U", "-isystem", "-iquote", "-idirafter", "-include", "-x"], 1)
WITH_VALUE |= {"-target": 1, "--sysroot": 1, "-mllvm": 1}
FEATURES = """PIC pic PIE pie exceptions cxx-exceptions rtti strict-aliasing omit-frame-pointer common plt
    semantic-interposition visibility-inlines-hidden function-sections data-sections fast-math math-errno
    finite-math-only unsafe-math-optimizations trapping-math signed-zeros associative-math reciprocal-math
    approx-func honor-nans honor-infinities unroll-loops vectorize slp-vectorize tree-vectorize permissive
    openmp openmp-simd sized-deallocation aligned-new wrapv strict-overflow signed-char unsigned-char stack-protector
    stack-protector-strong stack-protector-all stack-clash-protection cf-protection asynchronous-unwind-tables
    color-diagnostics diagnostics-color gpu-flush-denormals-to-zero cuda-flush-denormals-to-zero
    gpu-approx-transcendentals gpu-defer-diag hip-new-launch-api hip-fp32-correctly-rounded-divide-sqrt
    offload-uniform-block gnu-unique standalone-debug"""
# Flags that shape the code or the messages and nothing else: no further input and no further output.
KNOWN = re.compile(
    r"-[IDULl].+|-isystem.+|-idirafter.+|-O[0-3sgz]?|-Ofast|-std=.+|-stdlib=.+|-w|-W(?![apl],|unused-macros).*|-pedantic.*"
    r"|-Rpass.*|-g[0-3]?|-ggdb\d?|-gdwarf(-\d)?|-gline-tables-only|-g(no-)?column-info|-gz(=\w+)?"
    r"|-m[\w.=+-]+|-pthread|-pipe|-nogpu(inc|lib)|-nostdinc.*|--?(parallel|offload)-jobs=\w+"
    r"|-Xarch_\w+"  # The flag that follows it is judged like any other.
    rf"|-f(no-)?({'|'.join(FEATURES.split())})|-fno-gpu-rdc"
    r"|-f(visibility|fp-contract|openmp|cf-protection|diagnostics-color|abi-version|clang-abi-compat"
    r"|denormal-fp-math|(template|constexpr|macro)-[a-z-]+|(file|debug)-prefix-map)=.+"
    r"|--(offload-arch|cuda-gpu-arch|amdgpu-target|(rocm|hip)(-device-lib)?-path|hip-version|sysroot|target"
    r"|gcc-toolchain|gcc-install-dir|gpu-max-threads-per-block|offload-compression-level)=.+"
    r"|--(no-)?offload-(compress|new-driver)|-cuid=.+",
    re.DOTALL,
)
NVCC_NAMES = """gencode generate-code arch gpu-architecture code gpu-code Xcompiler compiler-options Xptxas
    ptxas-options Xcudafe Xfatbin t threads ccbin compiler-bindir std maxrregcount diag-suppress diag-warn diag-error
    Werror ftz prec-div prec-sqrt fmad default-stream compress-mode static-global-template-stub
    device-entity-has-hidden-visibility"""
NVCC_WITH_VALUE = {dashes + name: 1 for name in NVCC_NAMES.split() for dashes in ("-", "--")}
NVCC_SWITCHES = """lineinfo generate-line-info use_fast_math (expt-)?extended-lambda expt-relaxed-constexpr
    forward-unknown-to-host-compiler allow-unsupported-compiler res-usage resource-usage restrict t\\d+
    extra-device-vectorization no-compress rdc=false display-error-number"""
# What it passes on to the host compiler is judged in that step.
NVCC_KNOWN = re.compile(rf"--?(({'|'.join(NVCC_NAMES.split())})=.+|{'|'.join(NVCC_SWITCHES.split())})")
# In an option for LLVM itself, these words suggest a report or a file of its own.
REPORTING = re.compile(r"print|debug|dump|stats|time|remark|file|bisect")


def require_known(task: Task) -> None:
    command = task.command
    if command.via:
        raise Declined(f"the project has its own launcher, {command.via[0]}")
    flags = command.flags
    if task.toolchain.family == "nvcc":
        flags = [word for word in without(flags, NVCC_WITH_VALUE) if not NVCC_KNOWN.fullmatch(word)]
    require_only_known(flags if command.action == "-c" else [command.action])
    if not task.toolchain.extra or not is_inside(command.cwd, command.work_dir):
        raise Declined("the work dir cannot be kept out of the code")
    # These paths are written into #include lines, prefix maps and pairs of remapped files.
    if re.search(r'["\\\n=;]', os.getcwd() + command.source + task.cache.folder + task.processes.temporary):
        raise Declined("a path holds a quote, a backslash, a semicolon or an equals sign")


def require_only_known(flags: list[str]) -> None:
    """Declines unless these flags of clang's or GCC's are all understood."""
    unknown = [word for word in without(flags, WITH_VALUE) if not KNOWN.fullmatch(word)]
    for before, word in itertools.pairwise(["", *flags]):
        if (before == "-mllvm" or word.startswith("-mllvm=")) and REPORTING.search(word):
            unknown.append(word)
    if unknown:
        raise Declined(f"the accelerator does not know the flag {unknown[0]}")
