"""Which archs to build for: given, or read from the cards, but never guessed."""

import glob
import os
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from buildkit.base import process, stats
from buildkit.base.errors import BuildkitError, UsageError
from buildkit.model.preset import Arch, Preset
from buildkit.model.project import Interpreter
from buildkit.project import environment, interpreter
from buildkit.project.advice import NO_DEVICE_CODE
from buildkit.project.config import words
from buildkit.project.facts import Facts, Learned

Env = Mapping[str, str]
NATIVE = "native"
# NVIDIA's machine code (sm) or PTX (compute): major, minor, and a for that chip alone or f for its family.
_NUMBERED = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")
# Machine code does not pass between these chips and any other.
_TEGRA = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1)}


class Cards(NamedTuple):
    """The archs of the cards, as `origin`, the program that was asked, spells them."""

    visible: list[str]
    # With those that a selector hides.
    listed: list[str]
    origin: str


def find_cards(
    preset: Preset, sdk: str | None, python: Interpreter, env: Env, facts: Facts, *, ask_torch: bool = True
) -> Cards:
    """The cards that a service with `env` would see. The vendor's lister comes first, as torch takes seconds."""
    arch = preset.arch
    assert arch
    search_path = os.pathsep.join([f"{sdk}/bin", env.get("PATH", "")])
    lister = shutil.which(arch.lister[0], path=search_path) if arch.lister else None

    def learn() -> Learned:
        cards = _listed(arch, lister, env) if lister else []
        listed, visible = [name for name, _ in cards], _selected(cards, arch, env) if cards else None
        origin, sources = (arch.lister[0], [lister]) if lister else ("", [])
        if visible is None and ask_torch:
            visible = _told_by_torch(preset, python, env)
            origin = origin if visible is None else "torch"
        if not (visible or listed):
            # Not remembered: the driver may be loaded a moment later.
            raise LookupError
        # Too many archs only cost time.
        return (listed if visible is None else visible, listed or visible, origin), sources

    # Cards change with a reboot, with the container, and with the variables that hide or rename them.
    patterns = ["*VISIBLE_DEVICES", *arch.selectors, *arch.same_order, *arch.lister_reads]
    variables = environment.only(env, patterns)
    question = (lister, python.torch, arch, variables, device_nodes(preset), ask_torch, stats.boot())
    try:
        return Cards(*facts.get("cards", question, learn))
    except LookupError:
        return Cards([], [], "")


def device_nodes(preset: Preset) -> list[str]:
    return sorted(node for pattern in preset.device.nodes for node in glob.glob(pattern))


def _listed(arch: Arch, lister: str, env: Env) -> list[tuple[str, str]]:
    """Each card's arch and id."""
    try:
        output = process.run([lister, *arch.lister[1:]], env=env, timeout=60).stdout
    except BuildkitError:
        return []
    return [(row, "") if isinstance(row, str) else row[:2] for row in re.findall(arch.listed, output)]


def _selected(cards: list[tuple[str, str]], arch: Arch, env: Env) -> list[str] | None:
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


def _told_by_torch(preset: Preset, python: Interpreter, env: Env) -> list[str] | None:
    if not (python.torch and preset.torch and re.search(preset.torch, python.torch.flavour)):
        return None
    question = {"type": preset.device.type, "imports": preset.device.imports}
    try:
        answer = interpreter.ask(python.executable, "devices", question, env, timeout=120)
    except BuildkitError:
        return None
    return [device["arch"] for device in answer["devices"]]


def runs_on(code: str, card: str) -> bool:
    """Whether code for one arch runs on a card of another. Features such as `:xnack-` do not count."""
    built, wanted = _NUMBERED.fullmatch(code), _NUMBERED.fullmatch(card)
    if not (built and wanted):
        return code.partition(":")[0] == card.partition(":")[0]
    made_for, chip = (int(built[2]), int(built[3])), (int(wanted[2]), int(wanted[3]))
    if built[4] == "a":
        return made_for == chip and wanted[4] != "f"
    if built[1] == "compute" and not built[4]:
        # The driver compiles it for any later card.
        return made_for <= chip
    return made_for == chip or (made_for < chip and made_for[0] == chip[0] and not {made_for, chip} & _TEGRA)


def lacking(wanted: list[str], present: Collection[str]) -> list[str]:
    """Those of the wanted cards on which none of the present code runs."""
    return [card for card in wanted if not any(runs_on(code, card) for code in present)]


def named(given: list[str], arch: Arch) -> tuple[list[str], str]:
    """The archs that the user named, maybe `NATIVE` or with suffixes; and the variable that named them, if any."""
    names = given or words(os.environ.get(arch.variable or "", ""))
    variable = "" if given or not names else str(arch.variable)
    result = set()
    for name in names:
        if not (spelled := NATIVE if name.lower() == NATIVE else _spelled(name, arch)):
            hint = f"Give a name such as {arch.example}, or {NATIVE}, or choose the preset that fits."
            raise UsageError("arch", f"{variable or 'arch'}: '{name}' is no arch of this preset", hint)
        result.add(spelled)
    return sorted(result), variable


def choose(
    given: list[str], preset: Preset, *, preset_named: bool, detect: Callable[[], Cards]
) -> tuple[list[str], str]:
    """The archs with their suffixes, and how they were found."""
    arch = preset.arch
    if not arch:
        return [], ""
    names, variable = named(given, arch)
    if names and NATIVE not in names:
        return names, f"${variable}" if variable else ""
    cards = detect()
    if names:
        found = of_cards(cards.visible, arch)
        return (sorted({*names, *found} - {NATIVE}), f"{NATIVE}, by {cards.origin}") if found else ([], "")
    # A build is often kept off the cards by hiding them all.
    if found := of_cards(cards.visible or cards.listed, arch):
        return found, cards.origin
    return (arch.default, "the preset's default") if preset_named else ([], "")


def require(found: list[str], given: list[str], preset: Preset, env: Env) -> None:
    """Refuses to go on without an arch, unless the preset needs none."""
    arch = preset.arch
    if not arch or found:
        return
    message = f"no {preset.description} device told its arch"
    hint = f'Name it: --arch {arch.example}, or arch = "{arch.example}" in buildkit.toml.'
    if NATIVE in named(given, arch)[0]:
        message = f'arch is "{NATIVE}", but {message}'
        if hiding := environment.only(env, [*arch.selectors, "*_VISIBLE_DEVICES"]):
            message += " with " + " ".join(f"{name}={value!r}" for name, value in hiding.items())
            hint += " Or let that variable show a card."
        raise UsageError("arch", message, hint)
    if not arch.optional:
        raise UsageError("arch", f"{message}, and buildkit does not guess", f"{hint} {NO_DEVICE_CODE}")


def of_cards(told: list[str], arch: Arch) -> list[str]:
    """The cards' archs as usually spelled; none if one has another vendor's kind of name, as CUDA's mimics do."""
    names = {_spelled(name, arch) for name in told}
    return [] if "" in names else sorted(names)


def without_suffixes(names: list[str], arch: Arch | None) -> list[str]:
    return sorted({_split(name, arch)[0] for name in names}) if arch else []


def forms(names: list[str], arch: Arch | None) -> dict[str, str]:
    """The values of a preset's arch placeholders."""
    archs = without_suffixes(names, arch)
    values = {"arch": ";".join(archs), "arch_commas": ",".join(archs)}
    for form, (pattern, replacement) in arch.forms.items() if arch else ():
        suffix = arch.suffixes.get(form, "") if arch else ""
        spelled = (re.sub(pattern, replacement, name) + suffix * (name + suffix in names) for name in archs)
        values[f"arch_{form}"] = ";".join(spelled)
    return values


def _spelled(given: str, arch: Arch) -> str:
    """The usual spelling, or "" if it is no arch."""
    name, suffix = _split(given, arch)
    name = name.lower()
    for pattern, replacement in arch.spellings:
        name = re.sub(pattern, replacement, name)
    return name + suffix if re.fullmatch(arch.pattern, name) else ""


def _split(name: str, arch: Arch) -> tuple[str, str]:
    suffix = next((each for each in arch.suffixes.values() if name.lower().endswith(each.lower())), "")
    return name[: len(name) - len(suffix)], suffix
