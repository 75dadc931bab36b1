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

INTERRUPTED = 130
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_DEBUG = "Say why each thing is not reused, and show the errors that are handled in silence."
# Every command, under the step of the user's loop that it serves. Each line fits a screen of 80 columns.
STEPS = {
    "Set up": {
        "init": "Write a buildkit.toml from what is detected.",
        "doctor": "Find what will go wrong, and say how to fix it.",
        "bench": "Measure what this machine's disks cost.",
        "ops": "Find out which operators compile, run, and run fast.",
    },
    "Edit and try": {
        "record": "Keep a program's calls of the extension, to replay them.",
        "try": "Try an edit in seconds, on a draft that is never installed.",
        "sweep": "Build every combination of some values, and rank them.",
    },
    "Build and install": {
        "rebuild": "Build the checkout, prove it, install it and pin it.",
        "watch": "Rebuild on every save.",
        "status": "Compare what is edited, built and installed.",
        "audit": "Check the pinned build against a clean, plain one.",
    },
    "Check the service": {
        "verify": "Prove that a request ran the code that was edited.",
        "run": "Start the service, run a workload, and judge all seven gates.",
        "compare": "Say whether one build is right and faster, against another.",
    },
    "Look at builds": {
        "history": "List the stored builds.",
        "show": "Show a build and its evidence.",
        "diff": "Show how two builds differ.",
        "kernels": "List a build's kernels, with their registers and spills.",
    },
    "Go back and hand on": {
        "name": "Name a build, which also keeps it from gc.",
        "use": "Install a stored or an exported build.",
        "rollback": "Install the build that was pinned before.",
        "restore": "Put the environment back as it was before buildkit.",
        "export": "Write a build as one file, for another machine.",
        "gc": "Remove old builds, and trim the caches.",
    },
}
# The modules of `commands/` that hold several, each as NAME_command. `try` and `status` stay alone, to start fast.
GROUPED = {
    "set_up": ("init", "doctor", "bench"),
    "rebuild": ("rebuild", "watch", "audit"),
    "service": ("verify", "run", "compare"),
    "look": ("history", "show", "diff"),
    "go_back": ("name", "use", "rollback", "restore", "export", "gc"),
}


class LazyGroup(click.Group):
    """A group that imports only the module of the command that is run, and none for its help."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(name for step in STEPS.values() for name in step)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.list_commands(ctx)))
        for title, step in STEPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in step.items()])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        group = next((module for module, names in GROUPED.items() if cmd_name in names), None)
        module = importlib.import_module(f"{commands.__name__}.{group or cmd_name}")
        command: click.Command = getattr(module, f"{cmd_name}_command" if group else "command")
        return command


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("-C", "directory", type=_FOLDER, help="Run as if started in this folder.")
@click.option("--config", type=click.Path(path_type=Path), help="Read this file instead of buildkit.toml.")
@click.option("--debug", "is_debug", is_flag=True, envvar="BUILDKIT_DEBUG", help=_DEBUG)
@click.version_option(__version__, prog_name="buildkit")
@click.pass_context
def app(context: click.Context, directory: Path | None, config: Path | None, is_debug: bool) -> None:
    """Rebuild, prove, install and pin GPU extension modules.

    \b
    Example:
      buildkit rebuild _rocm_C
    """
    if is_debug:
        debug.listen(lambda text: output.say("debug", secrets.redact(text), err=True))
    if directory:
        os.chdir(directory)
    context.obj = config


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
