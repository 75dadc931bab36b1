"""Has each node of the cluster judge gates 3 to 5, and puts its findings beside this machine's."""

from collections.abc import Iterable, Iterator

from buildkit.builds import nodes
from buildkit.cluster.link import Unreachable
from buildkit.cluster.messages import Answer, JudgeFiles, JudgeProcesses
from buildkit.model.gate import NOBODY, Finding
from buildkit.model.record import Record
from buildkit.session import Session
from buildkit.verify import spanning
from buildkit.verify.spanning import Span


class Verdicts:
    """With no cluster, there are none."""

    def __init__(self, session: Session, record: Record, step: JudgeFiles | JudgeProcesses) -> None:
        self._has_cluster, self._place = bool(session.cluster), spanning.place(session.project)
        self._answers: dict[str, Answer] = {}
        self._unreachable: list[Finding] = []
        try:
            self._answers = nodes.ask(session, step, record)
        except Unreachable as error:
            self._unreachable.append(Finding("unproven", error.message, error.hint))

    def findings(self, gate: int) -> Iterator[Finding]:
        yield from self._unreachable
        for name, answer in self._answers.items():
            if problem := answer.problem:
                yield Finding("unproven", f"node {name} was not judged: {problem.message}", problem.hint)
            for finding in answer.findings.get(gate, []):
                yield finding._replace(text=f"node {name}: {finding.text}")

    def with_processes_here(self, here: Iterable[Finding]) -> list[Finding]:
        """Gate 5. This machine is usually one of the nodes, and its processes are then named once."""
        own = (answer for answer in self._answers.values() if answer.place == self._place)
        said = {finding for answer in own for finding in answer.findings[5]}
        there = list(self.findings(5))
        return [each for each in here if each not in said and not (there and each == NOBODY)] + there

    def doubt(self, span: Span) -> Finding | None:
        """Whether the nodes that were judged may not be all that this process works with."""
        if not self._has_cluster:
            return span.unseen()
        answers, fix = (
            self._answers.values(),
            "Have ray under [cluster] name a cluster with all of the service's nodes.",
        )
        sessions = {answer.ray_session for answer in answers} - {""}
        if span.ray_session and sessions and span.ray_session not in sessions:
            return Finding(
                "unproven", f"{span.process} is part of another Ray cluster than the one judged", fix
            )
        seen = {self._place, *(answer.place for answer in answers if answer.findings.get(5))}
        if len(seen) < span.machines:
            return Finding(
                "unproven", f"{span.process} {span.sign}, but only {len(seen)} was seen to run it", fix
            )
        return None
