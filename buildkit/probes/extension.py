"""Says which file `import` finds for each library, then loads each and says which ops have a kernel.

Each answer is a line of its own, so that a crash while loading leaves the earlier ones.
"""

from __future__ import annotations

import importlib
import json
import os
import re
import runpy
import sys
import traceback
from typing import Any

origins, loader = (runpy.run_path(f"{os.path.dirname(__file__)}/{name}.py") for name in ("origins", "load"))


def answer(value: object) -> None:
    print("\nbuildkit-answer", json.dumps(value), flush=True)


def inspect(path: str, module: str, key: str) -> dict[str, Any]:
    before = loader["registered_ops"]()
    try:
        loader["load"](path, module)
    except Exception as cause:
        return {"error": f"{type(cause).__name__}: {cause}"}
    ops = {}
    for op in loader["registered_ops"]() - before:
        table = sys.modules["torch"]._C._dispatch_dump_table(op)
        line = re.search(rf"^{key}: .*\[([^\]]+)\]$", table, re.MULTILINE)
        ops[op] = line[1] if line else ""
    return {"ops": ops, "mapped": loader["mapped_files"]()}


def main() -> None:
    question = json.load(sys.stdin)
    if question["directory"]:
        sys.path.insert(0, question["directory"])
    finder = origins["Finder"]()
    found = {library: finder.origin(question["package"], library) for library in question["modules"]}
    answer(found)
    for name in question["imports"]:
        importlib.import_module(name)
    for library, module in question["modules"].items():
        # Two variants of one library register the same ops, so each gets a process of its own.
        if child := os.fork():
            if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                answer({"exit": code})
            continue
        try:
            answer(inspect(found[library] or library, module, question["key"]))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os._exit(0)


if __name__ == "__main__":
    main()
