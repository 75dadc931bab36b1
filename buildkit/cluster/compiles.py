"""Lends a rebuild's compiles the cluster's cores, and says how much ran where."""

from buildkit.base import units
from buildkit.cluster.link import Unreachable
from buildkit.cluster.messages import Tally
from buildkit.session import Session


def start(session: Session, *, will_install: bool) -> None:
    """Has Ray start while the sources are synced and parsed."""
    if link := session.cluster:
        is_accelerated = session.project.config.accelerate != "off"
        link.start(for_compiles=is_accelerated, will_ask=will_install)


def say_where(session: Session) -> Tally | None:
    events = session.events
    try:
        tally = session.cluster.tally() if session.cluster else None
    except Unreachable as error:
        events.once("note", f"all was compiled here: {error.message}")
        return None
    if tally and tally.parts:
        for name, why in tally.notes.items():
            amount = "no more" if name in tally.nodes else "nothing"
            events.once("note", f"node {name} compiles {amount}: {why}")
        here = tally.parts - sum(share.parts for share in tally.nodes.values())
        there = [
            f"{share.parts} on {name} ({units.duration(share.seconds)}, {units.size(share.sent)} sent)"
            for name, share in sorted(tally.nodes.items())
        ]
        shares = ", ".join([f"{here} here", *there])
        events.say("cluster", f"{units.plural(tally.parts, 'part')} compiled: {shares}")
    return tally
