"""Answers each line of JSON on standard input with one on standard output, until that input ends."""

import json
import os
import sys
from pathlib import Path

import msgspec

from buildkit.base.errors import BuildkitError, from_os_error
from buildkit.base.events import Events
from buildkit.cluster import messages
from buildkit.cluster.messages import Answer, Problem, Question
from buildkit.install import processes
from buildkit.node import install, judge, mirror
from buildkit.session import Session, exclusive
from buildkit.verify import spanning


def main(folder: str, python: str) -> None:
    """`folder` holds this program, and the files that come with a question. `python` runs the node's workers."""
    # The settings are those of the checkout's machine. Only where the work dir lies is a node's own affair.
    for name in [name for name in os.environ if name.startswith("BUILDKIT_") and name != "BUILDKIT_WORK_DIR"]:
        del os.environ[name]
    for line in sys.stdin:
        answer = _answer(msgspec.convert(json.loads(line), Question), python, Path(folder))
        print(json.dumps(msgspec.to_builtins(answer, str_keys=True)), flush=True)


def _answer(question: Question, python: str, given: Path) -> Answer:
    events, session, answer = Events(), None, Answer()
    try:
        request = mirror.request(question.setup, python)
        session = Session.open(request, events, need_toolchain=False)
        if isinstance(question.step, messages.Stage | messages.Commit | messages.Restore):
            with exclusive(request, events, need_toolchain=False) as session:
                answer = _change(session, question, given)
        else:
            answer = _look(session, question)
    except (BuildkitError, OSError) as error:
        known = from_os_error(error) if isinstance(error, OSError) else error
        answer = Answer(Problem(known.kind, known.message, known.hint))
    if session:
        answer = install.with_holdings(answer, session, question.record)
    return msgspec.structs.replace(answer, warnings=events.texts("warning"))


def _change(session: Session, question: Question, given: Path) -> Answer:
    match question.step, question.record:
        case messages.Stage(overwrite), record if record:
            install.stage(session, record, question.setup.made_for, given, overwrite=overwrite)
            return Answer()
        case messages.Commit(overwrite), record if record:
            return Answer(changed=install.commit(session, record, overwrite=overwrite))
        case _:
            return Answer(changed=install.restore(session))


def _look(session: Session, question: Question) -> Answer:
    match question.step, question.record:
        case messages.JudgeFiles() as step, record if record:
            return Answer(findings=judge.files(session, record, step))
        case messages.JudgeProcesses() as step, record if record:
            actor = processes.Process(os.getppid())
            return Answer(
                findings={5: judge.processes(session, record, step, actor)},
                place=spanning.place(session.project),
                ray_session=spanning.ray_session(actor),
            )
        case _:
            return Answer()
