"""`buildkit gc`."""

import click

from buildkit.base import units
from buildkit.builds.gc import free_space
from buildkit.cli import output
from buildkit.cli.invocation import Invocation, json_option
from buildkit.session import exclusive


@click.command()
@click.option(
    "--keep",
    type=click.IntRange(0),
    default=10,
    show_default=True,
    help="Also keep this many of the latest builds.",
)
@click.option(
    "--cache-gb",
    type=click.FloatRange(0, 1e6),
    default=2.0,
    show_default=True,
    help="Trim the accelerator's caches to this.",
)
@click.option("--dry-run", is_flag=True, help="Say which builds would go.")
@json_option
@click.pass_obj
def command(invocation: Invocation, keep: int, cache_gb: float, dry_run: bool, as_json: bool) -> None:
    """Free space. Pinned and named builds, and the backups, always stay.

    \b
    Example:
      buildkit gc --keep 3
    """
    with exclusive(
        invocation.as_last_rebuild(), output.events(), need_toolchain=False, whole_store=True
    ) as session:
        report = free_space(session, keep=keep, cache_bytes=int(cache_gb * 1e9), dry_run=dry_run)
    if as_json:
        output.print_report(report)
    else:
        removed = f"{'would remove' if dry_run else 'removed'} {units.plural(len(report.removed), 'build')}"
        if count := len(report.work_dirs):
            removed += f" and {units.plural(count, 'work dir')} whose checkout is gone"
        output.echo(f"{removed}, {units.size(report.freed_bytes)} in all; {len(report.kept)} kept")
