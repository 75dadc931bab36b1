"""`--against`: replays calls on each new build before it is installed, and refuses one that is not right."""

import contextlib
from collections.abc import Callable, Iterator

from buildkit.base.events import Events
from buildkit.model.record import Record
from buildkit.model.replay import Replay, ReplayOptions
from buildkit.project.resolve import Request
from buildkit.session import Session
from buildkit.tune import calls, replay, subject


@contextlib.contextmanager
def judge(
    request: Request, events: Events, word: str, options: ReplayOptions, show: Callable[[Replay], None]
) -> Iterator[Callable[[Session, Record], Replay]]:
    """`word` is looked up now, as the new build may take that name."""
    session = Session.open(request, events)
    baseline = session.store.find(word)
    calls.require(session, baseline, options.calls)
    with replay.replayer(session.project, options) as replayer:

        def hold_against(session: Session, record: Record) -> Replay:
            found = replayer.replay(session, baseline, subject.of_build(session, record))
            replayer.first.warm_up()
            show(found)
            is_pinned = session.installer().holds(record)
            if failure := replay.failure(
                found, options, ", and is the pinned one" if is_pinned else ", and was not installed"
            ):
                failure.details |= {"build": record.id, "replay": found}
                raise failure
            return found

        yield hold_against
