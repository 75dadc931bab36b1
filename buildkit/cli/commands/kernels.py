"""`buildkit kernels`: what a build's binaries hold."""

import click

from buildkit.base.errors import UsageError
from buildkit.base.units import plural
from buildkit.builds import kernels as stored
from buildkit.cli import kernel_view, output
from buildkit.cli.invocation import Invocation, build_argument, build_option, flag, subcommand


@subcommand("buildkit kernels --diff baseline --match LLGemm1")
@build_argument("build", required=False)
@build_option("--diff", "other", help="Show only what changed since this build.")
@click.option("--match", default="", metavar="TEXT", help="Only kernels with this in their name.")
@flag("--asm", help="Show their instructions, or with --diff how those changed.")
def command(invocation: Invocation, build: str | None, other: str | None, match: str, asm: bool) -> None:
    """List a build's kernels, with their registers, spills, scratch and LDS.

    BUILD is an id or a name, by default the pinned build.
    """
    session = invocation.session()
    record = session.store.find(build) if build else session.pinned()
    if not record:
        hint = "Name one from `buildkit history`, or rebuild."
        raise UsageError("unknown-build", "no build is pinned", hint)
    before = session.store.find(other) if other else None
    total, found = stored.listing(session, record, before)
    shown = [row for row in found if match in row.name]
    listings = []
    if asm:
        earlier = stored.binaries_of(session, before, before.targets) if before else None
        listings = stored.instructions_of(
            session, stored.binaries_of(session, record, record.targets), earlier, shown
        )
    if invocation.as_json:
        more = {"asm": listings} if asm else {}
        output.print_report(stored.report(record, before, total, shown), **more)
        return
    kernel_view.show_listings(listings, are_diffs=bool(before))
    kernel_view.show_table(stored.as_changed(shown), notes_new=bool(before))
    summary = f"build {record.id} has {plural(total, 'kernel')}"
    if before:
        summary += f"; {len(found)} changed since build {before.id}"
    output.echo(summary + (f"; {len(shown)} shown" if match else ""))
