"""Has a project's build backend make a wheel, as pip would, and says what it read and ran for that."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import json
import os
import runpy
import sys
import traceback
from typing import Any

_HIPIFY = "torch.utils.hipify.hipify_python"
Reads = runpy.run_path(f"{os.path.dirname(__file__)}/reads.py")["Reads"]
Commands = runpy.run_path(f"{os.path.dirname(__file__)}/commands.py")["Commands"]


class Hipify:
    """An import hook that notes the calls of torch's hipify, which are made again after each edit."""

    def __init__(self, reads: Any) -> None:
        self._reads = reads
        self.calls: list[dict[str, Any]] = []
        self.results: dict[str, str] = {}

    def find_spec(self, name: str, path: Any = None, _target: object = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == _HIPIFY else None
        if spec:
            spec.loader.exec_module = functools.partial(self._load, spec.loader.exec_module)
        return spec

    def _load(self, execute: Any, module: Any) -> None:
        execute(module)
        translate = module.hipify

        def noting(*arguments: Any, **options: Any) -> Any:
            # Any other call is the project's own, and counts as reading the sources.
            if arguments or not sys._getframe(1).f_code.co_filename.endswith("torch/utils/cpp_extension.py"):
                return translate(*arguments, **options)
            plain = json.loads(json.dumps(options, default=str))
            self.calls.append({"folder": os.getcwd(), "options": plain})
            with self._reads.hidden():
                result = translate(**options)
            self.results |= {source: each.hipified_path or source for source, each in result.items()}
            return result

        module.hipify = noting


def build_wheel(question: dict[str, Any]) -> None:
    sys.path[:0] = map(os.path.abspath, question["backend_path"])
    module, _, name = question["backend"].partition(":")
    backend = functools.reduce(getattr, filter(None, name.split(".")), importlib.import_module(module))
    owner = getattr(backend.build_wheel, "__self__", None)
    if hasattr(owner, "run_setup"):
        _choose_script(owner, question["script"] or "setup.py", question["arguments"])
    backend.build_wheel(question["wheels"], question["settings"])


def _choose_script(backend: Any, script: str, arguments: list[str]) -> None:
    """Has setuptools' backend run another script than setup.py, for which it has no setting."""
    run_setup = backend.run_setup

    def run_chosen(*_: object) -> None:
        sys.argv += arguments
        run_setup(script)

    backend.run_setup = run_chosen


def say_where(error: BaseException, overlay: str, script: str) -> None:
    """Prints an error with only the project's own lines: the rest is the backend's insides."""
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename == "<string>":
            print(f"{os.path.abspath(script)}:{frame.lineno}:")
        elif frame.filename.startswith(overlay):
            print(f"{frame.filename}:{frame.lineno}: {frame.line}")
    print("".join(traceback.format_exception_only(type(error), error)), end="")


def main() -> None:
    with open(sys.argv[2], encoding="utf-8") as stream:
        question = json.load(stream)
    reads = Reads(question["overlay"], question["checkout"])
    commands, hipify, failed = Commands(question, reads), Hipify(reads), True
    sys.meta_path.insert(0, hipify)
    reads.start()
    commands.start()
    try:
        build_wheel(question)
        failed = False
    except SystemExit as end:
        print(end.code if isinstance(end.code, str) else f"It exited with {end.code or 0}.", file=sys.stderr)
    except BaseException as error:
        if not commands.is_stopped:
            say_where(error, question["overlay"], question["script"])
    answer = {
        "failed": failed or commands.is_stopped,
        "download": commands.download,
        "steps": commands.steps,
        "programs": commands.programs,
        "tools": sorted(commands.tools),
        "hipify": {"calls": hipify.calls, "results": hipify.results},
        **reads.as_json(),
    }
    with reads.hidden(), open(question["answer"], "w", encoding="utf-8") as stream:
        json.dump(answer, stream)


if __name__ == "__main__":
    main()
