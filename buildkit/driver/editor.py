"""A compile_commands.json for editors, which names the checkout's files instead of the work dir's."""

import json
import shlex

from buildkit.base import files
from buildkit.driver.origins import Origins
from buildkit.driver.tree import Tree

FILE = "compile_commands.json"


def write_compile_commands(tree: Tree, origins: Origins) -> None:
    project, theirs = tree.project, tree.folder / FILE
    ours = project.state_dir / FILE
    stamp = tree.folder / "buildkit.editor"
    if not theirs.exists():
        return
    # Translations decide which file stands for which, and change less often than this is called.
    version = repr(
        (theirs.stat().st_mtime_ns, [sorted(known.generated) for known in tree.state.translations.values()])
    )
    if ours.exists() and stamp.exists() and stamp.read_text() == version:
        return
    entries = [_entry(tree, origins, entry) for entry in json.loads(theirs.read_bytes())]
    files.write_if_changed(ours, json.dumps(entries, indent=1))
    stamp.write_text(version)


def _entry(tree: Tree, origins: Origins, entry: dict[str, str]) -> dict[str, object]:
    project = tree.project

    def in_checkout(word: str) -> str:
        return word.replace(str(project.work.overlay), str(project.checkout))

    source = entry["file"]
    file = in_checkout(_untranslated(tree, origins, source))
    arguments = []
    for word in shlex.split(entry["command"]):
        for known in tree.state.translations.values():
            if word == f"-I{known.output_folder}":
                arguments.append(in_checkout(f"-I{known.source_folder}"))
                break
        arguments.append(file if word == source else in_checkout(word))
    return {"directory": entry["directory"], "file": file, "arguments": arguments}


def _untranslated(tree: Tree, origins: Origins, source: str) -> str:
    """Also for the targets that were never built, which have no translation yet."""
    origin = origins.in_overlay(source)
    if (
        origin != source
        and origin.endswith(".hip")
        and origins.name(source) not in tree.prints.snapshot.files
    ):
        return origin.removesuffix(".hip") + ".cu"
    return origin
