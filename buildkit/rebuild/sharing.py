"""Lends a rebuild's compiles the cluster's cores, and says how much ran where."""

from buildkit.base import units
from buildkit.cluster.link import Unreachable
from buildkit.cluster.messages import Tally
from buildkit.rebuild.options import Rebuilding


def start(run: Rebuilding) -> None:
    """Ray starts while the sources are synced and parsed."""
    if link := run.session.cluster:
        is_accelerated = run.session.project.config.accelerate != "off"
        link.start(for_compiles=is_accelerated, will_ask=run.options.install)


def say_where(run: Rebuilding) -> Tally | None:
    events = run.session.events
    try:
        tally = run.session.cluster.tally() if run.session.cluster else None
    except Unreachable as error:
        events.once("note", f"all was compiled here: {error.message}")
        return None
    if tally and tally.parts:
        for name, why in tally.notes.items():
            events.once(
                "note", f"node {name} compiles no{' more' if name in tally.nodes else 'thing'}: {why}"
            )
        here = tally.parts - sum(share.parts for share in tally.nodes.values())
        there = [
            f"{share.parts} on {name} ({units.duration(share.seconds)}, {units.size(share.sent)} sent)"
            for name, share in sorted(tally.nodes.items())
        ]
        events.say(
            "cluster", f"{units.plural(tally.parts, 'part')} compiled: {', '.join([f'{here} here', *there])}"
        )
    return tally
