"""Loads one library as the service would, after torch but without its package, and lists its ops.

The first line of input names the modules to import, which takes seconds, so the probe is started
while the compiler still works. The second line names the library.
"""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import json
import os
import sys


def registered_ops() -> set[str]:
    torch = sys.modules.get("torch")
    return set(torch._C._dispatch_get_all_op_names()) if torch else set()


def load(path: str, module: str) -> None:
    library = ctypes.CDLL(path, mode=os.RTLD_NOW)
    # A library that is only ever loaded for its ops has no init function of its own name.
    if hasattr(library, f"PyInit_{module.rpartition('.')[2]}"):
        loader = importlib.machinery.ExtensionFileLoader(module, path)
        spec = importlib.util.spec_from_loader(module, loader)
        assert spec
        loader.exec_module(importlib.util.module_from_spec(spec))


def main() -> None:
    for module in json.loads(sys.stdin.readline()):
        importlib.import_module(module)
    before = registered_ops()
    question = json.loads(sys.stdin.readline())
    error = None
    try:
        load(question["path"], question["module"])
    except Exception as cause:
        error = f"{type(cause).__name__}: {cause}"
    print(
        "\nbuildkit-answer",
        json.dumps({"error": error, "ops": sorted(registered_ops() - before)}),
        flush=True,
    )
    # Tearing torch down takes a third of a second and proves nothing.
    os._exit(0)


if __name__ == "__main__":
    main()
