"""`buildkit gc`."""

import click

from buildkit.base import units
from buildkit.builds.gc import free_space
from buildkit.cli.invocation import Invocation, flag, subcommand
from buildkit.session import taken_over

_KEEP = "Also keep this many of the latest builds."
_CACHE = "Trim the accelerator's caches to this."


@subcommand("buildkit gc --keep 3")
@click.option("--keep", type=click.IntRange(0), default=10, show_default=True, help=_KEEP)
@click.option("--cache-gb", type=click.FloatRange(0, 1e6), default=2.0, show_default=True, help=_CACHE)
@flag("--dry-run", help="Say which builds would go.")
def command(invocation: Invocation, keep: int, cache_gb: float, dry_run: bool) -> None:
    """Free space. Pinned and named builds, and the backups, always stay."""
    with taken_over(invocation.session(), whole_store=True) as session:
        report = free_space(session, keep=keep, cache_bytes=int(cache_gb * 1e9), dry_run=dry_run)
    removed = f"{'would remove' if dry_run else 'removed'} {units.plural(len(report.removed), 'build')}"
    if report.work_dirs:
        removed += f" and {units.plural(len(report.work_dirs), 'work dir')} whose checkout is gone"
    invocation.finish(report, f"{removed}, {units.size(report.freed_bytes)} in all; {len(report.kept)} kept")
