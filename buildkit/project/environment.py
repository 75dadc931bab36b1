"""Which of the user's environment variables the build may see."""

import fnmatch
import os
from collections.abc import Iterable, Mapping

from buildkit.model.config import Config
from buildkit.model.preset import Preset
from buildkit.model.project import Project


def matching(names: Iterable[str], patterns: list[str]) -> list[str]:
    # Most patterns are plain names, and compiling those costs more than all the matching.
    plain, names = set(filter(str.isidentifier, patterns)), list(names)
    wild = (fnmatch.filter(names, pattern) for pattern in patterns if pattern not in plain)
    return sorted(plain.intersection(names).union(*wild))


def only(env: Mapping[str, str], patterns: list[str]) -> dict[str, str]:
    return {name: env[name] for name in matching(env, patterns)}


def let_through(preset: Preset, config: Config) -> dict[str, str]:
    lists = preset.environment
    return only(os.environ, [*lists.inputs, *lists.if_named, *lists.passed, *config.pass_env])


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
    """Names each folder once: sourcing an SDK's script twice lengthens a path and changes nothing."""
    return os.pathsep.join(dict.fromkeys(search_path.split(os.pathsep)))
