"""The options and the report that `verify`, `run` and `compare` share."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from buildkit.base.errors import UsageError, suggest
from buildkit.cli import completion, output
from buildkit.cli.invocation import Decorator, flag, repeatable, together

if TYPE_CHECKING:
    from buildkit.model.gate import Gate
    from buildkit.verify.gates import GateOptions

COLOURS = {"pass": "green", "fail": "red", "unproven": "yellow"}

_TARGET = "Judge only this target of the build."
target_option = repeatable(
    "--target", "targets", metavar="TARGET", shell_complete=completion.targets, help=_TARGET
)
subject_options = together(
    flag("--pinned", help="Judge the pinned build as it was stored, whatever the checkout holds."),
    repeatable("--op", "ops", metavar="NAME", help="Gate 4: an op that must have a kernel."),
)


def evidence_options(*, must_exist: bool) -> Decorator:
    trace = click.Path(exists=must_exist, path_type=Path)
    results = click.Path(exists=must_exist, dir_okay=False, path_type=Path)
    kernel = "Gate 6: a kernel that the trace must show. By default, one that the build changed."
    require = "Fail if gates 1 to N are unproven."
    return together(
        repeatable(
            "--trace", "traces", type=trace, help="Gate 6: a torch profiler trace, or a folder of them."
        ),
        repeatable("--kernel", "kernels", metavar="NAME", help=kernel),
        repeatable("--expect", metavar="KEY=VALUE", help="Gate 6: such as shape='(1, 4096)'."),
        repeatable("--results", type=results, help="Gate 7: what `vllm bench serve --save-result` wrote."),
        click.option("--require", type=click.IntRange(0, 7), default=0, metavar="N", help=require),
    )


def options_from(given: dict[str, Any]) -> "GateOptions":
    from buildkit.verify.gates import GateOptions
    from buildkit.verify.launches import KEYS

    expect = {}
    for pair in given["expect"]:
        key, _, value = pair.partition("=")
        if not key.isidentifier() or not value:
            hint = "Write it as --expect shape='(1, 4096)'."
            raise UsageError("usage", f"--expect {pair} is no KEY=VALUE", hint)
        if given["traces"] and not given.get("logs", True) and key not in KEYS:
            raise UsageError("usage", f"a trace has no field '{key}'", suggest(key, KEYS))
        expect[key] = value
    if given["kernels"] and not given["traces"]:
        raise UsageError("usage", "--kernel needs a trace to look in", "Add --trace FILE.")
    return GateOptions(**{**given, "expect": expect})


def show(gates: Sequence["Gate"], *, err: bool = False) -> None:
    for gate in gates:
        status = click.style(f"{gate.status:<8}", fg=COLOURS[gate.status], bold=True)
        head = f"{gate.number} {gate.name:<8}  {status}  "
        lines = "\n".join(gate.evidence)
        output.echo(head + lines.replace("\n", "\n" + " " * len(click.unstyle(head))), err=err)


def summary(gates: Sequence["Gate"]) -> str:
    unproven = [str(gate.number) for gate in gates if gate.status == "unproven"]
    if not unproven:
        return "all seven gates pass"
    return f"no gate fails; {'gates' if len(unproven) > 1 else 'gate'} {', '.join(unproven)} unproven"
