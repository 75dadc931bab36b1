"""A node's program. It answers each line of JSON on standard input with one on standard output, until that ends.

In an install, it stages, commits or restores, and says what it then holds. Its store mirrors the last few
builds of the checkout's, under the same ids, on the node's local disk. So its pin is the one that the
checkout's machine would write there. The mirror may be lost at any time.
"""

import json
import os
import pickle
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from buildkit.base import digests, documents, files, workroot
from buildkit.base.errors import BuildkitError, Failure, from_os_error, some
from buildkit.base.events import Events
from buildkit.builds import switch
from buildkit.builds.installed import warn_of_old_processes
from buildkit.cluster import gates, messages
from buildkit.cluster.messages import Answer, JudgeFiles, JudgeProcesses, Problem, Question, Setup
from buildkit.install.processes import Process
from buildkit.install.site import digest_of
from buildkit.model.gate import Finding
from buildkit.model.project import Surroundings
from buildkit.model.record import Record
from buildkit.project.resolve import Request
from buildkit.session import Session, exclusive
from buildkit.store.builds import RECORD, Identity, Store
from buildkit.verify import installed, service

_BUILDS_KEPT = 4
# The builds that this process has seen load. `compare` installs the same two again and again.
_loaded: set[str] = set()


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
        request = _mirror_request(question.setup, python)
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
        answer = _with_holdings(answer, session, question.record)
    return msgspec.structs.replace(answer, warnings=events.texts("warning"))


def _take_step(session: Session, question: Question, given: Path) -> Answer:
    match question.step, question.record:
        case messages.Stage(overwrite), record if record:
            _stage(session, record, question.setup.made_for, given, overwrite=overwrite)
            return Answer()
        case messages.Commit(overwrite), record if record:
            return Answer(changed=_commit(session, record, overwrite=overwrite))
        case messages.Call(pickled), _:
            return Answer(pickled=pickle.dumps(pickle.loads(pickled)(session, given)))
        case messages.Restore(), _:
            return Answer(changed=_restore(session))
        case JudgeFiles() as step, record if record:
            return Answer(findings=_judge_files(session, record, step))
        case JudgeProcesses() as step, record if record:
            actor = Process(os.getppid())
            found, place = _judge_processes(session, record, step, actor), gates.place(session.project)
            return Answer(findings={5: found}, place=place, ray_session=gates.ray_session(actor))
        case _:
            return Answer()


def _judge_files(session: Session, record: Record, step: JudgeFiles) -> dict[int, list[Finding]]:
    if missing := _missing(session, record):
        text = f"holds {_holding(session)[1]}, and {some(missing)} is not as in build {record.id}"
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


def _mirror_request(setup: Setup, python: str) -> Request:
    root = workroot.claim(os.path.expanduser(os.environ.get("BUILDKIT_WORK_DIR") or workroot.default()))
    # Not the work dir that a buildkit with no checkout has here: that one may be asking, and holds its lock.
    home = Path(root, "nodes", digests.of_values(python, setup.package)[:12])
    store = home / f"store-{setup.store}"
    if setup.store:
        files.write_if_changed(store / "store.json", documents.encode(Identity(setup.store)))
    own = {"python": python, "work_dir": str(home), "state_dir": str(store), "preset": setup.preset_name}
    settings = setup.settings | own
    return Request(None, settings, needs_checkout=False, package=setup.package, of_node=setup.preset)


def _stage(session: Session, record: Record, made_for: Surroundings, given: Path, *, overwrite: bool) -> None:
    project, name = session.project, f"build {record.id}"
    switch.require_surroundings(project, record, made_for, name, "Run every node in the same image.")
    switch.require_archs(project, record, name, "Add that arch to arch in buildkit.toml.")
    edited = _differing(session, record, record.package_changes) if project.editable else []
    if edited:
        message = f"it imports from a checkout of its own, which has another {some(edited)}"
        raise Failure("editable", message, "Bring that checkout up to date: buildkit edits none.")
    _take_in(session.store, record, given)
    session.installer(overwrite=overwrite).require_possible(record)
    if record.digest not in _loaded:
        switch.try_loading(session, record, list(record.targets))
        _loaded.add(record.digest)


def _commit(session: Session, record: Record, *, overwrite: bool) -> list[str]:
    installer = session.installer(overwrite=overwrite)
    changed = [] if installer.holds(record) else installer.install(record)
    warn_of_old_processes(session, record)
    return changed


def _restore(session: Session) -> list[str]:
    changed = session.installer().restore()
    _keep_only(session.store, [])  # What was displaced stays.
    return changed


def _missing(session: Session, record: Record) -> list[str]:
    """The files whose content is not the build's, whoever installed them, and those left of another."""
    site, wanted = session.site, record.installs()
    others = site.originals.digests.keys() - wanted.keys()
    left = sorted(path for path in others if site.pin and site.pin.files.get(path))
    return _differing(session, record, wanted) + left


def _holding(session: Session) -> tuple[int | None, str]:
    site = session.site
    if site.pin_damaged:
        return None, "a damaged pin"
    if not site.pin:
        return None, "an interrupted install" if site.interrupted() else "the files from before buildkit"
    if site.pin.store != session.store.id:
        return None, "a build from another checkout or from a file"
    if site.interrupted():
        return None, f"build {site.pin.build}, under an interrupted install"
    if drift := site.drift():
        return None, f"build {site.pin.build}, but for {some(drift)}"
    return site.pin.build, f"build {site.pin.build}"


def _with_holdings(answer: Answer, session: Session, record: Record | None) -> Answer:
    session.site.reload()
    build, words = _holding(session)
    has_record = bool(record and session.installer().holds(record) and not _missing(session, record))
    lacks = _lacks(session.store, record) if record else []
    return msgspec.structs.replace(answer, build=build, holds=words, has_record=has_record, lacks=lacks)


def _differing(session: Session, record: Record, paths: Iterable[str]) -> list[str]:
    wanted = record.installs()
    return [path for path in paths if session.site.digest(path) != digest_of(wanted[path])]


def _lacks(store: Store, record: Record) -> list[str]:
    return [file.sha256 for file in record.installs().values() if file and not store.objects.holds(file)]


def _take_in(store: Store, record: Record, given: Path) -> None:
    """Adds a build to the mirror. `given` holds the files that it lacks, by their SHA-256."""
    for sha256 in _lacks(store, record):
        if (given / sha256).exists():
            store.objects.add(given / sha256)
    documents.save(store.build_folder(record.id) / RECORD, record)
    newest_first = sorted(store.ids(), key=lambda build: -store.build_folder(build).stat().st_mtime)
    _keep_only(store, newest_first[:_BUILDS_KEPT])


def _keep_only(store: Store, builds: list[int]) -> None:
    for build in set(store.ids()).difference(builds):
        files.remove_tree(store.build_folder(build))
    records = filter(None, map(store.record, builds))
    needed = {file.sha256 for record in records for file in record.installs().values() if file}
    for path in store.objects.unneeded(needed):
        path.unlink()
