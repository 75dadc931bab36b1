"""How a command is declared, what it is given, and the options that several take."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from buildkit.base.errors import BuildkitError
from buildkit.cli import completion, output

if TYPE_CHECKING:
    from buildkit.project.resolve import Request
    from buildkit.session import Session

Function = Callable[..., None]
Decorator = Callable[[Function], Function]

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FOLDER = click.Path(file_okay=False, path_type=Path)
# The options that stand in for the config keys of the same names. A command finds them in `flags`.
_FLAGS = ("preset", "arch", "python", "accelerate", "jobs", "define", "set")


class Invocation(NamedTuple):
    """What every command is given. In `flags`, None is an option that the user left out."""

    config: Path | None
    flags: dict[str, Any]
    as_json: bool

    def request(self) -> "Request":
        from buildkit.project.resolve import Request

        return Request(self.config, self.flags)

    def as_last_rebuild(self) -> "Request":
        """The request of a command about what is installed, which needs the same environment and settings."""
        return self.request()._replace(as_last_rebuild=True)

    def anywhere(self, package: str | None = None) -> "Request":
        """The request of a command about what is installed that also works with no checkout."""
        return self.as_last_rebuild()._replace(needs_checkout=False, package=package)

    def session(self, *, anywhere: bool = False) -> "Session":
        """Opens the session of a command that compiles nothing."""
        from buildkit.session import Session

        request = self.anywhere() if anywhere else self.as_last_rebuild()
        return Session.open(request, output.events(), need_toolchain=False)

    def finish(self, report: object, text: str = "", failure: BuildkitError | None = None) -> None:
        """Raises the failure with the report's keys. With none, prints the report as JSON, or else the text."""
        if failure:
            failure.details |= output.fields(report)
            raise failure
        if self.as_json:
            output.print_report(report)
        elif text:
            output.echo(text)


def subcommand(
    *examples: str, json_help: str = "Print one JSON object on standard output.", **settings: Any
) -> Callable[[Function], click.Command]:
    """Makes a click command that takes --json, and whose function is given an `Invocation` first."""

    def decorate(function: Function) -> click.Command:
        @functools.wraps(function)
        def invoke(config: Path | None, /, as_json: bool, **given: Any) -> None:
            flags = {name: given.pop(name) for name in list(given) if name in _FLAGS}
            function(Invocation(config, flags, as_json), **given)

        help_ = described(inspect.getdoc(function) or "", examples)
        command: click.Command = click.command(**help_, **settings)(click.pass_obj(invoke))
        command.params.append(click.Option(["--json", "as_json"], is_flag=True, help=json_help))
        return command

    return decorate


def described(text: str, examples: Sequence[str]) -> dict[str, Any]:
    """A command's help for click, which cuts a summary to fit the screen unless it is given one."""
    lines = [text, "", "\b", "Examples:" if examples[1:] else "Example:", *(f"  {each}" for each in examples)]
    return {"help": "\n".join(lines), "short_help": text.partition("\n")[0]}


def refuse_options(names: Collection[str], why: str) -> None:
    """Raises if the user gave one of these parameters, which would be ignored."""
    context = click.get_current_context()
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.name in names and source is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{parameter.opts[-1]} {why}")


def together(*options: Decorator) -> Decorator:
    """One decorator for several options, which the help lists in this order."""
    return lambda function: functools.reduce(lambda inner, option: option(inner), reversed(options), function)


def build_option(*names: str, help: str) -> Decorator:
    return click.option(*names, metavar="BUILD", shell_complete=completion.builds, help=help)


def html_option(default: str, help: str) -> Decorator:
    path = click.Path(dir_okay=False, path_type=Path)
    return click.option("--html", is_flag=False, flag_value=default, metavar="[FILE]", type=path, help=help)


flag = functools.partial(click.option, is_flag=True)
repeatable = functools.partial(click.option, multiple=True)
build_argument = functools.partial(click.argument, shell_complete=completion.builds)
targets_argument = click.argument(
    "targets", nargs=-1, metavar="[TARGET]...", shell_complete=completion.targets
)
overwrite_option = flag(
    "--overwrite", help="Replace installed files that someone has patched, keeping a copy."
)
timeout_option = click.option(
    "--timeout", type=click.IntRange(1, 86400), default=60, help="Seconds that make a hang: 60."
)
python_option = click.option("--python", metavar="PATH", help="The service's interpreter.")
machine_options = together(
    click.option("--preset", metavar="NAME", help="A preset's name or file."),
    click.option("--arch", metavar="ARCHS", help="The archs to build for, such as gfx936, or native."),
    python_option,
)
project_options = together(
    machine_options,
    click.option("--accelerate", type=click.Choice(["off", "exact", "kernels"]), help="How to compile."),
    click.option("-j", "--jobs", type=click.IntRange(1), metavar="N", help="Run N compilers at once."),
)
_SET = "Give that constant of C++ or Python this value, in the overlay only. FILE:NAME chooses."
what_to_build = together(
    targets_argument,
    repeatable("-D", "--define", metavar="VAR=VALUE", help="Set a CMake cache variable."),
    repeatable("--set", "set", metavar="NAME=VALUE", help=_SET),
    project_options,
)
_CACHE = "Time each call with the device's cache warm, as is the default, or emptied."
_SLOWDOWN = "Refuse a build that is slower by more than this, beyond the margin."
# One for each field of `ReplayOptions`.
how_to_replay = together(
    click.option("--calls", metavar="NAME", help="The recording to replay, or an operator of the catalogue."),
    click.option("--cache", type=click.Choice(["warm", "cold"]), default="warm", help=_CACHE),
    click.option("--device", default="", help="Where to replay, as torch names it: cuda:1. Detected."),
    timeout_option,
    repeatable("--op", "ops", metavar="PATTERN", help="Replay and judge only these ops or functions."),
    click.option("--max-slowdown", type=click.FloatRange(0), metavar="PERCENT", help=_SLOWDOWN),
)
