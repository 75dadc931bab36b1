"""What every command is given: the global options, and the way to the project."""

from pathlib import Path
from typing import NamedTuple

import click


class Invocation(NamedTuple):
    config: Path | None


json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object on standard output."
)
