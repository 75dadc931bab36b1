"""Settings that give a right build, but cost time or blur a measurement."""

import re

from buildkit.base import files, units
from buildkit.base.digest_index import Digests
from buildkit.model.gate import Check
from buildkit.model.project import Project
from buildkit.model.record import Record
from buildkit.project import archs
from buildkit.project.facts import Facts

_PLACEHOLDER = re.compile(r"(?<![$\w])\{(python|python_include|site_packages|sdk|compiler|arch)\}")
# CMake's own flags for GCC and clang.
_FLAGS = {"release": "-O3", "relwithdebinfo": "-O2 -g", "minsizerel": "-Os", "debug": "-g"}
_WHEEL_TYPE = "RelWithDebInfo"


def native_archs(project: Project, known: Digests) -> list[str]:
    """What `arch = "native"` would build for."""
    preset = project.preset
    if not preset.arch:
        return []
    facts = Facts(project.work.path.parent, known)
    # On a machine with no card, torch would take seconds of every rebuild to say so.
    ask_torch = bool(archs.device_nodes(preset))
    sdk, env = project.toolchain.sdk, project.service_env
    found = archs.find_cards(preset, sdk, project.python, env, facts, ask_torch=ask_torch)
    return archs.of_cards(found.visible, preset.arch)


def is_for_these_cards(names: list[str], native: list[str]) -> bool:
    """Whether any of the archs runs here. If not, they were named to build for another machine."""
    return any(archs.runs_on(name, card) for name in names for card in native)


def spare_archs(project: Project, known: Digests, latest: Record | None) -> Check | None:
    """What `arch = "native"` would save, if the environment names more archs than the cards have."""
    arch = project.preset.arch
    variable = archs.named(project.config.arch, arch)[1] if arch and len(project.archs) > 1 else ""
    if not variable:
        return None
    native = native_archs(project, known)
    if len(native) >= len(project.archs) or not is_for_these_cards(project.archs, native):
        return None
    # A source is compiled once for each arch, and once for the host.
    now, then = len(project.archs) + 1, len(native) + 1
    saving = f"about {1 - then / now:.0%}"
    if latest and latest.archs == project.archs:
        compiles = (unit for target in latest.targets.values() for unit in target.evidence.compiles)
        if seconds := sum(unit.seconds for unit in compiles if unit.archs):
            saving += f" of {units.duration(seconds)}"
    need = f"the cards here need only {', '.join(native)}"
    message = f"${variable} names {len(project.archs)} archs, and {need}"
    effect = f"{then} compiler passes for each GPU source instead of {now}, which saves {saving}"
    return Check("arch", "warning", message, f'Set arch = "{archs.NATIVE}" in buildkit.toml: {effect}.')


def wheel_flags(project: Project) -> str | None:
    """A note that the project's wheel is built with other flags than this build; None if it is not."""
    setup = project.checkout / "setup.py"
    ours = project.cache_variables.get("CMAKE_BUILD_TYPE", "")
    if project.makes_wheel or ours.lower() == _WHEEL_TYPE.lower() or not setup.is_file():
        return None
    if not re.search(rf"(?m)^[^#\n]*[\"'=]{_WHEEL_TYPE}[\"']", files.read_text(setup)):
        return None
    return (
        f"buildkit builds {_described(ours)} and setup.py builds the wheel {_described(_WHEEL_TYPE)}, so a "
        f'comparison with the wheel measures the flags too. CMAKE_BUILD_TYPE = "{_WHEEL_TYPE}" under [cmake] '
        "matches it."
    )


def _described(build_type: str) -> str:
    flags = _FLAGS.get(build_type.lower())
    return f"{build_type} ({flags})" if flags else build_type or "with no build type"


def unfilled(project: Project) -> list[str]:
    """Warnings of placeholders in the config's plain values, which stay text."""
    given = {**project.config.cmake, **project.config.env}
    return [
        f'{name} holds {found[0]} as plain text: to have it filled in, write {name} = {{ fill = "…" }}'
        for name, value in given.items()
        if isinstance(value, str) and (found := _PLACEHOLDER.search(value))
    ]
