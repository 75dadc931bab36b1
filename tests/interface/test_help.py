"""`buildkit --help` has every command under a step of the user's loop, with a whole sentence."""

import importlib
import subprocess
import sys
from pathlib import Path

import click
import pytest

from buildkit.cli import commands
from buildkit.cli.app import STEPS, app

SUMMARIES = [pair for step in STEPS.values() for pair in step.items()]


def test_every_command_is_in_one_group():
    defined = []
    for path in Path(commands.__file__).parent.glob("[a-z]*.py"):
        members = vars(importlib.import_module(f"{commands.__name__}.{path.stem}"))
        own = {key: each for key, each in members.items() if key == "command" or key.endswith("_command")}
        assert own, path
        for key, command in own.items():
            defined.append(path.stem if key == "command" else key.removesuffix("_command"))
            assert app.get_command(None, defined[-1]) is command
    assert sorted(name for name, _ in SUMMARIES) == sorted(defined)


def test_the_help_gives_each_a_whole_line_and_imports_none():
    code = "import sys; from buildkit.cli.app import app\n"
    code += "app(['--help'], standalone_mode=False); print(*sys.modules)"
    screen = subprocess.check_output([sys.executable, "-c", code], env={"COLUMNS": "80"}, text=True)
    *lines, modules = (" ".join(line.split()) for line in screen.splitlines())
    assert {f"{title}:" for title in STEPS} <= set(lines)
    for name, summary in SUMMARIES:
        assert f"{name} {summary}" in lines and summary.index(".", -2) == len(summary) - 1
    assert "buildkit.cli.commands." not in modules and "msgspec" not in modules


@pytest.mark.parametrize("name", [None, "ops", "bench"])
def test_a_narrow_screen_cuts_no_summary(name):
    group = app.get_command(None, name) if name else app
    screen = group.get_help(click.Context(group, terminal_width=50))
    assert "..." not in screen.partition("Options:")[2]
