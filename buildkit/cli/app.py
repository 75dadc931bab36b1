"""The `buildkit` group, and the one place that turns errors into exits."""

import importlib
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

import click

from buildkit import __version__
from buildkit.base import debug, secrets, temporary
from buildkit.base.errors import BuildkitError, Failure, UsageError, from_os_error
from buildkit.cli import commands, output
from buildkit.cli.invocation import Invocation

INTERRUPTED = 130


class LazyGroup(click.Group):
    """Imports only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(path.stem for path in Path(commands.__file__).parent.glob("[a-z]*.py"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "-C",
    "directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Run as if started in this folder.",
)
@click.option("--config", type=click.Path(path_type=Path), help="Read this file instead of buildkit.toml.")
@click.option(
    "--debug",
    "is_debug",
    is_flag=True,
    envvar="BUILDKIT_DEBUG",
    help="Say why each thing is not reused, and show the errors that are handled in silence.",
)
@click.version_option(__version__, prog_name="buildkit")
@click.pass_context
def app(context: click.Context, directory: Path | None, config: Path | None, is_debug: bool) -> None:
    """Rebuild, prove, install and pin GPU extension modules.

    \b
    Example:
      buildkit rebuild _rocm_C
    """
    if is_debug:
        debug.listen(lambda text: output.echo(output.labelled("debug", secrets.redact(text)), err=True))
    if directory:
        os.chdir(directory)
    context.obj = Invocation(config)


def run() -> NoReturn:
    secrets.learn(os.environ)
    secrets.learn_from_command(" ".join(sys.argv[1:]))
    temporary.enable()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(app.main(prog_name="buildkit", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        hint = f"See `{context.command_path if context else 'buildkit'} --help`."
        _fail(UsageError("usage", error.format_message(), hint))
    except (KeyboardInterrupt, click.Abort):
        _fail(Failure("interrupted", "interrupted", "Run the command again to continue."), INTERRUPTED)
    except BuildkitError as error:
        _fail(error)
    except OSError as error:
        _fail(from_os_error(error))


def _fail(error: BuildkitError, code: int | None = None) -> NoReturn:
    arguments = sys.argv[1:]
    ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
    output.show_error(error, as_json="--json" in ours)
    sys.exit(code or error.exit_code)
