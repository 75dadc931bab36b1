"""A tuner's day of edits, with default settings, against bare CMake with ccache."""

import random
import re
import sys
from statistics import geometric_mean
from typing import NamedTuple

from checkout import ATTENTION, ATTENTION_HEADER, CONSTANTS, SKINNY, SKINNY_HEADER, TARGET
from sampler import Sampler
from table import Limit, Row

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


def apply(checkout, edit):
    path = checkout.path / edit.path
    text, count = re.subn(
        edit.old, edit.new.replace("NEW", str(random.randint(10**5, 10**6 - 1))), path.read_text(), count=1
    )
    assert count == 1, edit.name
    path.write_text(text)


def day(checkout, runs):
    """Each edit is made once, on top of those before it, and both sides build it."""
    ratios, ceilings, peaks = [], [], []
    for edit in DAYS[checkout.version]:
        apply(checkout, edit)
        library = checkout.bare_tree / f"{TARGET}.abi3.so"
        before = library.read_bytes()
        with Sampler() as theirs:
            bare = checkout.bare_after_edit_of(edit.path)
        assert library.read_bytes() != before
        with Sampler() as sampled:
            seconds, report = checkout.rebuild()
        assert report["compiled"] and report["linked"], report["output"]
        print(report["output"].partition("\n{")[0], file=sys.stderr)
        ratios.append(bare / seconds)
        ceilings.append(bare / sampled.compiling_seconds)
        peaks.append((theirs.peak_bytes, sampled.peak_bytes))
        floor = sampled.generating_seconds / checkout.jobs
        yield Row(edit.name, [bare], [seconds], None, floor, sampled.compiling_seconds)
    yield Limit("the geometric mean of these edits", geometric_mean(ratios), "times faster", 8, at_least=True)
    yield Limit(
        "the same if only the compilers took time", geometric_mean(ceilings), "times faster", 8, at_least=True
    )
    yield Limit("the worst of them", min(ratios), "times faster", 2, at_least=True)
    bare_peak, peak = map(max, zip(*peaks, strict=True))
    yield Limit(f"peak memory in them, against {bare_peak / 1e9:.1f} GB", peak / bare_peak, "times", 1.5)
