"""Runs a project's own build as pip would, and says what it read and which commands it wanted to run."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.metadata
import json
import os
import runpy
import sys
import tokenize
import traceback
import types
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
            self.calls.append(
                {"folder": os.getcwd(), "options": json.loads(json.dumps(options, default=str))}
            )
            with self._reads.hidden():
                result = translate(**options)
            self.results |= {source: each.hipified_path or source for source, each in result.items()}
            return result

        module.hipify = noting


def run_setuptools(question: dict[str, Any], reads: Any, distributions: list[Any]) -> None:
    setuptools: Any = importlib.import_module("setuptools")
    build_py = importlib.import_module("setuptools.command.build_py").build_py
    # Which Python files there are, and what they hold, does not change a compile.
    build_py.run = reads.hiding(build_py.run)
    for name in ("find_packages", "find_namespace_packages"):
        setattr(setuptools, name, reads.hiding(getattr(setuptools, name)))
    with contextlib.suppress(ImportError):
        finder = importlib.import_module("setuptools.discovery")._Finder
        finder.find = classmethod(reads.hiding(finder.find.__func__))
    run_command = setuptools.Distribution.run_command

    def running(distribution: Any, command: str) -> None:
        distributions[:] = [distribution]
        if command != "bdist_wheel":
            with reads.hidden() if command == "egg_info" else contextlib.nullcontext():
                run_command(distribution, command)

    setuptools.Distribution.run_command = running
    # pip does not let a script fetch its own requirements either.
    setuptools.Distribution.fetch_build_eggs = lambda *_: []
    script = os.path.abspath(question["script"] or "setup.py")
    places = [f"--build-{name}={path}" for name, path in question["folders"].items()]
    # A script may look for pip's command among its arguments. It is not run: it would pack a wheel, or fetch one.
    wheel = ["bdist_wheel"] * any(each.name == "bdist_wheel" for each in _entry_points())
    sys.argv = [script, "build", "--force", *places, *wheel, *question["arguments"]]
    sys.path.insert(0, os.getcwd())
    code = "import setuptools; setuptools.setup()"
    if question["script"]:
        with tokenize.open(script) as stream:
            code = stream.read()
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = script
    exec(compile(code, script, "exec"), module.__dict__)


def run_scikit_build(question: dict[str, Any]) -> None:
    build = importlib.import_module("scikit_build_core.build")
    build.build_wheel(question["folders"]["temp"], {"build-dir": question["build"]})


def _entry_points() -> list[Any]:
    entries: Any = importlib.metadata.entry_points()
    group = "distutils.commands"
    return list(entries.select(group=group) if hasattr(entries, "select") else entries.get(group, ()))


def declared_sources(distributions: list[Any]) -> set[str]:
    sources = [path for each in distributions for module in each.ext_modules or () for path in module.sources]
    sources += [
        path for each in distributions for _, info in each.libraries or () for path in info["sources"]
    ]
    # Cython and SWIG write a C file beside each of theirs.
    made = [
        f"{os.path.splitext(path)[0]}{end}"
        for path in sources
        for end in (".c", ".cpp", "_wrap.c", "_wrap.cpp")
    ]
    return set(map(os.path.abspath, [*sources, *made]))


def say_where(error: BaseException, overlay: str) -> None:
    """Only the project's own lines: the rest is setuptools' insides."""
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename.startswith(overlay):
            print(f"{frame.filename}:{frame.lineno}: {frame.line}")
    print("".join(traceback.format_exception_only(type(error), error)), end="")


def main() -> None:
    with open(sys.argv[2], encoding="utf-8") as stream:
        question = json.load(stream)
    distributions: list[Any] = []
    reads = Reads(question["overlay"], question["checkout"], question["watched"])
    commands, hipify = Commands(question, lambda: declared_sources(distributions)), Hipify(reads)
    if not question["shim"]:
        sys.meta_path.insert(0, hipify)
    failed = False
    with contextlib.ExitStack() as stack:
        # What comes after CMake's call only packs the wheel.
        commands.on_cmake = lambda: stack.enter_context(reads.hidden())
        reads.start()
        commands.start()
        try:
            if question["backend"] == "scikit-build-core":
                run_scikit_build(question)
            else:
                run_setuptools(question, reads, distributions)
        except SystemExit as end:
            failed = bool(end.code)
            print(end.code if isinstance(end.code, str) else "", file=sys.stderr)
        except BaseException as error:
            failed = True
            if not commands.stopped:
                say_where(error, question["overlay"])
    answer = {
        "failed": failed,
        "stopped": commands.stopped and [commands.stopped.kind, commands.stopped.text],
        "steps": commands.steps,
        "cmake": commands.cmake,
        "hipify": {"calls": hipify.calls, "results": hipify.results},
        **reads.as_json(),
    }
    with open(question["answer"], "w", encoding="utf-8") as stream:
        json.dump(answer, stream)


if __name__ == "__main__":
    main()
