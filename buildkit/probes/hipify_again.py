"""Makes the calls of torch's hipify that a setup.py made, and says what each file was translated to."""

from __future__ import annotations

import json
import os
import sys

from torch.utils.hipify import hipify_python


def main() -> None:
    with open(sys.argv[1], encoding="utf-8") as stream:
        calls = json.load(stream)
    results = {}
    for call in calls:
        os.chdir(call["folder"])
        found = hipify_python.hipify(**call["options"])
        results.update({source: each.hipified_path or source for source, each in found.items()})
    print("\nbuildkit-answer", json.dumps(results))


if __name__ == "__main__":
    main()
