"""A tuner's day of edits, with default settings, against bare CMake with ccache."""

import functools
import random
import re
import shutil
import sys
from statistics import geometric_mean
from typing import NamedTuple

from checkout import ATTENTION, ATTENTION_HEADER, CONSTANTS, SKINNY, SKINNY_HEADER, TARGET
from sampler import Sampler
from table import Limit, Row

from buildkit.binary import device

HEURISTIC, BINDINGS = r"_sYT <= 4 \* 3\b", "csrc/rocm/torch_bindings.cpp"
NEW_OP = 'rocm_ops.def("again_NEW(Tensor a, Tensor b, int rows) -> Tensor");\n'
NEW_OP += '  rocm_ops.impl("again_NEW", torch::kCUDA, &LLMM1);\n  '


class Edit(NamedTuple):
    """The first match of `old` becomes `new`, in which NEW is a number that no cache has seen."""

    name: str
    path: str
    old: str
    new: str


def _kernel_edits(path):
    return [
        Edit("a constant in LLGemm1_kernel", path, CONSTANTS[path], "1.NEWe-6f"),
        Edit(
            "two lines added to wvSplitK_hf_sml_",
            path,
            r"(?s)( wvSplitK_hf_sml_\(.*?\n)(  if \(threadIdx.y >= _WvPrGrp\) return;)",
            r"\1  if (K == NEW)\n    return;\n\2",
        ),
    ]


DAYS = {
    "0.18.1": [
        *_kernel_edits(SKINNY),
        Edit("the host's tile heuristic", SKINNY, HEURISTIC, "_sYT <= 4 * 4"),
        Edit("the device helper min__", SKINNY, r"return min\(a, b\);", "return min(min(a, b), 2000NEWu);"),
        Edit("a new tile size", SKINNY, r"WVSPLITK\(1, 4, __N\)", "WVSPLITK(1, 2, __N)"),
        Edit(
            "a constant in attention's mfma16 kernel",
            ATTENTION,
            r"(?<=partition_exp_sum \+ )[^)]+",
            "1.NEWe-6f",
        ),
        Edit("a comment line above the includes", SKINNY, r"\A", "// NEW\n"),
        Edit("a new op in torch_bindings.cpp", BINDINGS, r"(?=// Custom attention op)", NEW_OP),
    ],
    "0.35.0": [
        *_kernel_edits(SKINNY_HEADER),
        Edit(
            "the launcher's tile heuristic", "csrc/rocm/skinny_gemms_wvsplitk.cu", HEURISTIC, "_sYT <= 4 * 4"
        ),
        Edit("a constant in attention's reduce kernel", ATTENTION_HEADER, CONSTANTS[ATTENTION], "1.NEWe-6f"),
    ],
}
# The least geometric mean, of `try` and of `rebuild`.
GOALS = {"0.18.1": (7, 1.9), "0.35.0": (10, 1.5)}
FIRST_TRY_GOAL = 1 / 1.2
SKINNY_INSTANCE = "wvSplitK_hf_sml_<__half, 64, 2, 16, 8, 2, 1>"
MFMA16 = "paged_attention_ll4mi_QKV_mfma16_kernel<_Float16, _Float16, *, 16, 128, 256, false, "


def apply(checkout, edit, text, ending=""):
    """Writes what the edit makes of `text`, with a new number each time."""
    new = edit.new.replace("NEW", str(random.randint(10**5, 10**6 - 1)))
    text, count = re.subn(edit.old, new, text, count=1)
    assert count == 1, edit.name
    (checkout.path / edit.path).write_text(text + ending)


def drafts(checkout, runs):
    """The day with only `try`, and its headers ready. Takes the place of `day`, in half the time."""
    checkout.bare(), checkout.rebuild(), checkout.make_headers()
    tried = []
    for edit in DAYS[checkout.version]:
        apply(checkout, edit, (checkout.path / edit.path).read_text())
        tried.append(_timed(f"try: {edit.name}", checkout.draft, _bare_seconds(checkout, edit), []))
        yield tried[-1]
    yield _mean("try", tried, GOALS[checkout.version][0])


def instances(checkout, runs):
    """`try --kernel` of one instance, whose code must be that of the plain tools' library."""
    is_old = checkout.version == "0.18.1"
    skinny, attention = (SKINNY, ATTENTION) if is_old else (SKINNY_HEADER, ATTENTION_HEADER)
    constant, lines = _kernel_edits(skinny)
    helper = Edit(
        "the device helper min__", skinny, r"return min\(a, b\);", "return min(min(a, b), 2000NEWu);"
    )
    mfma16 = Edit(
        "a constant in attention's mfma16 kernel", attention, r"(?<=partition_exp_sum \+ )[^)]+", "1.NEWe-6f"
    )
    chosen = {
        constant: "LLGemm1_kernel<c10::Half, 4>",
        lines: SKINNY_INSTANCE,
        helper: SKINNY_INSTANCE,
        mfma16: MFMA16 + ("4, (MFMAType)0>" if is_old else "10, (MFMAType)0, false>"),
    }
    checkout.git("checkout", "csrc")
    checkout.bare_after_edit_of(skinny)
    tried = []
    for edit, pattern in chosen.items():
        draft = functools.partial(checkout.draft, f"--kernel={pattern}")
        before = (checkout.path / edit.path).read_text()
        apply(checkout, edit, before)
        draft()  # For the header.
        apply(checkout, edit, before)
        tried.append(_timed(f"try --kernel: {edit.name}", draft, _bare_seconds(checkout, edit), [], 10))
        yield tried[-1]
        plain = {
            (each.name, each.code) for each in device.read(checkout.bare_tree / f"{TARGET}.abi3.so").kernels
        }
        (drafted,) = draft()[1]["kernels"]
        assert drafted["before"] != drafted["after"], "the edit does not reach that instance"
        yield Limit(
            "instances that differ from the plain tools'",
            (drafted["symbol"], drafted["after"]["code"]) not in plain,
            "",
            0,
        )
    yield _mean("try --kernel", tried, 20)


def day(checkout, runs):
    """Each edit is made on top of those before it, and goes through the plain tools, `try` and `rebuild`."""
    edits, tried, rebuilt, peaks = DAYS[checkout.version], [], [], []
    for edit in edits:
        before = (checkout.path / edit.path).read_text()
        apply(checkout, edit, before)
        edited = (checkout.path / edit.path).read_text()
        with Sampler() as theirs:
            bare = _bare_seconds(checkout, edit)

        with checkout.drafts_kept_from_builds():
            # Clang and GCC make their headers in different ways.
            if edit == edits[0] or edit.path == BINDINGS:
                shutil.rmtree(checkout.cache / "headers", ignore_errors=True)
                apply(checkout, edit, before)
                yield _timed(f"first try: {edit.name}", checkout.draft, bare, peaks, FIRST_TRY_GOAL)
                print(f"`try --watch` then made headers for {checkout.make_headers():.0f} s", file=sys.stderr)
            apply(checkout, edit, before, "// So that hipify runs again for the build.\n")
            tried.append(_timed(f"try: {edit.name}", checkout.draft, bare, peaks))
        (checkout.path / edit.path).write_text(edited)
        rebuilt.append(_timed(f"rebuild: {edit.name}", checkout.rebuild, bare, peaks))
        peaks.append((theirs.peak_bytes, 0))
        yield from (tried[-1], rebuilt[-1])

    yield from map(_mean, ("try", "rebuild"), (tried, rebuilt), GOALS[checkout.version])
    yield Limit(
        "rebuild: the worst edit", min(row.ratio for row in rebuilt), "times faster", 1, at_least=True
    )
    bare_peak, peak = map(max, zip(*peaks, strict=True))
    yield Limit(f"peak memory in them, against {bare_peak / 1e9:.1f} GB", peak / bare_peak, "times", 1.5)


def _bare_seconds(checkout, edit):
    library = checkout.bare_tree / f"{TARGET}.abi3.so"
    old = library.read_bytes()
    seconds = checkout.bare_after_edit_of(edit.path)
    assert library.read_bytes() != old
    return seconds


def _mean(command, rows, goal):
    mean = geometric_mean(row.ratio for row in rows)
    return Limit(f"{command}: the geometric mean", mean, "times faster", goal, at_least=True)


def _timed(case, command, bare, peaks, goal=None):
    with Sampler() as sampled:
        seconds, report = command()
    assert report["compiled"], report["output"]
    print(report["output"].partition("\n{")[0], file=sys.stderr)
    peaks.append((0, sampled.peak_bytes))
    return Row(case, [bare], [seconds], goal, sampled.critical_path(seconds))
