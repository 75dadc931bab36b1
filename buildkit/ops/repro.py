"""One failure, for someone who has neither the project nor buildkit: a script, or a compile command."""

import pprint
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from buildkit.measure.catalogue import Recipe
from buildkit.ops.bench import Bench
from buildkit.ops.colours import Row
from buildkit.ops.coverage import Coverage
from buildkit.workers.channel import PROBES

_OUTPUTS = ("-o", "-MF", "-MT")
_PREPROCESSED = {
    "hip": "hip-cpp-output",
    "cuda": "cuda-cpp-output",
    "c++": "c++-cpp-output",
    "c": "cpp-output",
}


class Repro(NamedTuple):
    """What was written for a failure. `text` is the script, or the compile command with its output."""

    name: str
    kind: Literal["run", "compile"]
    reason: str
    files: list[Path]
    text: str
    coverage: Coverage | None = None


def script(bench: Bench, entry: Recipe, row: Row) -> str:
    """A script of the code that found the failure, and the case as data: so it cannot run anything else."""
    machine = bench.machine
    spec = bench.spec(entry) | {
        "modules": [*bench.service.modules, *bench.extensions(entry)],
        "device": machine.device,
        "layout": row.layout,
        "ranks": bench.ranks if entry.group else 1,
        "backend": bench.backend if entry.group else "",
    }
    notes = [
        f"{row.name} was {row.colour} on {machine.cards[0].name if machine.cards else machine.device}, "
        f"with torch {machine.torch} and Python {machine.python}:",
        row.reason,
        "",
        f"Inputs ({row.layout}):",
        *(f"  {line}" for line in row.inputs),
        "",
        "Run this file with Python. It exits with 0 only if the result agrees with the reference.",
        "The extension's path, the sizes, the call and the reference are in CASE, at the end.",
    ]
    header = textwrap.indent("\n".join(notes), "# ", lambda line: True)
    runner = (PROBES / "ops_case.py").read_text("utf-8")
    case = pprint.pformat(spec, width=110, sort_dicts=False)
    return f'{header}\n{runner}\n\nCASE = {case}\n\nif __name__ == "__main__":\n    reproduce(CASE)\n'


def preprocessing(command: Sequence[str]) -> list[str]:
    """The compile command, made to print the preprocessed source instead."""
    return ["-E" if word == "-c" else word for word in _without(command, _OUTPUTS)]


def standalone(command: Sequence[str], preprocessed: str) -> list[str]:
    """The compile command for the preprocessed source, which needs no header."""
    words = _without(command, (*_OUTPUTS, "-c", "-I", "-isystem", "-iquote", "-include", "-D", "-U"))
    words = [word for word in words if not word.startswith(("-I", "-D", "-U"))]
    if "-x" in words:
        at = words.index("-x") + 1
        words[at] = _PREPROCESSED.get(words[at], words[at])
    return [*words, "-c", preprocessed, "-o", "repro.o"]


def _without(command: Sequence[str], options: Sequence[str]) -> list[str]:
    """Drops these options, each with the word after it, and the request for a depfile."""
    dropped = {at for index, word in enumerate(command) if word in options for at in (index, index + 1)}
    kept = (word for index, word in enumerate(command) if index not in dropped)
    return [word for word in kept if word not in ("-MD", "-MMD")]
