"""Makes the calls of torch's hipify that a setup.py made, and says what each file was translated to."""

import json
import os
import sys

from torch.utils.hipify import hipify_python

if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as stream:
        calls = json.load(stream)
    results = {}
    for call in calls:
        os.chdir(call["folder"])
        found = hipify_python.hipify(**call["options"])
        results.update({source: each.hipified_path or source for source, each in found.items()})
    print("\nbuildkit-answer", json.dumps(results))
