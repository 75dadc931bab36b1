"""Says which of these requirements the environment lacks."""

from __future__ import annotations

import importlib.metadata
import json
import re
import sys


def is_missing(requirement: str) -> bool:
    """Whether a requirement is lacking. One with a condition never is: it may be for another machine."""
    try:
        importlib.metadata.version(re.split(r"[^\w.-]", requirement.strip())[0])
    except importlib.metadata.PackageNotFoundError:
        return ";" not in requirement
    return False


if __name__ == "__main__":
    print("\nbuildkit-answer", json.dumps(list(filter(is_missing, json.load(sys.stdin)))))
