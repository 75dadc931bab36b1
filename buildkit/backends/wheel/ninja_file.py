"""Writes the steps of a project's script as a Ninja file, in the names that the shared code knows."""

import json
import os
import re
import shlex
from collections.abc import Sequence

from buildkit.backends.ninja import editor, ninja_log
from buildkit.backends.ninja.tree import Tree
from buildkit.backends.wheel.answer import Step
from buildkit.backends.wheel.steps import Ended
from buildkit.base import files

# With `generator`, Ninja does not run a command again only because someone else ran it.
_RULES = "".join(
    f"rule {rule}__script\n  command = {command}\n  description = {description} $OUTPUT\n  generator = 1\n"
    for rule, command, description in (
        ("CXX_COMPILER", "$LAUNCHER $FLAGS", "Building CXX object"),
        ("HIP_COMPILER", "$LAUNCHER $FLAGS", "Building HIP object"),
        ("CXX_LINKER", "$COMMAND", "Linking"),
    )
)


def text(tree: Tree, steps: Sequence[Step]) -> str:
    """The steps that have one output are one command: a link, and then `strip`."""
    by_output: dict[str, list[Step]] = {}
    statements = {}
    for step in steps:
        by_output.setdefault(step.output, []).append(step)
        same = by_output[step.output]
        if step.source:
            statements[step.output] = _statement(tree, step.output, [step.source], *_compile(step))
        else:
            needed = [path for path in by_output if path != step.output and _uses(same[0], path)]
            statements[step.output] = _statement(tree, step.output, needed, "CXX_LINKER__script", _link(same))
    return _RULES + "".join(statements.values())


def write(tree: Tree, steps: Sequence[Step]) -> None:
    files.write(tree.folder / "build.ninja", text(tree, steps))


def write_for_editors(tree: Tree, steps: Sequence[Step]) -> None:
    compiles = (step for step in steps if step.source.startswith(f"{tree.project.work.overlay}/"))
    entries = [{"directory": s.folder, "file": s.source, "command": shlex.join(s.words)} for s in compiles]
    files.write(tree.folder / editor.FILE, json.dumps(entries))


def log_entries(tree: Tree, steps: Sequence[Ended], start: float) -> dict[str, ninja_log.LogEntry]:
    """As Ninja would have noted these, had it run them."""
    return {
        name_of(tree, each.step.output): ninja_log.LogEntry(
            int((each.step.began - start) * 1000),
            max(int((each.time - start) * 1000), 0),
            os.stat(each.step.output).st_mtime_ns,
            "0",
        )
        for each in steps
    }


def name_of(tree: Tree, path: str) -> str:
    return files.relative_to(path, tree.folder) or path


def _compile(step: Step) -> tuple[str, dict[str, str]]:
    shim, *via = step.launcher
    variables = (f"--env={name}" + ("" if value is None else f"={value}") for name, value in step.env.items())
    language = "HIP" if any(word.startswith("--offload-arch") for word in step.words) else "CXX"
    launcher = shlex.join([shim, f"--in={step.folder}", *variables, *via])
    return f"{language}_COMPILER__script", {"LAUNCHER": launcher, "FLAGS": shlex.join(step.words)}


def _link(steps: Sequence[Step]) -> dict[str, str]:
    commands = [["rm", "-f", steps[0].output]]  # An archive would keep its old members.
    for step in steps:
        removed = (f"--unset={name}" for name, value in step.env.items() if value is None)
        given = (f"{name}={value}" for name, value in step.env.items() if value is not None)
        commands += [["cd", step.folder], ["env", *removed, *given, *step.words]]
    return {"COMMAND": " && ".join(map(shlex.join, commands)), "FOLDER": steps[0].folder}


def _uses(step: Step, output: str) -> bool:
    name = os.path.basename(output)
    as_library = (
        () if name.endswith(".o") else (f"-l{name.removeprefix('lib').rpartition('.')[0]}", f"-l:{name}")
    )
    return any(
        word in as_library
        or (word.endswith(name) and os.path.normpath(os.path.join(step.folder, word)) == output)
        for word in step.words
    )


def _statement(tree: Tree, output: str, needed: list[str], rule: str, variables: dict[str, str]) -> str:
    first, *others = (re.sub(r"[$ :]", r"$\g<0>", name_of(tree, path)) for path in (output, *needed))
    lines = [f"build {first}: {rule} {' '.join(others)}"]
    for name, value in (variables | {"OUTPUT": name_of(tree, output)}).items():
        lines.append(f"  {name} = {value.replace('$', '$$')}".replace("\n", " "))
    return "\n".join(lines) + "\n"
