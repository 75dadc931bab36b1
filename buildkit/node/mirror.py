"""A node's store: the last few builds of the checkout's store, under the same ids, on the node's local disk.

So a node's pin is the one that the checkout's machine would write there. The mirror may be lost at any time.
"""

import os
from pathlib import Path

from buildkit.base import digests, documents, files, workroot
from buildkit.cluster.messages import Setup
from buildkit.model.record import Record
from buildkit.project.resolve import Request
from buildkit.store.builds import RECORD, Identity, Store

_BUILDS_KEPT = 4


def request(setup: Setup, python: str) -> Request:
    root = workroot.claim(os.path.expanduser(os.environ.get("BUILDKIT_WORK_DIR") or workroot.default()))
    # Not the work dir that a buildkit with no checkout has here: that one may be asking, and holds its lock.
    home = Path(root, "nodes", digests.of_values(python, setup.package)[:12])
    store = home / f"store-{setup.store}"
    if setup.store:
        files.write_if_changed(store / "store.json", documents.encode(Identity(setup.store)))
    own = {"python": python, "work_dir": str(home), "state_dir": str(store), "preset": setup.preset_name}
    return Request(
        None, setup.settings | own, needs_checkout=False, package=setup.package, of_node=setup.preset
    )


def lacks(store: Store, record: Record) -> list[str]:
    return [file.sha256 for file in record.installs().values() if file and not store.objects.holds(file)]


def take_in(store: Store, record: Record, given: Path) -> None:
    """`given` holds the files that it lacks, by their SHA-256."""
    for sha256 in lacks(store, record):
        if (given / sha256).exists():
            store.objects.add(given / sha256)
    documents.save(store.build_folder(record.id) / RECORD, record)
    newest_first = sorted(store.ids(), key=lambda build: -store.build_folder(build).stat().st_mtime)
    _keep_only(store, newest_first[:_BUILDS_KEPT])


def clear(store: Store) -> None:
    """What was displaced stays."""
    _keep_only(store, [])


def _keep_only(store: Store, builds: list[int]) -> None:
    for build in set(store.ids()).difference(builds):
        files.remove_tree(store.build_folder(build))
    records = filter(None, map(store.record, builds))
    needed = {file.sha256 for record in records for file in record.installs().values() if file}
    for path in store.objects.unneeded(needed):
        path.unlink()
