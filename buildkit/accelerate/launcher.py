"""The program that Ninja starts for each compile: the shim, with the accelerator behind it.

A cache hit does not pay for importing the accelerator, and a build never imports the shortcuts of a draft.
"""

from buildkit.shim import main as shim
from buildkit.shim.task import Compiled, Task


def main(arguments: list[str]) -> int:
    return shim.main(arguments, _compile, _precompile)


def _compile(task: Task) -> Compiled:
    from buildkit.accelerate import methods

    return methods.compile(task)


def _precompile(task: Task) -> None:
    from buildkit.accelerate.draft import methods

    methods.precompile(task)
