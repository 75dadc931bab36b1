"""What the shell offers for a build or a target."""

import os
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from buildkit.store.builds import Store


def builds(context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    store = _store(context)
    words = [*store.names(), *(str(record.id) for record in store.records)] if store else []
    return [word for word in words if word.startswith(typed)]


def targets(context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    store = _store(context)
    names = {name for record in store.records for name in record.targets} if store else ()
    return sorted(name for name in names if name.startswith(typed))


def _store(context: click.Context) -> "Store | None":
    from buildkit.base.errors import BuildkitError
    from buildkit.base.events import Events
    from buildkit.project.resolve import Request
    from buildkit.session import Session

    # While completing, click parses the global options and does not act on them.
    given = context.find_root().params
    try:
        os.chdir(given.get("directory") or ".")
        return Session.open(Request(given.get("config")), Events(), need_toolchain=False).store
    except (BuildkitError, OSError):
        return None
