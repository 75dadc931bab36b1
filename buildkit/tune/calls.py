"""The calls to replay: a recording's, or those that the catalogue's recipes make."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from buildkit.base.errors import UsageError, some, suggest
from buildkit.measure.catalogue import Catalogue, Recipe
from buildkit.model.config import CheckConfig
from buildkit.model.record import Record
from buildkit.model.replay import Call, Recording, ReplayOptions, name_of
from buildkit.probes.ops import op_names
from buildkit.session import Session
from buildkit.store import recordings
from buildkit.tune import record

# Records a recipe's call, given its sizes for each kind of device and a folder. Returns why it failed, if it did.
RecordRecipe = Callable[[dict[str, Any], dict[str, Any], Path], str]


class Source(NamedTuple):
    """A recording, or the recipes that stand in for one."""

    name: str
    recording: Recording | None
    recipes: list[Recipe]


class Chosen(NamedTuple):
    """Those of a source's calls that `--op` asks for."""

    name: str
    calls: list[Call]
    data: Path
    # By op: how its results are checked; and why none of its calls can be replayed, if so.
    checks: dict[str, CheckConfig]
    barred: dict[str, str]

    def usable(self) -> list[Call]:
        return [call for call in self.calls if not (call.lacks or call.op in self.barred)]


def require(session: Session, build: Record, word: str | None) -> Source:
    """Finds the source that `--calls` names. That is quick, and so is done before a compile."""
    store, ops = session.store, _ops_of(build)
    name = word or recordings.latest(store)
    if name and name in recordings.names(store):
        return Source(name, recordings.load(store, name), [])
    if not (ops or word):
        message = f"there is no recording, and build {build.id} registers no torch op for which a recipe could stand in"
        raise UsageError("not-torch-ops", message, "Make one with `buildkit record -- COMMAND`.")
    recipes: list[Recipe] = []
    with contextlib.suppress(UsageError):
        entries = (each for each in Catalogue().select([word] if word else []) if each.operator in ops)
        recipes = [each for each in entries if each.call and not (each.group or each.untested)]
    if word and not recipes:
        recordings.load(store, word)  # Raises, with the nearest names.
    if not recipes:
        message = f"there is no recording, and the catalogue has no recipe for {some(sorted(ops), 3)}"
        raise UsageError("unknown-recording", message, "Make one with `buildkit record -- COMMAND`.")
    return Source(word or "the catalogue", None, recipes)


@contextlib.contextmanager
def chosen(session: Session, build: Record, options: ReplayOptions, make: RecordRecipe) -> Iterator[Chosen]:
    """Gives the calls to replay against a build. The data of recipes lasts as long as the block."""
    name, recording, recipes = require(session, build, options.calls)
    with contextlib.ExitStack() as stack:
        folder = (
            recordings.folder_of(session.store, name) if recording else stack.enter_context(record.scratch())
        )
        found = recording.calls if recording else _of_recipes(session, recipes, make, folder)
        calls = _matching(found, options.ops, name)
        checks = {op: _check_for(session, op, calls) for op in {call.op for call in calls}}
        # Only importing a build tells whether it has a function.
        missing = {call.op for call in calls if not call.is_function} - _ops_of(build)
        barred = dict.fromkeys(missing, f"{name_of(build.id)} has no such op")
        barred |= {op: "the config says to skip it" for op, check in checks.items() if check.skip}
        yield Chosen(name, calls, folder / recordings.DATA, checks, barred)


def _ops_of(build: Record) -> set[str]:
    return {op for target in build.targets.values() for op in target.evidence.ops}


def _of_recipes(session: Session, recipes: list[Recipe], make: RecordRecipe, folder: Path) -> list[Call]:
    note = "the catalogue's recipes stand in for a recording: their shapes are not your model's"
    session.events.once("note", note)
    catalogue, lacking = Catalogue(), []
    for recipe in recipes:
        sizes = {
            "cpu": {"sizes": catalogue.sizes("CPU", {}), "dtype": _dtype(recipe, "float32")},
            "other": {"sizes": catalogue.sizes("", {}), "dtype": _dtype(recipe, "float16")},
        }
        if reason := make(catalogue.recipe(recipe), sizes, folder):
            lacking.append(Call(recipe.operator, {}, [], lacks=f"its recipe failed: {reason}"))
    return record.collect(folder) + lacking


def _matching(calls: list[Call], patterns: Sequence[str], source: str) -> list[Call]:
    ops = {call.op for call in calls}
    for pattern in patterns:
        if not any(op_names.matches(op, [pattern]) for op in ops):
            message = f"'{source}' has no call of an op that matches {pattern}"
            raise UsageError("no-calls", message, suggest(pattern, (op.rpartition(":")[2] for op in ops)))
    return [call for call in calls if op_names.matches(call.op, patterns or ["*"])]


def _check_for(session: Session, op: str, calls: list[Call]) -> CheckConfig:
    tables = session.project.config.check.items()
    check = next((table for pattern, table in tables if op_names.matches(op, [pattern])), CheckConfig())
    arguments = {name for call in calls if call.op == op for name in call.arguments}
    for name in check.scratch:
        if arguments and name not in arguments:
            message = f"check: scratch: {op} has no argument '{name}'"
            raise UsageError("config", message, suggest(name, arguments))
    return check


def _dtype(recipe: Recipe, usual: str) -> str:
    return usual if usual in recipe.dtypes or not recipe.dtypes else recipe.dtypes[0]
