"""`buildkit name`."""

import click

from buildkit.cli import completion, output
from buildkit.cli.invocation import Invocation, json_option
from buildkit.session import Session


@click.command()
@click.argument("build", shell_complete=completion.builds)
@click.argument("name")
@json_option
@click.pass_obj
def command(invocation: Invocation, build: str, name: str, as_json: bool) -> None:
    """Name a stored build, which also keeps it from gc. A name that another build has is moved.

    \b
    Example:
      buildkit name 14 tile-64
    """
    store = Session.open(invocation.as_last_rebuild(), output.events(), need_toolchain=False).store
    with store.lock(shared=True), store.naming(name, number := store.find(build).id):
        pass
    if as_json:
        output.print_json({"ok": True, "build": number, "name": name})
