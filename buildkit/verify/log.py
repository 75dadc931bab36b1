"""Gate 6 from a log: the marker lines that the edited dispatch code prints."""

import functools
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from buildkit.base.errors import some
from buildkit.base.units import plural
from buildkit.measure import evidence
from buildkit.model.gate import Finding
from buildkit.verify.launches import OTHER_SHAPE

_MOST_KINDS = 1000
# `12-25 13:04:59`, as vLLM stamps its lines. It starts with a literal, which is many times faster to find.
_STAMP = re.compile(rb":(?<=\d\d-\d\d[ T]\d\d:)\d\d:\d\d")
_FIELD = re.compile(r"""(\w+)=((?:\((?:[^()]|\([^()]*\))*\)|\[[^\]]*\]|"[^"]*"|'[^']*'|[^\s,])+)""")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class _Tally:
    """Marker lines by whether they meet the expectation, with the most common kinds as examples."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._kinds: Counter[tuple[str, str]] = Counter()

    def add(self, group: str, text: str) -> None:
        self.counts[group] += 1
        if len(self._kinds) < _MOST_KINDS or (group, text) in self._kinds or self.counts[group] == 1:
            self._kinds[group, text] += 1

    def examples(self, group: str) -> str:
        kinds = self._kinds.most_common()
        return some((f"{text} ×{count}" for (kind, text), count in kinds if kind == group), 3)


def judge(path: Path, marker: str, expect: Mapping[str, str], since: float, switch: str) -> list[Finding]:
    """Judges a log's marker lines from `since` on. `switch` is the setting that makes the service print them."""
    written = path.stat().st_mtime
    if written < since:
        return [evidence.too_old(path, written, since)]
    wanted = {"selected": "True", **expect}

    @functools.lru_cache(maxsize=_MOST_KINDS)
    def classify(line: bytes) -> tuple[str, str]:
        text = _COLOUR.sub("", line.decode(errors="replace")).strip()
        found = dict(_FIELD.findall(text))
        if all(key in found and _equal(key, found[key], value) for key, value in wanted.items()):
            return "match", text
        return "fallback" if evidence.normal(found.get("selected", "")) in ("false", "0") else "other", text

    tally, old = _Tally(), 0
    with evidence.opened(path) as stream:
        for line in _marker_lines(stream, marker, since):
            if line is None:
                tally, old = _Tally(), old + tally.counts.total()
            else:
                tally.add(*classify(line))
    asked = " ".join(f"{key}={value}" for key, value in wanted.items())
    if matches := tally.counts["match"]:
        text = f"{path}: {plural(matches, 'line')} with {asked}: {tally.examples('match')}"
        findings = [Finding("pass", text)]
    elif tally.counts:
        findings = [Finding("fail", f"{path}: no {marker} line has {asked}", OTHER_SHAPE)]
        if tally.counts["other"]:
            findings.append(Finding("pass", f"other lines: {tally.examples('other')}"))
    elif old:
        text = f"{path}: its {marker} lines are older than the install, so they prove nothing"
        return [Finding("fail", text, "Restart the service and run the workload again.")]
    else:
        fix = f"Print it where the kernel is chosen, and start the service with {switch}; or use --trace."
        return [Finding("fail", f"{path} has no {marker} line", fix)]
    fallbacks = tally.counts["fallback"]
    examples = f": {tally.examples('fallback')}" if fallbacks else ""
    findings.append(Finding("pass", plural(fallbacks, "fallback") + examples))
    if old:
        findings.append(Finding("pass", f"{plural(old, 'line')} older than the install left out"))
    return findings


def has_marker(path: Path, marker: str) -> bool:
    with evidence.opened(path) as stream:
        return any(marker.encode() in block for block in evidence.blocks(stream))


def _equal(key: str, found: str, wanted: str) -> bool:
    normal = evidence.shape if key == "shape" else evidence.normal
    if key == "selected":
        found = {"1": "true", "0": "false"}.get(found, found)
    return normal(found) == normal(wanted)


def _marker_lines(stream: IO[bytes], marker: str, installed_at: float) -> Iterator[bytes | None]:
    """What follows the marker on each line. None says that all lines so far are older than the install.

    A log may be appended to across restarts. Lines are old up to the first stamp that is not.
    """
    # Without a `=` the marker is only mentioned, as in the name of the variable that switches it on.
    pattern = re.compile(re.escape(marker.encode()) + rb"\b(?![=_])[:\s]?([^\n=]{0,200}=[^\n]{0,2000})")
    span = installed_at, time.time() + 86400
    first, last = (time.strftime("%m-%d %H:%M:%S", time.localtime(at)).encode() for at in span)
    state = "unstamped"
    for block in evidence.blocks(stream):
        split = 0
        if state != "fresh":
            split = len(block)
            for stamp in _STAMP.finditer(block):
                text = block[stamp.start() - 8 : stamp.end()].replace(b"T", b" ")
                # Stamps have no year, so the span since the install may wrap.
                if first <= text <= last if first <= last else not last < text < first:
                    split = block.rfind(b"\n", 0, stamp.start()) + 1
                    break
                state = "old"
            yield from (match[1] for match in pattern.finditer(block, 0, split))
            if state == "old":
                yield None
            state = "fresh" if split < len(block) else state
        yield from (match[1] for match in pattern.finditer(block, split))
