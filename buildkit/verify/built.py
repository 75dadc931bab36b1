"""Gates 1 and 2: the pinned build is of this checkout, whole, and compiled for the wanted arch."""

from collections.abc import Iterator, Mapping, Sequence

from buildkit.base import digests
from buildkit.base.errors import some
from buildkit.base.units import plural
from buildkit.binary import device
from buildkit.builds.history import PLAIN_REBUILD, differing_remark
from buildkit.builds.kernels import binary_of
from buildkit.install.site import Site
from buildkit.model.gate import Finding
from buildkit.model.record import Record, Target
from buildkit.project.archs import lacking
from buildkit.store.builds import Store
from buildkit.store.confirmations import Confirmations
from buildkit.verify.installed import REBUILD


def unpinned(site: Site, store: Store) -> Finding:
    """Why there is no build to judge."""
    pin, folder = site.pin, site.project.installed
    if site.interrupted():
        return _stale(f"an install in {folder} was interrupted, or is under way")
    if site.pin_damaged:
        return _stale(f"{site.pin_path} is damaged")
    if pin is None:
        return _stale(f"no build is pinned in {folder}")
    if pin.store != store.id or store.record(pin.build):
        return _stale(f"the build in {folder} was installed from another checkout")
    return _stale(f"the record of build {pin.build} is damaged or gone")


def source(site: Site, record: Record, edited: Sequence[str] | None, *, is_latest: bool) -> Iterator[Finding]:
    """Gate 1: the pinned build is of this checkout.

    `edited` is how the checkout differs from it; None where a stored build is wanted as it is.
    """
    if edited:
        fix = f"To judge build {record.id} as it was stored, add --pinned."
        fix = f"{REBUILD} {fix}" if is_latest else f"{fix} `buildkit rebuild` goes back to the checkout."
        yield Finding("fail", f"the checkout differs from build {record.id}: {some(edited)}", fix)
    elif edited is None:
        yield Finding("pass", f"build {record.id} is taken as it was stored, whatever the checkout holds")
    else:
        yield Finding("pass", f"the checkout equals the sources of build {record.id}")
    if site.project.editable:
        return
    wrong, outputs = [], record.outputs()
    changes = {path: change.file for path, change in record.package_changes.items() if path not in outputs}
    for path, file in changes.items():
        installed = site.project.installed_at(path)
        present = digests.sha256(installed) if installed.is_file() else None
        if present != (file.sha256 if file else None):
            wrong.append(f"{path} {'is still there' if not file else 'differs' if present else 'is missing'}")
    if wrong:
        count = f"{len(changes) - len(wrong)} of {plural(len(changes), 'changed package file')}"
        yield _stale(f"only {count} installed in {site.project.installed}: {some(wrong)}")
    elif changes:
        yield Finding("pass", f"{plural(len(changes), 'changed package file')} installed: {some(changes)}")


def compiled(
    site: Site, store: Store, record: Record, targets: Mapping[str, Target], outdated: Sequence[str]
) -> Iterator[Finding]:
    """Gate 2: each target was compiled for the wanted archs, from inputs that are still the same.

    `outdated` are the settings, tools and outside files that have changed since the build.
    """
    wanted = site.project.archs or record.archs
    for name, target in targets.items():
        evidence = target.evidence
        for outcome, text in (("compiled", "compiled"), ("cached", "took from the cache")):
            if sources := evidence.sources(outcome):
                yield Finding("pass", f"{name}: {text} {some(sources)}")
        if kept := len(evidence.sources("untouched")):
            yield Finding("pass", f"{name}: kept {plural(kept, 'object')} whose inputs were the same")
        if target.libraries:
            reused = "" if name in record.built else ", in the earlier build whose binary this is"
            yield Finding("pass", f"{name}: {'linked' if evidence.linked else 'needed no new link'}{reused}")
        if grouped := [unit.source for unit in evidence.compiles if unit.method == "kernels"]:
            text = f'accelerate = "kernels" put {some(grouped)} together from groups of kernels'
            yield Finding("pass", f"{name}: {text}")
        if why := evidence.incomplete:
            yield Finding("unproven", f"{name} may have read files that are not watched: {why}")
        commanded = sorted({arch for unit in evidence.compiles for arch in unit.archs})
        if commanded and (missing := lacking(wanted, commanded)):
            yield _stale(f"{name} was compiled for {', '.join(commanded)}, not for {some(missing)}")
        else:
            yield from _archs(site, store, name, target, wanted, is_device_code=bool(commanded))
        if not evidence.compiles:
            yield Finding("pass", f"{name} compiles nothing")
    if outdated:
        yield _stale(f"changed since build {record.id} was compiled: {some(outdated)}")


def confirmed(known: Confirmations, record: Record, targets: Mapping[str, Target]) -> Iterator[Finding]:
    """Gate 2 on accelerated objects. An unconfirmed one passes: it was compiled as asked, and nothing is against it."""
    for name, target in targets.items():
        unconfirmed, differing = known.standing([target])
        if differing:
            yield Finding("fail", differing_remark(record, differing), PLAIN_REBUILD)
        if unconfirmed:
            text = f"{name}: unconfirmed: {some(unconfirmed)}; `buildkit audit --quick` checks that"
            yield Finding("pass", text)
        elif not differing and target.accelerated():
            count = plural(len(target.accelerated()), "accelerated object")
            yield Finding("pass", f"{name}: a plain compile has confirmed {count}")


def _stale(text: str) -> Finding:
    return Finding("fail", text, REBUILD)


def _archs(
    site: Site, store: Store, name: str, target: Target, wanted: list[str], *, is_device_code: bool
) -> Iterator[Finding]:
    paths = [binary_of(site, store, target, library) for library in target.libraries]
    if None in paths:
        yield Finding("unproven", f"no whole copy of {name} is left to read its archs from", REBUILD)
        return
    found = [device.read(path) for path in paths if path]
    archs = sorted({arch for code in found for arch in code.archs})
    if reason := next((code.unreadable for code in found if code.unreadable), None):
        yield Finding("unproven", f"the archs in {name} cannot be read: {reason}")
    elif archs and (missing := lacking(wanted, archs)):
        yield _stale(f"the binary of {name} holds {', '.join(archs)}, not {some(missing)}")
    elif archs:
        count = plural(sum(len(code.kernels) for code in found), "kernel")
        yield Finding("pass", f"{name}: the binary holds {', '.join(archs)} ({count})")
    elif is_device_code:
        yield Finding("unproven", f"{name} has no section of device code that buildkit knows")
