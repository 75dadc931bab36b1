"""Answers each line of JSON on standard input with one on standard output, until that input ends."""

import json
import os
import sys
import time
from pathlib import Path

import msgspec

from buildkit.base.errors import BuildkitError, from_os_error, some
from buildkit.base.events import Events
from buildkit.cluster import gates, messages
from buildkit.cluster.messages import Answer, JudgeFiles, JudgeProcesses, Problem, Question
from buildkit.cluster.node import install
from buildkit.install.processes import Process
from buildkit.model.gate import Finding
from buildkit.model.record import Record
from buildkit.session import Session, exclusive
from buildkit.verify import installed, service


def main(folder: str, python: str) -> None:
    """Serves from `folder`, which also gets a question's files. `python` runs the node's workers."""
    # The settings are those of the checkout's machine. Only where the work dir lies is a node's own affair.
    for name in [name for name in os.environ if name.startswith("BUILDKIT_") and name != "BUILDKIT_WORK_DIR"]:
        del os.environ[name]
    for line in sys.stdin:
        answer = _answer(msgspec.convert(json.loads(line), Question), python, Path(folder))
        print(json.dumps(msgspec.to_builtins(answer, str_keys=True)), flush=True)


def _answer(question: Question, python: str, given: Path) -> Answer:
    events, session, answer = Events(), None, Answer()
    try:
        request = install.mirror_request(question.setup, python)
        session = Session.open(request, events, need_toolchain=False)
        if isinstance(question.step, messages.Stage | messages.Commit | messages.Restore):
            with exclusive(request, events, need_toolchain=False) as session:
                answer = _take_step(session, question, given)
        else:
            answer = _take_step(session, question, given)
    except (BuildkitError, OSError) as error:
        known = from_os_error(error) if isinstance(error, OSError) else error
        answer = Answer(Problem(known.kind, known.message, known.hint))
    if session:
        answer = install.with_holdings(answer, session, question.record)
    return msgspec.structs.replace(answer, warnings=events.texts("warning"))


def _take_step(session: Session, question: Question, given: Path) -> Answer:
    match question.step, question.record:
        case messages.Stage(overwrite), record if record:
            install.stage(session, record, question.setup.made_for, given, overwrite=overwrite)
            return Answer()
        case messages.Commit(overwrite), record if record:
            return Answer(changed=install.commit(session, record, overwrite=overwrite))
        case messages.Restore(), _:
            return Answer(changed=install.restore(session))
        case JudgeFiles() as step, record if record:
            return Answer(findings=_judge_files(session, record, step))
        case JudgeProcesses() as step, record if record:
            actor = Process(os.getppid())
            found, place = _judge_processes(session, record, step, actor), gates.place(session.project)
            return Answer(findings={5: found}, place=place, ray_session=gates.ray_session(actor))
        case _:
            return Answer()


def _judge_files(session: Session, record: Record, step: JudgeFiles) -> dict[int, list[Finding]]:
    if missing := install.missing(session, record):
        text = f"holds {install.holding(session)[1]}, and {some(missing)} is not as in build {record.id}"
        return {3: [Finding("fail", text, f"Run `buildkit rebuild`, or `buildkit use {record.id}`.")]}
    targets = {name: record.targets[name] for name in step.targets}
    with installed.probing(session.project, targets) as answers:
        return {
            3: list(installed.install(session.site, session.store, record, targets, answers)),
            4: list(installed.ops(session.project, targets, step.ops, answers)),
        }


def _judge_processes(session: Session, record: Record, step: JudgeProcesses, actor: Process) -> list[Finding]:
    """Gate 5 on this node. `actor` is buildkit's own worker, and so a child of this node's raylet."""
    since, deadline = _installed_at(session, record), time.monotonic() + step.patience_s
    while True:
        services = service.of_build(session, record, step.targets, step.wanted, since)
        if not step.is_idle:
            return list(services.below_raylet(actor, is_named=step.is_named))
        found = list(services.idle(None, session.project.preset.device.nodes))
        if all(finding.passed for finding in found) or time.monotonic() > deadline:
            return found
        time.sleep(0.2)


def _installed_at(session: Session, record: Record) -> float:
    """When the build was installed. A node may have it from a wheel or a file, and no pin of ours."""
    if session.site.pin and session.site.has_pinned(session.store.id, record):
        return session.site.pin.installed_at
    paths = map(session.project.installed_at, record.installs())
    return max((os.stat(path).st_ctime for path in paths if path.exists()), default=0)
