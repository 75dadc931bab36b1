"""`ops kv`: from a decode step that is run now, or from a service's trace."""

from collections.abc import Sequence
from pathlib import Path

from buildkit.base.events import Events
from buildkit.ops import kv
from buildkit.ops.catalogue import Catalogue
from buildkit.verify import trace
from buildkit.workflows import checklist
from buildkit.workflows.checklist import Options


def measure(options: Options, contexts: Sequence[int], events: Events) -> kv.Measured:
    catalogue = Catalogue(options.catalogues)
    with checklist.opened(options, checklist.find_project(options, events), catalogue, events) as device:
        return kv.measure(device, contexts)


def from_trace(options: Options, path: Path) -> kv.Traced:
    spans = (kv.Span(event.cat.lower(), event.name, event.ts, event.dur) for event in trace.events(path))
    return kv.from_trace(spans, Catalogue(options.catalogues).patterns)
