"""`buildkit name`, `use`, `rollback`, `restore`, `export` and `gc`: going back to a build, and handing it on."""

from pathlib import Path

import click

from buildkit.base import units
from buildkit.builds import switch
from buildkit.builds.exports import archive, receive, send
from buildkit.builds.gc import free_space
from buildkit.cli import output
from buildkit.cli.invocation import (
    NEW_FOLDER,
    Invocation,
    build_argument,
    flag,
    overwrite_option,
    python_option,
    repeatable,
    subcommand,
)
from buildkit.project import last_flags
from buildkit.session import Session, exclusive, taken_over

_FOLDER = "The folder to write in: this one."
_KEEP = "Also keep this many of the latest builds."
_CACHE = "Trim the accelerator's caches to this."


@subcommand("buildkit name 14 tile-64")
@build_argument("build")
@click.argument("name")
def name_command(invocation: Invocation, build: str, name: str) -> None:
    """Name a stored build, which also keeps it from gc. A name that another build has is moved."""
    store = invocation.session().store
    with store.lock(shared=True):
        number = store.find(build).id
        with store.naming(name, number):
            pass
    invocation.finish({"build": number, "name": name})


@subcommand("buildkit use tile-64")
@build_argument("build", metavar="BUILD|FILE")
@overwrite_option
@python_option
@click.option("--arch", metavar="ARCHS", help="The archs that a FILE must have code for, if not the cards'.")
def use_command(invocation: Invocation, build: str, overwrite: bool) -> None:
    """Install a stored build by its id or name, or a file that `export` wrote.

    The next `rebuild` goes back to the checkout. A FILE needs no checkout.
    """
    events, path, manifest = output.events_of_install(), Path(build), None
    if "/" in build or (build.endswith((archive.SUFFIX, ".whl")) and path.exists()):
        manifest = receive.manifest_of(path)
    request = invocation.anywhere(manifest.record.package if manifest else None)
    if manifest:
        receive.require_fit(Session.open(request, events, need_toolchain=False), path, manifest)
    with exclusive(request, events, need_toolchain=False) as session:
        record = receive.take_in(session, path, manifest) if manifest else session.store.find(build)
        report = switch.use(session, record, overwrite=overwrite)
        if any(invocation.flags.values()) and not session.project.has_checkout:
            with events.optional("other commands will not know this one's flags"):
                last_flags.save(session.project.work.path.parent, invocation.flags)
    invocation.finish(report)


@subcommand("buildkit rollback")
@overwrite_option
def rollback_command(invocation: Invocation, overwrite: bool) -> None:
    """Install the build that was pinned before. Repeat to go further back."""
    with exclusive(invocation.anywhere(), output.events_of_install(), need_toolchain=False) as session:
        report = switch.rollback(session, overwrite=overwrite)
    invocation.finish(report)


@subcommand("buildkit restore")
def restore_command(invocation: Invocation) -> None:
    """Put the environment back as it was before buildkit. The builds stay stored."""
    with exclusive(invocation.anywhere(), output.events_of_install(), need_toolchain=False) as session:
        report = switch.restore(session)
    invocation.finish(report)


@subcommand("buildkit export tile-64 -o /shared/builds")
@build_argument("build")
@flag("--wheel", "as_wheel", help="Write the whole distribution as a wheel, for pip or uv.")
@click.option("-o", "--output", "folder", type=NEW_FOLDER, default=".", metavar="DIR", help=_FOLDER)
@repeatable("--recording", "recordings", metavar="NAME", help="Hand on this recording too, with its data.")
@flag("--force", help="Export a build that a replay has found wrong.")
def export_command(
    invocation: Invocation, build: str, as_wheel: bool, folder: Path, recordings: tuple[str, ...], force: bool
) -> None:
    """Write a stored build as one file, which `use` installs with no checkout, SDK or compiler."""
    if as_wheel and recordings:
        raise click.UsageError("a wheel cannot hold a recording")
    session = invocation.session()
    record = session.store.find(build)
    report = send.export(session, record, folder, as_wheel=as_wheel, force=force, handed_on=recordings)
    invocation.finish(report, f"wrote {report.path}  {units.size(report.size)}")


@subcommand("buildkit gc --keep 3")
@click.option("--keep", type=click.IntRange(0), default=10, show_default=True, help=_KEEP)
@click.option("--cache-gb", type=click.FloatRange(0, 1e6), default=2.0, show_default=True, help=_CACHE)
@flag("--dry-run", help="Say which builds would go.")
def gc_command(invocation: Invocation, keep: int, cache_gb: float, dry_run: bool) -> None:
    """Free space. Pinned and named builds, and the backups, always stay."""
    with taken_over(invocation.session(), whole_store=True) as session:
        report = free_space(session, keep=keep, cache_bytes=int(cache_gb * 1e9), dry_run=dry_run)
    removed = f"{'would remove' if dry_run else 'removed'} {units.plural(len(report.removed), 'build')}"
    if report.work_dirs:
        removed += f" and {units.plural(len(report.work_dirs), 'work dir')} whose checkout is gone"
    invocation.finish(report, f"{removed}, {units.size(report.freed_bytes)} in all; {len(report.kept)} kept")
