"""Which of the user's environment variables the build may see."""

import fnmatch
import re
from collections.abc import Iterable, Mapping


def matching(names: Iterable[str], patterns: list[str]) -> list[str]:
    if not patterns:
        return []
    accepts = re.compile("|".join(map(fnmatch.translate, patterns))).match
    return sorted(name for name in names if accepts(name))


def only(env: Mapping[str, str], patterns: list[str]) -> dict[str, str]:
    return {name: env[name] for name in matching(env, patterns)}
