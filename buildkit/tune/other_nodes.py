"""Replays a sweep's points on the idle cards of the cluster's other nodes, each against A on that same card.

The functions at the end run there, in the node's program. All that they are sent goes when that ends.
"""

import contextlib
import dataclasses
import functools
import os
import pickle
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from buildkit.base import digests
from buildkit.base.errors import BuildkitError
from buildkit.base.events import Events
from buildkit.binary.device import DeviceCode
from buildkit.cluster import gates, installs, messages
from buildkit.cluster.link import Link
from buildkit.model.record import Record
from buildkit.model.replay import Replay, ReplayOptions
from buildkit.session import Session
from buildkit.store import recordings
from buildkit.store.builds import Store
from buildkit.tune import calls, replay, subject
from buildkit.tune.judge import Incomplete
from buildkit.tune.replay import FreeCards, Replayer
from buildkit.tune.subject import Subject
from buildkit.tune.verdict import Best

# Each takes a process here, and a copy of the recording there.
_MOST_CARDS = 8
# Ray holds a question's files in memory.
_MOST_BYTES_AT_ONCE = 256 << 20


class Unfit(Exception):
    """Why a node's card times no more points."""

    def __init__(self, card: str, why: str) -> None:
        super().__init__(f"{card} times no more points: {why}")


class RemoteCard:
    """A card of another node, which replays as a `Replayer` does."""

    def __init__(self, session: Session, node: str, options: ReplayOptions, local: Replayer) -> None:
        self.name, self._node, self._options = f"{node} {options.device}".strip(), node, options
        self._kernels, self._has_store = local.kernels, False
        # Its own, as a link waits for each answer.
        self.link = Link(session.project, Events())
        self.link.start(will_ask=False)

    def replay(
        self, session: Session, a: Record, b: Subject, give_up: Callable[[], None], to_beat: Best
    ) -> Replay:
        session = dataclasses.replace(session, cluster=self.link)
        if not self._has_store:
            for batch in _batches(_stored_files(session, a, self._options.calls)):
                give_up()
                self._ask(session, _receive, batch)
            self._has_store = True
        build = subject.of_build(session, a)
        # A node lacks the libraries that unpack device code.
        code = {
            each.digests[path]: self._kernels.device_code(each, path)
            for each in (build, b)
            for path in each.libraries
        }
        there = functools.partial(_replay, self._options, a, b, code, to_beat)
        found = self._ask(session, there, {_name_of(path): file for path, file in b.installs.items() if file})
        if isinstance(found, Incomplete):
            raise found
        if found.result == "unproven":  # It may lack memory, or a reference from the checkout.
            raise Unfit(self.name, found.reason)
        assert isinstance(found, Replay)
        return found

    def _ask(self, session: Session, function: Callable[..., object], sent: Mapping[str, Path]) -> Any:
        try:
            answers = _call(session, functools.partial(function, list(sent)), [self._node], sent.values())
        except BuildkitError as error:
            raise Unfit(self.name, error.message) from None
        answer = answers.get(self._node)
        if not answer:
            raise Unfit(self.name, "it has left")
        if answer.problem:
            raise Unfit(self.name, answer.problem.message)
        return pickle.loads(answer.pickled)


def free_cards(
    stack: contextlib.ExitStack, session: Session, a: Record, local: Replayer, most: int
) -> list[RemoteCard]:
    """The other nodes' idle cards of this one's model. They go with the `stack`."""
    source = calls.require(session, a, local.options.calls)
    if not (session.cluster and most > 0 and source.recording) or local.options.device:
        return []
    options, found = local.options._replace(calls=source.name), []
    with session.events.optional("the points are timed on this machine alone"), session.leaving_the_cluster():
        answers = _call(session, functools.partial(_list_cards, options), None, [])
        model, places = local.free_cards().model, {gates.place(session.project)}
        for node, answer in answers.items():
            if answer.problem:
                session.events.say("note", f"node {node} times no points: {answer.problem.message}")
                continue
            place, cards = pickle.loads(answer.pickled)
            if place not in places and cards.model == model:
                found += [(node, device) for device in [""] * cards.is_idle + cards.others]
            places.add(place)
    chosen = []
    for node, device in found[: min(most, _MOST_CARDS)]:
        chosen.append(RemoteCard(session, node, options._replace(device=device), local))
        stack.callback(chosen[-1].link.close)
    return chosen


def _call(
    session: Session, function: Callable[..., object], nodes: list[str] | None, sent: Collection[Path]
) -> dict[str, messages.Answer]:
    numbered = {str(number): file for number, file in enumerate(sent)}
    return installs.ask(session, messages.Call(pickle.dumps(function)), None, nodes=nodes, files=numbered)


def _stored_files(session: Session, a: Record, recording: str | None) -> dict[str, Path]:
    store = session.store
    found = [store.objects.path(file.sha256) for file in a.installs().values() if file]
    found += filter(Path.is_file, recordings.folder_of(store, recording or "").rglob("*"))
    return {f"store/{path.relative_to(store.folder)}": path for path in found}


def _name_of(path: str) -> str:
    """The name under which a draft's file is sent. Its path would not do, as that may lead out of the package."""
    return f"draft/{digests.of_bytes(path)}"


def _batches(sent: Mapping[str, Path]) -> list[dict[str, Path]]:
    batches, size = [dict[str, Path]()], 0
    for name, path in sent.items():
        if size > _MOST_BYTES_AT_ONCE:
            batches, size = [*batches, {}], 0
        batches[-1][name] = path
        size += path.stat().st_size
    return batches


def _list_cards(options: ReplayOptions, session: Session, given: Path) -> tuple[str, FreeCards]:
    with replay.replayer(session.project, options) as replayer:
        return gates.place(session.project), replayer.free_cards()


def _receive(names: list[str], session: Session, given: Path) -> None:
    for number, name in enumerate(names):
        (given / name).parent.mkdir(parents=True, exist_ok=True)
        (given / name).unlink(missing_ok=True)
        os.link(given / str(number), given / name)


# On a node: the replayer of its one card, which lasts as long as the program.
_replayers: dict[ReplayOptions, Replayer] = {}
_lasting = contextlib.ExitStack()


def _replay(
    options: ReplayOptions,
    a: Record,
    b: Subject,
    code: dict[str, DeviceCode],
    to_beat: Best,
    names: list[str],
    session: Session,
    given: Path,
) -> Replay | Incomplete:
    _receive(names, session, given)
    tempfile.tempdir = str(given)
    if options not in _replayers:
        _replayers[options] = _lasting.enter_context(
            replay.replayer(session.project, options, keeps_calls=True)
        )
    _replayers[options].kernels.known.update(code)
    installed = {path: file and given / _name_of(path) for path, file in b.installs.items()}
    b = b._replace(files={path: given / _name_of(path) for path in b.files}, installs=installed)
    session = dataclasses.replace(session, store=Store(given / "store", session.digests, session.events))
    try:
        return _replayers[options].replay(session, a, b, to_beat=to_beat)
    except Incomplete as lack:
        return lack
