"""Which of the checkout's files a build is made from."""

from collections.abc import Iterable, Mapping

from buildkit.model import inputs
from buildkit.model.inputs import Input, Shipped
from buildkit.model.project import Project
from buildkit.model.record import Target
from buildkit.store.builds import Store


def used(project: Project, read: Iterable[Input], installed: Iterable[str]) -> set[str]:
    """The files among the inputs `read`, and the sources of the package's `installed` paths."""
    listed = list(read)
    copies = {each.path: each.source for each in listed if isinstance(each, Shipped)}
    sources = {copies.get(path) or project.in_checkout(path) for path in installed}
    return sources.union(inputs.checkout_files(listed))


def read_by(store: Store, targets: Mapping[str, Target]) -> list[Input]:
    """The targets' inputs. Of a build that came from a file, only the sources that it compiled are known."""
    found: list[Input] = []
    for target in targets.values():
        stored = store.objects.inputs(target.inputs)
        found += stored.digests if stored else [inputs.at(unit.source) for unit in target.evidence.compiles]
    return found
