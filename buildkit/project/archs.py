"""Which archs to build for: given, or read from the cards, but never guessed."""

import os
import re
from collections.abc import Callable, Mapping

from buildkit.base.errors import UsageError
from buildkit.model.preset import Arch, Preset
from buildkit.project import environment
from buildkit.project.advice import NO_DEVICE_CODE
from buildkit.project.cards import Cards
from buildkit.project.config import words

NATIVE = "native"


def named(given: list[str], arch: Arch) -> tuple[list[str], str]:
    """What the user asked for, maybe with `NATIVE` and suffixes; and the variable, if one said it."""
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


def require(found: list[str], given: list[str], preset: Preset, env: Mapping[str, str]) -> None:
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
    """Empty if a card gave another vendor's kind of name, as one that poses as CUDA does."""
    names = {_spelled(name, arch) for name in told}
    return [] if "" in names else sorted(names)


def without_suffixes(names: list[str], arch: Arch | None) -> list[str]:
    return sorted({_split(name, arch)[0] for name in names}) if arch else []


def forms(names: list[str], arch: Arch | None) -> dict[str, str]:
    """The values of a preset's arch placeholders."""
    archs = without_suffixes(names, arch)
    values = {"arch": ";".join(archs), "arch_commas": ",".join(archs)}
    for form, (pattern, replacement) in arch.forms.items() if arch else ():
        assert arch
        suffix = arch.suffixes.get(form, "")
        values[f"arch_{form}"] = ";".join(
            re.sub(pattern, replacement, name) + (suffix if name + suffix in names else "") for name in archs
        )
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
