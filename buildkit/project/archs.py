"""Which archs to build for: given, or read from the device, but never guessed."""

import os
import re
import shutil
from collections.abc import Callable

from buildkit.base import process
from buildkit.base.errors import BuildkitError, UsageError
from buildkit.model.preset import Arch, Preset
from buildkit.project.config import words
from buildkit.project.facts import Facts, Learned

_BOOT_ID = "/proc/sys/kernel/random/boot_id"


def choose(
    given: list[str], preset: Preset, *, preset_named: bool, detect: Callable[[Arch], tuple[list[str], str]]
) -> tuple[list[str], str]:
    """The archs, and how they were found."""
    arch = preset.arch
    if not arch:
        return [], ""
    if given:
        return normalised(given, arch, "arch"), ""
    if arch.variable and (named := words(os.environ.get(arch.variable, ""))):
        return normalised(named, arch, arch.variable), f"${arch.variable}"
    found, origin = detect(arch)
    if found:
        return normalised(found, arch, origin), origin
    return (arch.default, "the preset's default") if preset_named else ([], "")


def require(found: list[str], preset: Preset) -> None:
    if preset.arch and not (found or preset.arch.optional):
        raise UsageError(
            "arch",
            f"no {preset.description} device told its arch, and buildkit does not guess",
            f'Name it: --arch {preset.arch.example}, or arch = "{preset.arch.example}" in buildkit.toml.',
        )


def normalised(names: list[str], arch: Arch, origin: str) -> list[str]:
    result = []
    for given in names:
        name = given.lower()
        for pattern, replacement in arch.spellings:
            name = re.sub(pattern, replacement, name)
        if not re.fullmatch(arch.pattern, name):
            hint = f"Give a name such as {arch.example}, or choose the preset that fits."
            raise UsageError("arch", f"{origin}: '{given}' is no arch of this preset", hint)
        result.append(name)
    return sorted(set(result))


def forms(archs: list[str], arch: Arch | None) -> dict[str, str]:
    """The values of a preset's arch placeholders."""
    values = {"arch": ";".join(archs), "arch_commas": ",".join(archs)}
    for form, (pattern, replacement) in arch.forms.items() if arch else ():
        values[f"arch_{form}"] = ";".join(re.sub(pattern, replacement, name) for name in archs)
    return values


def from_devices(
    arch: Arch, sdk: str | None, env: dict[str, str], ask_torch: Callable[[], list[str]], facts: Facts
) -> tuple[list[str], str]:
    search_path = os.pathsep.join([f"{sdk}/bin", env.get("PATH", "")])
    lister = shutil.which(arch.lister[0], path=search_path) if arch.lister else None

    def learn() -> Learned:
        for origin, ask in ((arch.lister[0] if lister else "", ask_lister), ("torch", ask_torch)):
            try:
                if origin and (found := ask()):
                    return (found, origin), [lister] if lister else []
            except BuildkitError:
                continue
        raise LookupError

    def ask_lister() -> list[str]:
        assert lister
        return re.findall(arch.listed, process.run([lister, *arch.lister[1:]], env=env, timeout=60).stdout)

    # Cards change with a reboot, or with the variables that hide some of them.
    visible = sorted(item for item in env.items() if item[0].endswith("VISIBLE_DEVICES"))
    with open(_BOOT_ID) as boot:
        question = (lister, arch.listed, visible, boot.read())
    try:
        answer: tuple[list[str], str] = facts.get("archs", question, learn)
    except LookupError:
        return [], ""
    return answer
