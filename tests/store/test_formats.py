"""What a release stored opens, whole, in every later one. The samples are never regenerated."""

import json
from pathlib import Path

import msgspec
import pytest

from buildkit.base import documents
from buildkit.install.originals import Ledger
from buildkit.install.transaction import Journal
from buildkit.model.gate import Run
from buildkit.model.record import Pin, Record
from buildkit.store import objects
from buildkit.store.builds import Identity, LookedFor, Name
from buildkit.store.confirmations import Confirmation, Difference
from buildkit.store.pins import PinNote

SHAPES = {
    "confirmation": Confirmation,
    "difference": Difference,
    "inputs": objects.InputList,
    "journal": Journal,
    "looked-for": LookedFor,
    "name": Name,
    "originals": Ledger,
    "pin": Pin,
    "pin-note": PinNote,
    "record": Record,
    "run": Run,
    "store": Identity,
}


def holds(loaded, stored):
    """A later release may add keys."""
    if isinstance(stored, dict):
        return all(holds(loaded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(holds, loaded, stored))
    return loaded == stored


@pytest.mark.parametrize("name", SHAPES)
def test_format_1_opens_whole(name):
    path = Path(__file__).with_name("samples") / "format-1" / f"{name}.json"
    stored = json.loads(path.read_text())
    del stored["format"], stored["checksum"]
    assert holds(msgspec.to_builtins(documents.load(path, SHAPES[name])), stored)


def test_inputs_keep_their_spelling():
    stored = documents.load(Path(__file__).with_name("samples") / "format-1/inputs.json", objects.InputList)
    more = [
        "./",
        "/",
        "/usr/",
        "//*.h",
        ".//**/a.txt",
        "./a//[b]",
        "/usr//lib*",
        "/proc/cpuinfo",
        "$A*",
        "=$CC",
    ]
    stored.digests.update(
        dict.fromkeys([*more, '![".", "describe", "a//b"]', "=source file names"], "digest")
    )
    parsed = objects.parse_inputs(stored)
    outside, rest = (objects.spell_inputs(parsed, outside=flag) for flag in (True, False))
    assert (outside.digests | rest.digests, outside.readers | rest.readers) == (
        stored.digests,
        stored.readers,
    )
