"""Warns when an op's schema changes: graphs that torch.compile has cached on disk still call it the old way."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress

from buildkit.base.errors import BuildkitError, some
from buildkit.base.events import Events
from buildkit.install import probe
from buildkit.model.project import Project
from buildkit.model.record import Record


def installed(project: Project, pinned: Record | None, record: Record) -> dict[str, str]:
    """The schemas of the libraries that `record` will replace. One that no record describes is loaded."""
    found: dict[str, str] = {}
    for name, target in record.targets.items():
        before = pinned.targets.get(name) if pinned else None
        if before and (before.evidence.schemas or not before.evidence.ops):
            found |= before.evidence.schemas
        elif target.evidence.schemas and project.installed_at(target.main).exists():
            with probe.ImportCheck(project, Events(), with_torch=True) as importer, suppress(BuildkitError):
                found |= importer.load(project.installed, target.main, (), alone=True)
    return found


def warning(before: Mapping[str, str], record: Record, env: Mapping[str, str]) -> str | None:
    after = {op: schema for each in record.targets.values() for op, schema in each.evidence.schemas.items()}
    changed = sorted(op for op, schema in after.items() if before.get(op, schema) != schema)
    if not changed:
        return None
    user = env.get("USER") or env.get("LOGNAME") or "USER"
    torch = env.get("TORCHINDUCTOR_CACHE_DIR") or os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
    cache = env.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    vllm = os.path.join(env.get("VLLM_CACHE_ROOT") or f"{cache}/vllm", "torch_compile_cache")
    return (
        f"the schema of {some(changed)} has changed, and torch.compile's caches do not notice that. "
        f"Delete {torch} and {vllm} before the service starts"
    )
