"""Runs a project's hipify script, in the service's Python, without importing torch.

torch's hipify is plain Python that needs nothing else of torch, and `import torch` is most of the
script's time. If the script does reach for more, it is run again in the ordinary way.
"""

import gc
import importlib.util
import os
import runpy
import sys
import types

# Set by the driver, unless `accelerate` is off.
WITHOUT_TORCH = "BUILDKIT_HIPIFY_WITHOUT_TORCH"


class NeedsTorch(BaseException):
    """The script wants more of torch. It is no `Exception`, which it could take for a missing feature."""


class BarePackage(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        raise NeedsTorch


class OnlyHipify:
    """An import hook that lets nothing of torch in but its hipify."""

    def find_spec(self, name: str, *_: object) -> None:
        if name.startswith("torch.") and not name.startswith("torch.utils.hipify"):
            raise NeedsTorch


def main() -> None:
    command = sys.argv[1:]
    sys.path[0] = os.path.dirname(os.path.abspath(command[0]))
    spec = importlib.util.find_spec("torch")
    if os.environ.get(WITHOUT_TORCH) and spec and spec.origin:
        gc.disable()
        folder = os.path.dirname(spec.origin)
        for name, path in (("torch", folder), ("torch.utils", os.path.join(folder, "utils"))):
            sys.modules[name] = BarePackage(name)
            sys.modules[name].__path__ = [path]
        sys.meta_path.insert(0, OnlyHipify())
        sys.argv = command
        try:
            runpy.run_path(command[0], run_name="__main__")
            return
        except NeedsTorch:
            sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, *command])


if __name__ == "__main__":
    main()
