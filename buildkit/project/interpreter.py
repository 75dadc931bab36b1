"""Finds the service's Python, and asks it questions through the scripts in `probes/`."""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from buildkit import probes
from buildkit.base import process
from buildkit.base.errors import BuildkitError, Failure, UsageError
from buildkit.model.config import Config
from buildkit.model.project import Choice, Interpreter
from buildkit.project import packages
from buildkit.project.facts import Facts, Learned

# Whatever else the interpreter prints, a probe's answer is the line that starts with this.
ANSWER = "buildkit-answer "


def probe_command(python: str, probe: str) -> list[str]:
    """The command that runs a probe, with neither its own folder nor the current one on `sys.path`."""
    script = str(Path(probes.__file__).parent / f"{probe}.py")
    start = "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    return [python, "-c", f"{start}runpy.run_path(sys.argv[1], run_name='__main__')", script]


def read_answer(done: process.Finished, python: str) -> Any:
    for line in done.stdout.splitlines():
        if line.startswith(ANSWER):
            return json.loads(line.removeprefix(ANSWER))
    said = done.stderr.strip()[-4000:]
    message = f"{python} {process.describe_exit(done.code)} instead of answering:\n{said}"
    raise Failure("probe", message, "Check that this interpreter and its torch work.")


def ask(python: str, probe: str, question: object, env: Mapping[str, str], timeout: float = 600) -> Any:
    command = probe_command(python, probe)
    done = process.run(command, env=env, cwd=Path("/"), input=json.dumps(question), timeout=timeout)
    return read_answer(done, python)


def find(
    config: Config, folder: Path, directory: Path | None, facts: Facts
) -> tuple[Interpreter, Choice, Choice]:
    """Finds the given interpreter, or else the first that has the project. The choices are it and the package."""
    package, candidates = config.package, _candidates(config.python, folder, facts)
    seen = {package} if package else packages.in_checkout(folder)
    evident = None
    if len(seen) == 1:
        evident = packages.named(package) if package else Choice("package", min(seen), "in the checkout")

    def guesses() -> Iterator[tuple[str, Choice]]:
        yield from ((executable, evident) for executable in candidates if evident)
        for executable in () if package else candidates:
            names = packages.distribution_names(folder)
            question = {"folder": str(folder.resolve()), "names": names, "packages": sorted(seen)}
            for name in _learn(executable, "distribution", question, facts)["names"]:
                yield executable, Choice("package", name, "as pip installed it")

    for executable, guess in guesses():
        python = _describe(executable, guess.value, directory, facts)
        if python.package_folder:
            return python, Choice("python", executable, candidates[executable]), guess
    if not evident:
        raise packages.not_found(folder, seen)
    message = f"the package '{evident.value}' is not installed for {' or '.join(candidates)}"
    hint = "Install it there (a wheel or an editable install), or set python to the service's interpreter."
    raise UsageError("missing-package", message, hint)


def pinned_package(given: str | None, folder: Path, facts: Facts) -> str | None:
    """The package that buildkit has installed a build in. Without a checkout, that is the project."""
    for executable in _candidates(given, folder, facts):
        python = _describe(executable, "buildkit_asks_for_no_package", None, facts)
        found = sorted({path.name.split("-")[1] for path in Path(python.site_packages).glob(".buildkit-*")})
        if len(found) > 1:
            message = f"buildkit has installed builds of {', '.join(found)} for {python.executable}"
            raise UsageError("config", message, "Choose one with the variable BUILDKIT_PACKAGE.")
        if found:
            return found[0]
    return None


def _candidates(given: str | None, checkout: Path, facts: Facts) -> dict[str, str]:
    """The given interpreter, or else the likely ones, each with where it was found."""
    if given:
        if executable := shutil.which(given):
            return {executable: ""}
        hint = "Set python in buildkit.toml to the interpreter that runs the service."
        raise UsageError("missing-python", f"the interpreter {given} does not exist or cannot be run", hint)
    places = [
        *((f"{os.environ.get(name)}/bin/python", f"${name}") for name in ("VIRTUAL_ENV", "CONDA_PREFIX")),
        *((f"{checkout}/{name}/bin/python", "in the checkout") for name in (".venv", "venv")),
        *((f"{folder}/python3", "on PATH") for folder in os.get_exec_path()),
        (sys.executable, "buildkit's own"),
    ]
    found: dict[str, str] = {}
    for path, origin in places:
        if os.path.isabs(path) and facts.digests.seen.note(path):
            found.setdefault(path, origin)
    return found


def _describe(executable: str, package: str, directory: Path | None, facts: Facts) -> Interpreter:
    question = {"package": package, "directory": directory and str(directory)}
    return msgspec.convert(_learn(executable, "environment", question, facts), Interpreter)


def _learn(executable: str, probe: str, question: object, facts: Facts) -> Any:
    def learn() -> Learned:
        try:
            answer = ask(executable, probe, question, os.environ, timeout=120)
        except BuildkitError as error:
            hint = "Set python in buildkit.toml to a working Python 3.9 or later."
            raise UsageError("missing-python", error.message, hint) from None
        return answer, [executable, *answer.pop("consulted")]

    relevant = sorted(item for item in os.environ.items() if item[0].startswith(("PYTHON", "PYENV", "HOME")))
    return facts.get("python", (executable, question, relevant, Interpreter.__struct_fields__), learn)
