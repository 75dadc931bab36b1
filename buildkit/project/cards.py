"""The cards that the service would see, and their archs."""

import glob
import os
import re
import shutil
from typing import NamedTuple

from buildkit.base import process
from buildkit.base.errors import BuildkitError
from buildkit.model.preset import Arch, Preset
from buildkit.model.project import Interpreter
from buildkit.project import environment, interpreter
from buildkit.project.facts import Facts, Learned

_BOOT_ID = "/proc/sys/kernel/random/boot_id"


class Cards(NamedTuple):
    """Archs as `origin`, the program that was asked, spells them."""

    visible: list[str]
    # With those that a selector hides.
    listed: list[str]
    origin: str


def find(
    preset: Preset,
    sdk: str | None,
    python: Interpreter,
    env: dict[str, str],
    facts: Facts,
    *,
    ask_torch: bool = True,
) -> Cards:
    """`env` is the service's. The vendor's lister comes first, as torch takes seconds to answer."""
    arch = preset.arch
    assert arch
    search_path = os.pathsep.join([f"{sdk}/bin", env.get("PATH", "")])
    lister = shutil.which(arch.lister[0], path=search_path) if arch.lister else None

    def learn() -> Learned:
        cards = _listed(arch, lister, env) if lister else []
        listed, visible = [name for name, _ in cards], _selected(cards, arch, env) if cards else None
        origin, sources = (arch.lister[0], [lister]) if lister else ("", [])
        if (
            visible is None
            and (told := _told_by_torch(preset, python, env) if ask_torch else None) is not None
        ):
            visible, origin = told, "torch"
        if not (visible or listed):
            # Not remembered: the driver may be loaded a moment later.
            raise LookupError
        # Too many archs only cost time.
        return (listed if visible is None else visible, listed or visible, origin), sources

    # Cards change with a reboot, with the container, and with the variables that hide or rename them.
    variables = environment.only(
        env, ["*VISIBLE_DEVICES", *arch.selectors, *arch.same_order, *arch.lister_reads]
    )
    with open(_BOOT_ID) as boot:
        question = (lister, python.torch, arch, variables, nodes(preset), ask_torch, boot.read())
    try:
        return Cards(*facts.get("cards", question, learn))
    except LookupError:
        return Cards([], [], "")


def nodes(preset: Preset) -> list[str]:
    return sorted(node for pattern in preset.device.nodes for node in glob.glob(pattern))


def _listed(arch: Arch, lister: str, env: dict[str, str]) -> list[tuple[str, str]]:
    """Each card's arch and id."""
    try:
        output = process.run([lister, *arch.lister[1:]], env=env, timeout=60).stdout
    except BuildkitError:
        return []
    return [(row, "") if isinstance(row, str) else row[:2] for row in re.findall(arch.listed, output)]


def _selected(cards: list[tuple[str, str]], arch: Arch, env: dict[str, str]) -> list[str] | None:
    """The archs of the cards that the selector leaves; None if only the runtime can tell."""
    names = [name for name, _ in cards]
    selection = next((env[variable] for variable in arch.selectors if variable in env), None)
    if selection is None:
        return names
    order_is_known = len(set(names)) == 1 or arch.same_order.items() <= env.items()
    chosen = []
    for word in selection.split(","):
        # Runtimes drop the first entry that names no card, and all that follow it.
        if not word or re.fullmatch(r"-\d+", word) or (word.isdecimal() and int(word) >= len(cards)):
            break
        if word.isdecimal() and order_is_known:
            chosen.append(names[int(word)])
        elif len(matches := [name for name, identity in cards if identity.startswith(word)]) == 1:
            chosen += matches
        else:
            return None
    return chosen


def _told_by_torch(preset: Preset, python: Interpreter, env: dict[str, str]) -> list[str] | None:
    if not (python.torch and preset.torch and re.search(preset.torch, python.torch.flavour)):
        return None
    question = {"type": preset.device.type, "imports": preset.device.imports}
    try:
        answer = interpreter.ask(python.executable, "devices", question, env, timeout=120)
    except BuildkitError:
        return None
    return [device["arch"] for device in answer["devices"]]
