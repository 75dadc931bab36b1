"""Which of the user's environment variables the build may see."""

import fnmatch
import os
import re
from collections.abc import Iterable, Mapping

from buildkit.model.project import Project


def matching(names: Iterable[str], patterns: list[str]) -> list[str]:
    if not patterns:
        return []
    accepts = re.compile("|".join(map(fnmatch.translate, patterns))).match
    return sorted(name for name in names if accepts(name))


def only(env: Mapping[str, str], patterns: list[str]) -> dict[str, str]:
    return {name: env[name] for name in matching(env, patterns)}


def affecting_code(project: Project) -> dict[str, str]:
    """The variables of the build in which any change calls for another."""
    config, env, lists = project.config, project.build_env, project.preset.environment
    passed = matching(env, lists.passed)
    return {
        name: _without_repeats(env[name]) if name.endswith("PATH") else env[name]
        for name in matching(env, [*lists.inputs, *config.pass_env, *project.preset.env, *config.env])
        if name not in passed or name in config.pass_env
    }


def _without_repeats(search_path: str) -> str:
    """Sourcing an SDK's script twice lengthens a search path and changes nothing."""
    return os.pathsep.join(dict.fromkeys(search_path.split(os.pathsep)))
