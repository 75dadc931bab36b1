"""Loads one library as the service would, after torch but without its package, and lists its ops.

The first line of input names the modules to import, which takes seconds, so the probe is started
while the compiler still works. The second line names the library.
"""

from __future__ import annotations

import ctypes
import gc
import importlib
import importlib.util
import json
import os
import signal
import sys
import tempfile
import types
from typing import Any

_PATIENCE_S = 120


def registered_ops() -> set[str]:
    torch = sys.modules.get("torch")
    return set(torch._C._dispatch_get_all_op_names()) if torch else set()


def schema_of(op: str) -> str:
    name, _, overload = op.partition(".")
    try:
        return str(sys.modules["torch"]._C._get_schema(name, overload))
    except RuntimeError:
        return ""


def load(path: str, module: str) -> None:
    library = ctypes.CDLL(path, mode=os.RTLD_NOW)
    # A library that is only ever loaded for its ops has no init function of its own name.
    if hasattr(library, f"PyInit_{module.rpartition('.')[2]}"):
        loader = importlib.machinery.ExtensionFileLoader(module, path)
        spec = importlib.util.spec_from_loader(module, loader)
        assert spec
        loader.exec_module(importlib.util.module_from_spec(spec))


def mapped_files() -> list[str]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        return sorted({line[line.index("/") : -1] for line in maps if ".so" in line and "/" in line})


def _load_all(paths: dict[str, str]) -> None:
    """Loads modules in turn. If one imports another through its package, it gets that same file."""

    def find_spec(name: str, *_: object) -> Any:
        return importlib.util.spec_from_file_location(name, paths[name]) if name in paths else None

    finder: Any = types.SimpleNamespace(find_spec=find_spec)
    sys.meta_path.insert(0, finder)
    for module, path in paths.items():
        if module not in sys.modules:
            load(path, module)
            sys.modules.pop(module, None)  # So that an import makes it an attribute of its package.


def failure_of(libraries: list[list[str]]) -> str:
    """Why libraries, each a path and a module, do not load. A fork loads them, as a clash of ops aborts."""
    with tempfile.TemporaryFile() as said:
        if not (child := os.fork()):
            os.dup2(said.fileno(), 1)
            os.dup2(said.fileno(), 2)
            signal.alarm(_PATIENCE_S)
            try:
                _load_all({module: path for path, module in libraries})
            except BaseException as cause:
                os.write(2, os.fsencode(f"{type(cause).__name__}: {cause}"))
                os._exit(1)
            os._exit(0)
        if not os.waitpid(child, 0)[1]:
            return ""
        said.seek(0)
        return os.fsdecode(said.read()).partition("Exception raised from")[0].strip()[-1000:] or "it crashes"


def failure_together(first: list[str], second: list[str]) -> str:
    """Why two libraries do not load together, in either order that a service may import them."""
    return failure_of([first, second]) or failure_of([second, first])


def clashes(question: dict[str, Any]) -> list[dict[str, Any]]:
    """The other extensions that load alone, but not with this one."""
    ours, others = [question["path"], question["module"]], question["others"]
    if not others or not (failure_of([ours, *others]) or failure_of([*others, ours])) or failure_of([ours]):
        return []
    found = []
    for other in others:
        error = failure_together(other, ours)
        if error and not failure_of([other]):
            before = [question["installed"], question["module"]]
            clashed = os.path.exists(before[0]) and failure_together(other, before)
            as_before = bool(clashed) and not failure_of([before])
            found.append({"module": other[1], "error": error, "as_before": as_before})
    return found


def main() -> None:
    gc.disable()  # A fifth of the time that importing torch takes.
    for module in json.loads(sys.stdin.readline()):
        importlib.import_module(module)
    before = registered_ops()
    question = json.loads(sys.stdin.readline())
    answer: dict[str, Any] = {"error": None, "clashes": clashes(question)}
    try:
        load(question["path"], question["module"])
    except Exception as cause:
        answer["error"] = f"{type(cause).__name__}: {cause}"
    answer["schemas"] = {op: schema_of(op) for op in registered_ops() - before}
    answer["mapped"] = mapped_files()
    print("\nbuildkit-answer", json.dumps(answer), flush=True)
    # Tearing torch down takes a third of a second and proves nothing.
    os._exit(0)


if __name__ == "__main__":
    main()
