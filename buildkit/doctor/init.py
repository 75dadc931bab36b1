"""Writes a short buildkit.toml from what is detected."""

import json
from pathlib import Path

from msgspec import Struct

from buildkit.base.digest_index import Digests
from buildkit.base.errors import UsageError
from buildkit.model.project import Project
from buildkit.project import archs, checkout, config, remarks
from buildkit.project.resolve import Request, resolve

_REMARKS = {
    "preset": "the vendor",
    "sdk_root": "its SDK",
    "arch": "the cards to build for",
    "python": "the service's interpreter",
    "package": "where the extension is installed",
}
_LIKE_THE_WHEEL = '# CMAKE_BUILD_TYPE = "RelWithDebInfo"  # -O2 -g, as the wheel is; otherwise -O3'


class InitReport(Struct, frozen=True):
    path: Path
    settings: dict[str, object]
    # Whether it wrote `arch = "native"`.
    native: bool
    missing: list[str]


def init(request: Request) -> InitReport:
    folder, _ = checkout.find_project(Path.cwd())
    if not folder:
        raise checkout.no_project(Path.cwd())
    path = (request.config_file or folder / config.FILE_NAME).absolute()
    exists = UsageError("exists", f"{path} exists, and was left as it is", "Edit it, or remove it first.")
    if path.exists():
        raise exists
    project, known = resolve(request._replace(config_file=None), need_toolchain=False)
    settings: dict[str, object] = {choice.key: choice.value for choice in project.choices}
    if project.archs:
        settings["arch"] = project.archs
    arch = _arch(project, known)
    chosen = settings | ({"arch": arch} if arch else {})
    # An example for each setting that a rebuild will ask for.
    preset, missing = project.preset, dict[str, object]()
    if preset.sdk and not project.toolchain.sdk and "sdk_root" not in chosen:
        missing["sdk_root"] = next(iter(preset.sdk.folders), "/path/to/sdk")
    if preset.arch and not preset.arch.optional and "arch" not in chosen:
        missing["arch"] = [preset.arch.example]
    lines = ["# Every key is optional: buildkit detects what is left out."]
    for key, remark in _REMARKS.items():
        if key in chosen:
            lines.append(f"{key} = {json.dumps(chosen[key], ensure_ascii=False)}  # {remark}")
        elif key in missing:
            lines.append(f"# {key} = {json.dumps(missing[key])}  # not detected: fill it in")
    lines += [
        "",
        '# targets = ["_rocm_C"]  # what `buildkit rebuild` builds when none is named',
        '# accelerate = "kernels"  # recompile only the kernels that an edit changed',
        "",
        "# [cmake]  # cache variables",
        *([_LIKE_THE_WHEEL] if remarks.wheel_flags(project) else []),
        "# [ops]  # what the import must register",
        '# _rocm_C = ["LLMM1"]',
    ]
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write("\n".join(lines) + "\n")
    except FileExistsError:
        raise exists from None
    native = arch == archs.NATIVE
    if native and project.archs:
        settings["arch"] = remarks.native_archs(project, known) or project.archs
    return InitReport(path, settings, native, list(missing))


def _arch(project: Project, known: Digests) -> str | list[str]:
    """The arch to write: `NATIVE` where there are cards, unless the user or the environment names others."""
    if not project.preset.arch:
        return []
    names, variable = archs.named(project.config.arch, project.preset.arch)
    if names == [archs.NATIVE]:
        return archs.NATIVE
    if names and not variable:
        return names
    fits = remarks.is_for_these_cards(project.archs, remarks.native_archs(project, known))
    return archs.NATIVE if fits else names or project.archs
