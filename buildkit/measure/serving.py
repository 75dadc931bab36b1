"""Gate 7: the results of `vllm bench serve`, which exits 0 even when every request fails."""

import math
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from buildkit.base.errors import UsageError, some
from buildkit.base.units import plural
from buildkit.measure import evidence, figures
from buildkit.model.config import ResultsConfig
from buildkit.model.gate import Finding

_LIMIT = 256_000_000
_HINT = "Give the file that `vllm bench serve --save-result` wrote."
_METRIC = re.compile(r"(request|output|total_token)_throughput|(mean|median|p[\d.]+)_\w+_ms")


class _Result(msgspec.Struct):
    completed: int
    date: str | None = None
    duration: float = 0
    num_prompts: int | None = None
    failed: int | None = None
    total_output_tokens: int | None = None
    generated_texts: list[str] | None = None
    errors: list[str] = []


def read_results(path: Path) -> list[dict[str, Any]]:
    """Every result in the file, with all its keys: `--append-result` adds one after another."""
    with evidence.opened(path) as stream:
        content = stream.read(_LIMIT + 1)
    if len(content) > _LIMIT:
        raise UsageError("limit", f"{path} is over the limit of 256 MB for results", _HINT)
    found = []
    try:
        for result in figures.json_values(content.decode(errors="replace").strip()):
            msgspec.convert(result, _Result)
            found.append(result)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise UsageError("results", f"{path} is no benchmark result: {error}", _HINT) from None
    return found


def metrics(result: Mapping[str, Any]) -> dict[str, float]:
    """The throughputs and latencies in a result."""
    numbers = {key: value for key, value in result.items() if _METRIC.fullmatch(key)}
    return {key: float(n) for key, n in numbers.items() if isinstance(n, int | float) and math.isfinite(n)}


def judge(path: Path, agreed: ResultsConfig, installed_at: float) -> list[Finding]:
    written = path.stat().st_mtime
    results = [msgspec.convert(result, _Result) for result in read_results(path)]
    fresh = [result for result in results if _started(result, written) >= installed_at]
    if not fresh:
        return [evidence.too_old(path, _started(results[-1], written), installed_at)]
    findings = []
    for number, result in enumerate(fresh, len(results) - len(fresh) + 1):
        where = f"{path}, result {number}" if len(results) > 1 else str(path)
        first, *others = _counts(result, agreed)
        findings += [first._replace(text=f"{where}: {first.text}"), *others]
        if agreed.reference:
            findings.append(_output(result.generated_texts, Path(agreed.reference)))
    if old := len(results) - len(fresh):
        findings.append(Finding("pass", f"{plural(old, 'older result')} left out"))
    return findings


def _started(result: _Result, written: float) -> float:
    """When the run began. Its date is local time, taken at the end and rounded down; a copy keeps it."""
    try:
        ended = time.mktime(time.strptime(result.date or "", "%Y%m%d-%H%M%S")) + 1
    except (ValueError, OverflowError):
        return written
    return min(written, ended - (result.duration if 0 <= result.duration < 1e8 else 0))


def _counts(result: _Result, agreed: ResultsConfig) -> Iterator[Finding]:
    # Pooling runs state no failures, and an interrupted run does not count what it never sent.
    failed = max(result.failed or 0, (result.num_prompts or 0) - result.completed)
    errors = Counter(error.strip().splitlines()[-1][:200] for error in result.errors if error.strip())
    causes = f" ({some((f'{error} ×{count}' for error, count in errors.most_common()), 3)})" if errors else ""
    text = f"{result.completed} completed, {failed} failed{causes}"
    if failed > agreed.max_failed or result.completed <= 0:
        allowed = f"; {agreed.max_failed} may fail" if agreed.max_failed else ""
        yield Finding("fail", text + allowed, "Look in the service's log for the cause.")
    elif agreed.completed not in (None, result.completed):
        fix = "Send the agreed number of requests."
        yield Finding("fail", f"{text}; {agreed.completed} were agreed", fix)
    else:
        yield Finding("pass", text)
    tokens = result.total_output_tokens
    if agreed.output_tokens is None:
        if tokens is not None:
            yield Finding("pass", f"{tokens} output tokens; set [results] output_tokens to catch cut streams")
    elif tokens == agreed.output_tokens:
        yield Finding("pass", f"{tokens} output tokens, as agreed")
    else:
        fix = (
            "A stream that was cut short counts as completed. Pass --ignore-eos, and check the service's log."
        )
        yield Finding("fail", f"{tokens or 'no'} output tokens; {agreed.output_tokens} were agreed", fix)


def _output(texts: list[str] | None, reference: Path) -> Finding:
    expected = msgspec.convert(read_results(reference)[-1], _Result).generated_texts
    if expected is None or texts is None:
        text = f"{'the result' if texts is None else reference} holds no generated text to compare"
        return Finding("fail", text, "Benchmark with --save-detailed.")
    if len(texts) != len(expected):
        text = f"{len(texts)} outputs, but {len(expected)} in {reference}"
        return Finding("fail", text, "Send the same requests.")
    if wrong := [index for index, text in enumerate(texts) if text != expected[index]]:
        first = f"request {wrong[0] + 1} gave {texts[wrong[0]][:80]!r} for {expected[wrong[0]][:80]!r}"
        fix = "Check the kernel's numbers, and that both runs used one seed and --temperature 0."
        return Finding("fail", f"{len(wrong)} of {len(texts)} outputs differ from {reference}: {first}", fix)
    return Finding("pass", f"all {len(texts)} outputs equal those in {reference}")
