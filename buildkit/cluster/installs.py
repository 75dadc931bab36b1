"""Has the cluster's nodes follow this environment: all of them stage a build, and only then does any commit.

This machine commits first. A node that shares its files then finds them installed, and changes nothing.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from buildkit.base.errors import Failure
from buildkit.base.units import plural
from buildkit.cluster.link import ALONE, Unreachable
from buildkit.cluster.messages import Answer, Commit, Look, Problem, Question, Restore, Setup, Stage, Step
from buildkit.model.project import Surroundings
from buildkit.model.record import Record
from buildkit.project.config import as_text
from buildkit.session import Session

# A step that imports torch, from a slow disk; and one that does not.
_SLOW_S, _QUICK_S = 900, 180
_AGAIN = "The same command finishes the job once every node is well."


class NodeReport(Struct, frozen=True):
    name: str
    # The build that it has installed whole, if that is known; and in words what it holds.
    build: int | None
    holds: str
    problem: str | None


def ask(
    session: Session,
    step: Step,
    record: Record | None,
    *,
    nodes: Collection[str] | None = None,
    files: Mapping[str, Path] = {},
) -> dict[str, Answer]:
    """The nodes' answers, if there is a cluster. A node without the package cannot run it, and is left out."""
    if not session.cluster:
        return {}
    project, config = session.project, session.project.config
    settings: dict[str, object] = {
        "sdk_root": config.sdk_root,
        "env": {name: as_text(value, true="1", false="0") for name, value in config.env.items()},
        "ops": config.ops,
        "check": msgspec.to_builtins(config.check),
        "service": {"directory": config.service.directory},
    }
    made_for = Surroundings.of(project)
    setup = Setup(session.store.id, project.package, project.preset_name, project.preset, settings, made_for)
    seconds = _QUICK_S if isinstance(step, Look | Commit | Restore) else _SLOW_S
    answers = session.cluster.ask(Question(setup, step, record), seconds=seconds, nodes=nodes, files=files)
    for name, answer in answers.items():
        if answer.problem and answer.has_no_package:
            session.events.warn(f"node {name} is left out: {answer.problem.message}")
    return {name: answer for name, answer in answers.items() if not answer.has_no_package}


def hold(session: Session, record: Record) -> bool:
    return all(answer.has_record for answer in ask(session, Look(), record).values())


def report(session: Session) -> list[NodeReport]:
    """What each node holds after a command's work is done, when it is too late to fail."""
    with contextlib.suppress(Unreachable):
        return reports(ask(session, Look(), None))
    return []


@contextlib.contextmanager
def installing(session: Session, record: Record, *, overwrite: bool) -> Iterator[None]:
    """Stages the build on every node, lets the block install it here, and then commits it there."""
    build = f"build {record.id}"
    try:
        known = ask(session, Look(), record)
    except Unreachable as error:
        message = f"{build} is stored, and was installed nowhere: {error.message}"
        raise Unreachable(error.kind, message, error.hint, build=record.id) from None
    if behind := _behind(known):
        if record.editable and not record.baseline:
            warning = "with no baseline, edits of Python files are not known, and reach no other node"
            session.events.warn(warning)
        lacking = {sha256 for name in behind for sha256 in known[name].lacks}
        stored = {sha256: session.store.objects.path(sha256) for sha256 in lacking}
        files = {sha256: path for sha256, path in stored.items() if path.exists()}
        _update(known, ask(session, Stage(overwrite), record, nodes=behind, files=files))
    _require_well(session, known, f"{build} was installed nowhere")
    yield
    if session.cluster:
        _commit(session, Commit(overwrite), record, known, behind, build)
        # Also one that has joined meanwhile, and one whose files another has since changed.
        with contextlib.suppress(Unreachable):
            _update(known, ask(session, Look(), record) if _are_well(known) else {})
        for name in _behind(known):
            known[name] = replace(known[name], problem=Problem("node", "it lacks the build", ""))
        _require_well(session, known, f"{build} is not on every node")
        session.events.say("cluster", f"{build} is on {plural(len(known), 'node')}: {', '.join(known)}")


@contextlib.contextmanager
def restoring(session: Session) -> Iterator[None]:
    """Restores every node, after the block has restored this environment."""
    known = ask(session, Look(), None)
    _require_well(session, known, "nothing was restored")
    yield
    _commit(session, Restore(), None, known, list(known), "the files from before buildkit")
    _require_well(session, known, "not every node was restored")


def _commit(
    session: Session, step: Step, record: Record | None, known: dict[str, Answer], nodes: list[str], new: str
) -> None:
    """Has the nodes take a step that installs: one at a time, as nodes may share a disk that has no locks."""
    for name in nodes:
        try:
            answers = ask(session, step, record, nodes=[name])
        except Unreachable as error:
            answers = {name: Answer(Problem("lost", error.message, error.hint))}
        for answer in answers.values():
            if answer.problem and answer.problem.kind == "lost":
                answer = replace(answer, holds=f"{known[name].holds} or {new}")
            elif answer.changed:
                text = f"{name}: changed {plural(len(answer.changed), 'file')}"
                session.events.say("node", text, node=name)
            known[name] = answer


def _update(known: dict[str, Answer], answers: dict[str, Answer]) -> None:
    """Notes the answers to a step that installs nothing: a node that does not answer holds what it held."""
    for name, answer in answers.items():
        is_silent = answer.problem and name in known
        known[name] = replace(known[name], problem=answer.problem) if is_silent else answer


def _behind(known: Mapping[str, Answer]) -> list[str]:
    return [name for name, answer in known.items() if not (answer.has_record or answer.problem)]


def _are_well(known: Mapping[str, Answer]) -> bool:
    return not any(answer.problem for answer in known.values())


def _require_well(session: Session, known: Mapping[str, Answer], outcome: str) -> None:
    if _are_well(known):
        return
    session.site.reload()
    pin, listed = session.site.pin, reports(known)
    lines = [f"this machine holds {f'build {pin.build}' if pin else 'the files from before buildkit'}"]
    for each in listed:
        failure = f", and failed: {each.problem}" if each.problem else ""
        lines.append(f"node {each.name} holds {each.holds}{failure}")
    hints = dict.fromkeys(answer.problem.hint for answer in known.values() if answer.problem)
    hint = " ".join(filter(None, [*hints, _AGAIN, ALONE]))
    raise Failure("node", "\n  ".join([f"{outcome}:", *lines]), hint, nodes=listed)


def reports(answers: Mapping[str, Answer]) -> list[NodeReport]:
    problems = {name: answer.problem.message for name, answer in answers.items() if answer.problem}
    return [NodeReport(name, each.build, each.holds, problems.get(name)) for name, each in answers.items()]
