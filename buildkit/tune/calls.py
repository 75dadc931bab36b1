"""The calls to replay: a recording's, or those that the catalogue's recipes make."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from buildkit.base.errors import UsageError, some
from buildkit.measure.catalogue import Catalogue, Recipe
from buildkit.model.record import Record
from buildkit.model.replay import Call
from buildkit.session import Session
from buildkit.store import recordings
from buildkit.tune import record

# Records a recipe's call, given its sizes for each kind of device and a folder. Returns why it failed, if it did.
RecordRecipe = Callable[[dict[str, Any], dict[str, Any], Path], str]


class CallSource(NamedTuple):
    name: str
    calls: list[Call]
    data: Path


def require(session: Session, build: Record, word: str | None) -> str | list[Recipe]:
    """The name of a recording, or the recipes that stand in for one. It is quick, and so is asked before a compile."""
    store = session.store
    ops = {op for target in build.targets.values() for op in target.evidence.ops}
    name = word or recordings.latest(store)
    if name and name in recordings.names(store):
        recordings.load(store, name)
        return name
    if not (ops or word):
        message = f"there is no recording, and build {build.id} registers no torch op for which a recipe could stand in"
        raise UsageError("not-torch-ops", message, "Make one with `buildkit record -- COMMAND`.")
    recipes: list[Recipe] = []
    with contextlib.suppress(UsageError):
        entries = (each for each in Catalogue().select([word] if word else []) if each.operator in ops)
        recipes = [each for each in entries if each.call and not (each.group or each.untested)]
    if word and not recipes:
        recordings.load(store, word)
    if not recipes:
        message = f"there is no recording, and the catalogue has no recipe for {some(sorted(ops), 3)}"
        raise UsageError("unknown-recording", message, "Make one with `buildkit record -- COMMAND`.")
    return recipes


@contextlib.contextmanager
def chosen(session: Session, build: Record, word: str | None, make: RecordRecipe) -> Iterator[CallSource]:
    found, store = require(session, build, word), session.store
    if isinstance(found, str):
        data = recordings.folder_of(store, found) / recordings.DATA
        yield CallSource(found, recordings.load(store, found).calls, data)
        return
    note = "the catalogue's recipes stand in for a recording: their shapes are not your model's"
    session.events.once("note", note)
    catalogue, lacking = Catalogue(), []
    with record.scratch() as folder:
        for recipe in found:
            sizes = {
                "cpu": {"sizes": catalogue.sizes("CPU", {}), "dtype": _dtype(recipe, "float32")},
                "other": {"sizes": catalogue.sizes("", {}), "dtype": _dtype(recipe, "float16")},
            }
            if reason := make(catalogue.recipe(recipe), sizes, folder):
                lacking.append(Call(recipe.operator, {}, [], lacks=f"its recipe failed: {reason}"))
        yield CallSource(word or "the catalogue", record.collect(folder) + lacking, folder / recordings.DATA)


def _dtype(recipe: Recipe, usual: str) -> str:
    return usual if usual in recipe.dtypes or not recipe.dtypes else recipe.dtypes[0]
