"""`buildkit name`."""

import click

from buildkit.cli.invocation import Invocation, build_argument, subcommand


@subcommand("buildkit name 14 tile-64")
@build_argument("build")
@click.argument("name")
def command(invocation: Invocation, build: str, name: str) -> None:
    """Name a stored build, which also keeps it from gc. A name that another build has is moved."""
    store = invocation.session().store
    with store.lock(shared=True):
        number = store.find(build).id
        with store.naming(name, number):
            pass
    invocation.finish({"build": number, "name": name})
