"""Our readers of Ninja's log and hipify's lines, on real output, cut and garbled."""

import collections
import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from buildkit.backends.ninja import graph, hipify
from buildkit.backends.ninja.runner import line_map
from buildkit.base.errors import Failure
from buildkit.probes.reads import Reads

SAMPLES = Path(__file__).with_name("samples")
LOG = (SAMPLES / "vllm.ninja_log").read_bytes()
OUTPUT = (SAMPLES / "vllm-hipify.txt").read_text()
SKINNY = "CMakeFiles/_rocm_C.dir/csrc/rocm/skinny_gemms.hip.o"
seeded = settings(derandomize=True, database=None, deadline=None)


@st.composite
def garbled(draw, original):
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 8))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 40))] = draw(st.binary(max_size=40))
    return bytes(data)


def test_the_last_entry_for_an_output_wins():
    assert graph.parse_log(LOG)[SKINNY][:2] == (2951, 82404)
    earlier = b"".join(LOG.splitlines(keepends=True)[:-2])
    assert list(graph.logged_since(graph.parse_log(earlier), graph.parse_log(LOG))) == [
        SKINNY,
        "_rocm_C.abi3.so",
    ]


def test_a_log_cut_at_any_byte_reads_as_its_whole_lines():
    for end in range(len(LOG)):
        assert graph.parse_log(LOG[:end]) == graph.parse_log(LOG[: LOG.rfind(b"\n", 0, end) + 1])


def test_an_unknown_log_version_vouches_for_nothing(tmp_path):
    (tmp_path / ".ninja_log").write_bytes(LOG)
    assert graph.is_known_version(LOG) and graph.read_log(tmp_path)
    newer = LOG.replace(b"v7", b"v8", 1)
    (tmp_path / ".ninja_log").write_bytes(newer)
    assert not graph.is_known_version(newer) and not graph.read_log(tmp_path)


@seeded
@given(garbled(LOG))
def test_a_garbled_log_yields_only_entries_that_it_holds(data):
    with contextlib.suppress(Failure):
        for output, entry in graph.parse_log(data).items():
            assert f"\t{output}\t{entry.command_hash}\n".encode(errors="surrogateescape") in data


def test_hipifys_lines():
    lines = hipify.parse(OUTPUT)
    assert len(lines) == 10
    assert [(Path(line.source).name, Path(line.output).name) for line in lines if line.status == "ok"] == [
        ("skinny_gemms.cu", "skinny_gemms.hip")
    ]
    assert hipify.parse("/a [1]/x y.cu -> /a [1]/x y.hip [ok]") == [("/a [1]/x y.cu", "/a [1]/x y.hip", "ok")]


def test_hipifys_output_cut_at_any_byte_gives_no_wrong_line():
    whole = hipify.parse(OUTPUT)
    for end in range(len(OUTPUT)):
        lines = hipify.parse(OUTPUT[:end])
        assert lines == whole[: len(lines)]


@seeded
@given(garbled(OUTPUT.encode()))
def test_garbled_hipify_output_yields_only_lines_that_it_holds(data):
    text = data.decode(errors="surrogateescape")
    for line in hipify.parse(text):
        assert f"{line.source} -> {line.output} [{line.status}]" in text


def test_endless_lines_yield_nothing():
    assert hipify.parse("/a -> " * 2_000_000) == []
    assert graph.parse_log(b"# ninja log v7\n" + b"1\t" * 5_000_000) == {}


def test_generated_lines_lead_back_past_what_hipify_adds_and_rewrites():
    original = "#include <cuda.h>\nint a;\nk<<<1,\n  2>>>(a);\nint b;\n"
    generated = (
        '// made\n#include "hip/hip_runtime.h"\n#include <hip/x.h>\nint a;\nlaunch(k, 1, 2, a);\nint b;\n'
    )
    assert line_map(original, generated)[2:6] == [1, 2, 4, 5]


def test_a_thread_of_a_build_script_is_watched_while_another_is_hidden():
    reads = Reads.__new__(Reads)
    reads._hidden = collections.Counter()
    with reads.hidden(), ThreadPoolExecutor() as pool:
        assert pool.submit(reads.counts).result() and not reads.counts()
