"""Writes the commands of a setup.py as a build.ninja, in the names that the shared code knows."""

import functools
import json
import os
import re
import shlex
import shutil
from collections import Counter
from collections.abc import Iterator

from buildkit.backends.ninja import editor
from buildkit.backends.ninja.tree import Tree
from buildkit.backends.script.answer import Step
from buildkit.base import digests, files, process
from buildkit.base.errors import Failure
from buildkit.compile.command import SOURCE
from buildkit.compile.settings import SHIM

_RULES = """\
rule CXX_COMPILER__script
  command = $LAUNCHER $FLAGS
  description = Building CXX object $OUTPUT
rule HIP_COMPILER__script
  command = $LAUNCHER $FLAGS
  description = Building HIP object $OUTPUT
rule CXX_LINKER__script
  command = $COMMAND
  description = Linking $OUTPUT
"""
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")
# The shim asks for a depfile itself.
_DEPFILE_FLAGS = ("-MD", "-MMD", "--generate-dependencies-with-compile")
_DEPFILE_OPTIONS = ("-MF", "--dependency-output")


def write(tree: Tree, steps: list[Step]) -> None:
    statements, entries = [], []
    # By the path that the script gave it, where each output is.
    outputs: dict[str, str] = {}
    uses = Counter[str]()
    for step in steps:
        uses[step.output] += 1
        outputs[step.output] = output = _place(tree, step.output, uses[step.output])
        words = [outputs.get(_absolute(step, word), word) for word in _without_depfile(step.words)]
        sources = [word for word in words[1:] if SOURCE.fullmatch(word)]
        if {"-c", "-dc"} & set(words) and len(sources) == 1:
            source = _absolute(step, sources[0])
            rule, variables = _compile(tree, step, words)
            entries.append({"directory": step.folder, "file": source, "command": variables["FLAGS"]})
            needed = [source]
        else:
            rule, variables = "CXX_LINKER__script", _link(tree, step, words, output)
            needed = [path for path in outputs.values() if path != output and _is_used(path, words)]
        statements.append(_statement(tree, rule, output, needed, variables))
    tree.state.folders = sorted({step.folder for step in steps})
    files.write(tree.folder / "build.ninja", _RULES + "".join(statements))
    files.write(tree.folder / editor.FILE, json.dumps(entries))


def _place(tree: Tree, output: str, use: int) -> str:
    """Two extensions may compile one source in two ways, one after the other, to the same object."""
    if not output.endswith(".o"):
        return output
    folder = digests.of_values(os.path.relpath(output, tree.folder), use)[:8]
    return f"{tree.folder}/objects/{folder}/{os.path.basename(output)}"


def _compile(tree: Tree, step: Step, words: list[str]) -> tuple[str, dict[str, str]]:
    count = next(index for index, word in enumerate(words) if os.path.basename(word) not in _LAUNCHERS)
    launcher = [str(tree.project.work.tools / SHIM), f"--in={step.folder}"]
    launcher += (f"--env={name}={value}" for name, value in sorted(step.env.items()))
    launcher += (f"--via={word}" for word in words[:count])
    language = "HIP" if any(word.startswith("--offload-arch") for word in words) else "CXX"
    return f"{language}_COMPILER__script", {
        "LAUNCHER": shlex.join(launcher),
        "FLAGS": shlex.join(words[count:]),
    }


def _link(tree: Tree, step: Step, words: list[str], output: str) -> dict[str, str]:
    is_plain_linker = not re.search(r"nvcc|-fuse-ld|--ld-path", " ".join(words))
    if "-shared" in words and is_plain_linker and _linker_lists(shutil.which("ld", path=tree.env["PATH"])):
        listing = os.path.relpath(
            f"{tree.folder}/{digests.of_values(os.path.relpath(output, tree.folder))[:8]}.link.d", step.folder
        )
        words = [*words, f"-Wl,--dependency-file={listing}"]
    # An archive would keep its old members.
    commands = [["rm", "-f", output]]
    for each, line in [(step, words), *((later, later.words) for later in step.then)]:
        commands += [
            ["cd", each.folder],
            ["env", *(f"{name}={value}" for name, value in each.env.items()), *line],
        ]
    return {"COMMAND": " && ".join(map(shlex.join, commands)), "FOLDER": step.folder}


@functools.cache
def _linker_lists(linker: str | None) -> bool:
    return linker is not None and "dependency-file" in process.run([linker, "--help"]).stdout


def _is_used(output: str, words: list[str]) -> bool:
    name = os.path.basename(output)
    as_library = (f"-l{name.removeprefix('lib').rpartition('.')[0]}", f"-l:{name}")
    return output in words or (not name.endswith(".o") and any(word in as_library for word in words))


def _without_depfile(words: list[str]) -> Iterator[str]:
    rest = iter(words)
    for word in rest:
        if word in _DEPFILE_OPTIONS:
            next(rest, None)
        elif word not in _DEPFILE_FLAGS:
            yield word


def _absolute(step: Step, word: str) -> str:
    return os.path.normpath(os.path.join(step.folder, word))


def _statement(tree: Tree, rule: str, output: str, needed: list[str], variables: dict[str, str]) -> str:
    def named(path: str) -> str:
        return files.relative_to(path, tree.folder) or path

    first, *others = (re.sub(r"[$ :]", r"$\g<0>", named(path)) for path in (output, *needed))
    lines = [f"build {first}: {rule} {' '.join(others)}"]
    lines += (
        f"  {name} = {value.replace('$', '$$')}"
        for name, value in (variables | {"OUTPUT": named(output)}).items()
    )
    if any("\n" in line for line in lines):
        message = f"the command for {os.path.basename(output)} holds a line break, which Ninja cannot pass on"
        raise Failure("configure", message, "Take it out of the flag or the variable.")
    return "\n".join(lines) + "\n"
