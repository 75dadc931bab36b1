"""What a gate or a check of `doctor` found, and what a gated run leaves with its build."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

from buildkit.base.secrets import redact

Status = Literal["pass", "fail", "unproven"]
NAMES = ("source", "compile", "install", "ops", "process", "dispatch", "results")


class Finding(NamedTuple):
    status: Status
    text: str
    fix: str = ""

    @classmethod
    def that(cls, holds: bool, text: str) -> "Finding":
        return cls("pass" if holds else "fail", text)

    @property
    def passed(self) -> bool:
        return self.status == "pass"


class Gate(Struct, frozen=True):
    number: int
    name: str
    status: Status
    evidence: list[str]
    hint: str = ""


class Run(Struct, frozen=True):
    """One `buildkit run`. `metrics` is empty unless `ok`: a run that failed a gate gives no figure."""

    build: int
    started: float
    service: str
    workload: str
    ok: bool
    gates: list[Gate]
    metrics: dict[str, float]
    # What went wrong outside the gates, such as a service that never got ready.
    error: str | None = None


def conclude(number: int, findings: Iterable[Finding]) -> Gate:
    """Makes a gate that is as good as its worst finding; with none, it is unproven."""
    order: list[Status] = ["fail", "unproven", "pass"]
    found = sorted(findings, key=lambda finding: order.index(finding.status))
    status = found[0].status if found else "unproven"
    fixes = dict.fromkeys(finding.fix for finding in found if finding.status == status and finding.fix)
    evidence = [redact(finding.text) for finding in found]
    return Gate(number, NAMES[number - 1], status, evidence, " ".join(fixes))


NOT_LOADED = Finding(
    "unproven",
    "no process has the extension loaded",
    "Start the service and name it with --pid or --port, or pass --idle.",
)


class Check(Struct, frozen=True):
    """What `doctor` found."""

    name: str
    # An error will stop a rebuild or the service; a warning costs time or certainty.
    status: Literal["ok", "warning", "error"]
    message: str
    fix: str = ""
