"""Finds the installed distribution of a project, and says which of its packages or modules stands for it."""

from __future__ import annotations

import importlib.metadata
import json
import os
import re
import sys
import urllib.parse


def normal(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def installed_from(distribution: importlib.metadata.Distribution) -> str:
    url = json.loads(distribution.read_text("direct_url.json") or "{}").get("url", "")
    return os.path.realpath(urllib.parse.unquote(url[len("file://") :])) if url.startswith("file://") else ""


def files_of(distribution: importlib.metadata.Distribution) -> list[str]:
    return [line.rsplit(",", 2)[0] for line in (distribution.read_text("RECORD") or "").splitlines()]


def top_level(distribution: importlib.metadata.Distribution) -> list[str]:
    """The names that a distribution makes importable. An editable install has them only in top_level.txt."""
    modules = (path for path in files_of(distribution) if path.endswith((".py", ".so")))
    names = {path.split("/")[0] if "/" in path else path.split(".")[0] for path in modules}
    names.update((distribution.read_text("top_level.txt") or "").split())
    return sorted(name for name in names if name.isidentifier() and "editable" not in name)


def candidates(distribution: importlib.metadata.Distribution, in_checkout: list[str]) -> list[str]:
    """A distribution's top-level names: first those in the checkout, then its namesake, then those with a library."""
    own = normal(distribution.metadata["Name"] or "")
    holders = {path.split("/")[0].split(".")[0] for path in files_of(distribution) if path.endswith(".so")}
    names = top_level(distribution)
    return sorted(names, key=lambda name: (name not in in_checkout, normal(name) != own, name not in holders))


def main() -> None:
    question = json.load(sys.stdin)
    installed = list(importlib.metadata.distributions())
    by_name = {normal(each.metadata["Name"] or ""): each for each in reversed(installed)}
    found = [each for each in installed if installed_from(each) == question["folder"]]
    found += [by_name[name] for name in map(normal, question["names"]) if name in by_name]
    answer = {"names": candidates(found[0], question["packages"]) if found else [], "consulted": sys.path}
    print("\nbuildkit-answer", json.dumps(answer))


if __name__ == "__main__":
    main()
