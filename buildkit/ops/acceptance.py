"""The gates on the machine itself: its devices, and its core operators."""

from collections.abc import Collection, Sequence
from typing import Literal

import msgspec

from buildkit.base.errors import some
from buildkit.base.units import plural
from buildkit.model.gate import Finding
from buildkit.ops.causes import CompileReport
from buildkit.ops.coverage import Coverage
from buildkit.ops.observations import Machine
from buildkit.ops.plan import Devices

# Drivers keep some memory for themselves.
_USABLE_MEMORY = 0.95


class AcceptanceGate(msgspec.Struct, frozen=True):
    """`evidence` is all that was checked; `failures` is the part of it that failed."""

    gate: str
    name: str
    status: Literal["pass", "fail", "not run"]
    evidence: list[str] = []
    failures: list[str] = []


class Acceptance(msgspec.Struct):
    """`accepted` needs all four gates."""

    accepted: bool = False
    gates: list[AcceptanceGate] = []
    compile: CompileReport | None = None
    coverage: Coverage | None = None


def conclude(gate: str, name: str, findings: Sequence[Finding]) -> AcceptanceGate:
    failures = [finding.text for finding in findings if not finding.passed]
    return AcceptanceGate(
        gate, name, "fail" if failures else "pass", [finding.text for finding in findings], failures
    )


def devices(order: Devices, machine: Machine) -> list[Finding]:
    cards = machine.cards
    names = some(dict.fromkeys(card.name for card in cards))
    findings = [
        Finding.that(len(cards) == order.count, f"{len(cards)} found, {order.count} ordered"),
        Finding.that(
            all(_is_model(card.name, order.name) for card in cards), f"{names} found, {order.name} ordered"
        ),
    ]
    if order.memory_gb:
        least = min((card.memory for card in cards), default=0) / 1e9
        enough = least >= order.memory_gb * _USABLE_MEMORY
        findings.append(
            Finding.that(enough, f"{least:.1f} GB on the smallest, {order.memory_gb:g} GB ordered")
        )
    return findings


def _is_model(name: str, ordered: str) -> bool:
    """Whole words, so that an A100 does not pass for an A10, nor a Z100L for a Z100."""
    words = [
        " ".join("".join(c if c.isalnum() else " " for c in text.lower()).split()) for text in (name, ordered)
    ]
    return f" {words[1]} " in f" {words[0]} "


def compiled(core: Collection[str], report: CompileReport) -> list[Finding]:
    built = [op for op in report.ops if op.name in core]
    blocked = [
        Finding("fail", f"{op.name} does not compile: {op.reason}") for op in built if op.status != "compiled"
    ]
    targets = ", ".join(target.name for target in report.targets)
    # A library that does not link takes its other operators with it.
    broken = sorted(
        {op.target for op in built} & {target.name for target in report.targets if not target.built}
    )
    if broken and not blocked:
        return [Finding("fail", f"{some(broken)} holds core operators and does not build: see `ops compile`")]
    return blocked or [Finding("pass", f"{targets}: {plural(len(built), 'core operator')}, all compiled")]


def operators(report: Coverage, required: Collection[str]) -> list[Finding]:
    """One that could not be run fails only if it is `required`: platforms differ in what they have."""
    findings = [
        Finding("fail", f"{row.name} is red: {row.reason}") for row in report.ops if row.colour == "red"
    ]
    counts = [sum(row.colour == colour for row in report.ops) for colour in ("green", "yellow", "red")]
    findings.append(
        Finding.that(bool(report.ops), "core operators: {} green, {} yellow, {} red".format(*counts))
    )
    for reason in dict.fromkeys(skipped.reason for skipped in report.not_run):
        names = [skipped.name for skipped in report.not_run if skipped.reason == reason]
        findings.append(Finding.that(not set(names) & set(required), f"not run, as {reason}: {some(names)}"))
    return findings
