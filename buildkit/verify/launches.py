"""Gate 6 from traces: the wanted kernels were launched, by calls of the expected shape."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from buildkit.base.errors import some
from buildkit.base.units import plural
from buildkit.binary.names import demangle, family, signature
from buildkit.measure import evidence, trace
from buildkit.measure.trace import Call, Summary
from buildkit.model.gate import Finding

KEYS = ("shape", "dtype", "op")
# torch's names, and those that the profiler takes from C++.
_DTYPES = {
    "float16": "half",
    "float32": "float",
    "float64": "double",
    "int8": "signedchar",
    "uint8": "unsignedchar",
    "int16": "shortint",
    "int32": "int",
    "int64": "longint",
}
OTHER_SHAPE = "Send a request of a shape that the kernel takes, or correct the condition that selects it."
_EAGER = "With vLLM, --enforce-eager keeps custom ops from being compiled away or replayed in graphs."
_Counts = Mapping[Call, int] | Mapping[Call | None, int]


class Wanted(NamedTuple):
    """The kernels to look for: each of `names`, or with none, any of `changed`, which are mangled."""

    names: Sequence[str]
    changed: Sequence[str]
    # The extension's ops: a call of one that launched no wanted kernel is a fallback.
    ops: Sequence[str]
    # With no device code, an op is its own kernel.
    on_cpu: bool
    expect: Mapping[str, str]


def judge(paths: Sequence[Path], wanted: Wanted, installed_at: float) -> list[Finding]:
    """Judges traces as one. A folder stands for those in it that are newer than the install."""
    files = []
    for path in paths:
        inside = sorted([*path.rglob("*.json"), *path.rglob("*.json.gz")]) if path.is_dir() else [path]
        if not inside:
            return [Finding("fail", f"{path} holds no trace", "Profile the workload, as with `--profile`.")]
        files += [file for file in inside if file.stat().st_mtime >= installed_at] or inside[-1:]

    exact = {*wanted.changed, *map(_plain, demangle(wanted.changed))}

    def is_wanted(name: str) -> bool:
        return any(_is_named(name, each) for each in wanted.names) if wanted.names else _plain(name) in exact

    total = Summary(Counter(), Counter(), Counter(), Counter())
    for file in files:
        written = file.stat().st_mtime
        if written < installed_at:
            return [evidence.too_old(file, written, installed_at)]
        started = trace.add_to(total, file, is_wanted)
        if started and started < installed_at:
            return [evidence.too_old(file, started, installed_at)]
    if not total.calls and not total.kernels:
        fix = "vLLM also writes an async_llm trace, which never has any: give the worker's, or their folder."
        return [Finding("fail", f"{some(map(str, files))} holds no ops and no kernels", fix)]
    return list(_judge_ops(total, wanted) if wanted.on_cpu else _judge_kernels(total, wanted))


def _judge_ops(total: Summary, wanted: Wanted) -> Iterator[Finding]:
    if not wanted.names and not wanted.ops:
        yield Finding("unproven", "no op is named to look for", "Name it with --kernel, or under [ops].")
    for name in wanted.names or wanted.ops:
        if calls := {call: count for call, count in total.calls.items() if _is_named(call.op, name)}:
            yield _by_expectation(f"{name} was called", calls, wanted.expect)
        else:
            yield Finding("fail", f"{name} was never called", f"Name the edited op with --kernel. {_EAGER}")


def _judge_kernels(total: Summary, wanted: Wanted) -> Iterator[Finding]:
    if not total.kernels:
        fix = "Profile with the device's activity on (ProfilerActivity.CUDA)."
        yield Finding("unproven", "the trace records no kernel of any kind", fix)
        return
    if not wanted.names and not wanted.changed:
        yield Finding("unproven", "this build changed no kernel that can be named", "Name one with --kernel.")
        return
    makers = {call.op for call in total.selected}
    fallbacks = Counter({call: n for call, n in total.calls.items() if call.op in (makers or wanted.ops)})
    fallbacks -= total.selected
    for name in wanted.names or [""]:
        launched = {key: n for key, n in total.launches.items() if not name or _is_named(key[0], name)}
        if not launched:
            yield Finding("fail", _never_launched(name, total, wanted), f"{OTHER_SHAPE} {_EAGER}")
            continue
        by_call: Counter[Call | None] = Counter()
        for (_, call), count in launched.items():
            by_call[call] += count
        meeting = {kernel for kernel, call in launched if call and _meets(call, wanted.expect)}
        names = demangle(sorted(meeting if wanted.expect and meeting else {kernel for kernel, _ in launched}))
        finding = _by_expectation(f"{some(map(signature, names), 3)} was launched", by_call, wanted.expect)
        # Launches without shapes leave it open, unless that shape was seen to take another path.
        if finding.status == "unproven" and any(_meets(call, wanted.expect) for call in fallbacks):
            finding = finding._replace(status="fail", fix=OTHER_SHAPE)
        yield finding
    if makers or wanted.ops:
        shown = f": {_listed(fallbacks)}" if fallbacks else ""
        yield Finding("pass", plural(fallbacks.total(), "fallback") + shown)


def _never_launched(name: str, total: Summary, wanted: Wanted) -> str:
    if name:
        return f"{name} was never launched, among {plural(total.kernels.total(), 'kernel')} in the trace"
    families = {family(each) for each in demangle(wanted.changed)}
    text = f"no kernel that this build changed was launched: {some(sorted(families))}"
    kin = [signature(each) for each in demangle(total.kernels) if family(each) in families]
    return text + (f"; only the unchanged {some(kin, 3)}" if kin else "")


def _by_expectation(what: str, calls: _Counts, expect: Mapping[str, str]) -> Finding:
    meeting = {call: count for call, count in calls.items() if not expect or (call and _meets(call, expect))}
    if meeting:
        return Finding("pass", f"{what} {plural(sum(meeting.values()), 'time')}: {_listed(meeting)}")
    asked = " ".join(f"{key}={value}" for key, value in expect.items())
    text = f"{what}, but not seen with {asked}: {_listed(calls)}"
    if any(call is None or call.tensors is None for call in calls):
        return Finding("unproven", text, f"Profile with record_shapes=True. {_EAGER}")
    return Finding("fail", text, OTHER_SHAPE)


def _meets(call: Call, expect: Mapping[str, str]) -> bool:
    """Whether a call is as expected. The shape and the dtype must be those of one and the same tensor."""
    if "op" in expect and not _is_named(call.op, expect["op"]):
        return False
    shape, dtype = expect.get("shape"), expect.get("dtype")
    return not (shape or dtype) or any(
        (not shape or evidence.shape(dims) == evidence.shape(shape))
        and (not dtype or _dtype(kind) == _dtype(dtype))
        for kind, dims in call.tensors or ()
    )


def _dtype(name: str) -> str:
    plain = evidence.normal(name).removeprefix("c10::")
    return _DTYPES.get(plain, plain)


def _listed(calls: _Counts) -> str:
    ranked = sorted(calls.items(), key=lambda item: -item[1])
    return some((f"{call or 'a graph replay or direct launch'} ×{count}" for call, count in ranked), 4)


def _plain(name: str) -> str:
    """A name without spaces, and without the descriptor's suffix that ROCm's profiler may append."""
    return re.sub(r"\[clone\.kd\]$|\.kd$", "", name.replace(" ", ""))


def _is_named(name: str, wanted: str) -> bool:
    """Whether it is that whole name, with or without its namespace, template arguments and parameters."""
    # ROCm's profiler leaves names mangled that it cannot read.
    plain = demangle([_plain(name)])[0] if name.startswith("_Z") and "<" in wanted else name
    forms = (_plain(form) for form in (name, signature(plain), family(plain)))
    return any(f"::{form}".endswith(f"::{_plain(wanted)}") for form in forms)
