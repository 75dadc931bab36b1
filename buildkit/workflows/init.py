"""Writes a short buildkit.toml from what is detected."""

import json
from pathlib import Path
from typing import Any

from buildkit.base.errors import UsageError
from buildkit.model.project import Project
from buildkit.project import config
from buildkit.project.resolve import Request, resolve

_REMARKS = {
    "preset": "the vendor",
    "sdk_root": "its SDK",
    "arch": "the cards to build for",
    "python": "the service's interpreter",
    "package": "where the extension is installed",
}


def init(request: Request) -> dict[str, Any]:
    path = (request.config_file or config.find_checkout(Path.cwd())[0] / config.FILE_NAME).absolute()
    exists = UsageError("exists", f"{path} exists, and was left as it is", "Edit it, or remove it first.")
    if path.exists():
        raise exists
    project, _ = resolve(request._replace(config_file=None), need_toolchain=False)
    settings: dict[str, object] = {choice.key: choice.value for choice in project.choices}
    if project.archs:
        settings["arch"] = project.archs
    missing = _missing(project)
    lines = ["# Every key is optional: buildkit detects what is left out."]
    for key, remark in _REMARKS.items():
        if key in settings:
            lines.append(f"{key} = {json.dumps(settings[key], ensure_ascii=False)}  # {remark}")
        elif key in missing:
            lines.append(f"# {key} = {json.dumps(missing[key])}  # not detected: fill it in")
    lines += [
        "",
        '# targets = ["_rocm_C"]  # what `buildkit rebuild` builds when none is named',
        '# accelerate = "kernels"  # recompile only the kernels that an edit changed',
        "",
        "# [cmake]  # cache variables",
        "# [ops]  # what the import must register",
        '# _rocm_C = ["LLMM1"]',
    ]
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write("\n".join(lines) + "\n")
    except FileExistsError:
        raise exists from None
    return {"ok": True, "path": str(path), "settings": settings, "missing": list(missing)}


def _missing(project: Project) -> dict[str, object]:
    """An example for each setting that a rebuild will ask for."""
    preset, examples = project.preset, dict[str, object]()
    if preset.sdk and not project.toolchain.sdk:
        examples["sdk_root"] = next(iter(preset.sdk.folders), "/path/to/sdk")
    if preset.arch and not preset.arch.optional and not project.archs:
        examples["arch"] = [preset.arch.example]
    return examples
