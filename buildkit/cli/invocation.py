"""What every command is given: the global options, and the way to the project."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import click

if TYPE_CHECKING:
    from buildkit.project.resolve import Request

Function = TypeVar("Function", bound=Callable[..., object])


class Invocation(NamedTuple):
    config: Path | None

    def request(self, **flags: object) -> "Request":
        """`flags` are named after config keys; None is one that was not given."""
        from buildkit.project.resolve import Request

        return Request(self.config, flags)

    def as_last_rebuild(self, **flags: object) -> "Request":
        """For a command about what is installed, which needs the same environment and settings."""
        return self.request(**flags)._replace(as_last_rebuild=True)

    def anywhere(self, package: str | None = None, **flags: object) -> "Request":
        """For one of those that also works with no checkout."""
        return self.as_last_rebuild(**flags)._replace(needs_checkout=False, package=package)


def refuse_options(names: Collection[str], why: str) -> None:
    """Raises if the user gave one of these parameters, which would be ignored."""
    context = click.get_current_context()
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.name in names and source is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{parameter.opts[-1]} {why}")


json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object on standard output."
)
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace installed files that someone has patched, keeping a copy."
)


def project_options(function: Function) -> Function:
    """Flags that stand in for config keys. Pass them on to `Invocation.request`."""
    for option in (
        click.option("-j", "--jobs", type=click.IntRange(1), metavar="N", help="Run N compilers at once."),
        click.option("--accelerate", type=click.Choice(["off", "exact", "kernels"]), help="How to compile."),
        click.option("--python", metavar="PATH", help="The service's interpreter."),
        click.option("--arch", metavar="ARCHS", help="The archs to build for, such as gfx936, or native."),
        click.option("--preset", metavar="NAME", help="A preset's name or file."),
    ):
        function = option(function)
    return function


def assigning_options(function: Function) -> Function:
    """Pass them on to `Invocation.request` too."""
    changes = (
        "Give that #define or constexpr this value, in the overlay only. FILE:NAME chooses among several."
    )
    for option in (
        click.option("--set", "set", multiple=True, metavar="NAME=VALUE", help=changes),
        click.option(
            "-D", "--define", multiple=True, metavar="VAR=VALUE", help="Set a CMake cache variable."
        ),
    ):
        function = option(function)
    return function
