"""Finds the service's Python, and asks it questions through the scripts in `probes/`."""

import json
import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from buildkit import probes
from buildkit.base import process
from buildkit.base.errors import BuildkitError, Failure, UsageError
from buildkit.model.project import Choice, Interpreter
from buildkit.project.facts import Facts, Learned

# Whatever else the interpreter prints, a probe's answer is the line that starts with this.
ANSWER = "buildkit-answer "
_SOURCE_PARENTS = ("", "src/", "python/")
_NOT_THE_PACKAGE = ("tests", "test", "docs", "examples", "benchmarks", "scripts", "tools")


def probe_command(python: str, probe: str) -> list[str]:
    """Runs a probe with neither its own folder nor the current one on `sys.path`."""
    script = str(Path(probes.__file__).with_name(f"{probe}.py"))
    start = "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    return [python, "-c", f"{start}runpy.run_path(sys.argv[1], run_name='__main__')", script]


def read_answer(done: process.Finished, python: str) -> Any:
    for line in done.stdout.splitlines():
        if line.startswith(ANSWER):
            return json.loads(line.removeprefix(ANSWER))
    message = (
        f"{python} {process.describe_exit(done.code)} instead of answering:\n{done.stderr.strip()[-4000:]}"
    )
    raise Failure("probe", message, "Check that this interpreter and its torch work.")


def ask(python: str, probe: str, question: object, env: Mapping[str, str], timeout: float = 600) -> Any:
    command = probe_command(python, probe)
    done = process.run(command, env=env, cwd=Path("/"), input=json.dumps(question), timeout=timeout)
    return read_answer(done, python)


def find(
    given: str | None, package: str, checkout: Path, directory: Path | None, facts: Facts
) -> tuple[Interpreter, Choice]:
    """The given interpreter, or else the first likely one that has the package."""
    if given:
        if not (executable := shutil.which(given)):
            hint = "Set python in buildkit.toml to the interpreter that runs the service."
            raise UsageError(
                "missing-python", f"the interpreter {given} does not exist or cannot be run", hint
            )
        candidates = {executable: ""}
    else:
        candidates = _candidates(checkout, facts)
    for executable, origin in candidates.items():
        python = _describe(executable, package, directory, facts)
        if python.package_folder:
            return python, Choice("python", executable, origin)
    raise UsageError(
        "missing-package",
        f"the package '{package}' is not installed for {' or '.join(candidates)}",
        "Install it there (a wheel or an editable install), or set python to the service's interpreter.",
    )


def find_package(checkout: Path) -> Choice:
    """The package that the project is named after, or else the only one in the checkout."""
    found = {
        path.parent.name
        for parent in _SOURCE_PARENTS
        for path in checkout.glob(f"{parent}[!.]*/__init__.py")
        if path.parent.name not in _NOT_THE_PACKAGE
    }
    if len(found) > 1 and (metadata := checkout / "pyproject.toml").exists():
        from buildkit.project.schema import read_toml

        name = read_toml(metadata).get("project", {}).get("name", "")
        found = found & {re.sub(r"[-.]", "_", name).lower()} or found
    if len(found) != 1:
        problem = f"has several packages: {', '.join(sorted(found))}" if found else "has no Python package"
        hint = 'Name the one that holds the extension in buildkit.toml: package = "NAME".'
        raise UsageError("config", f"{checkout} {problem}", hint)
    return Choice("package", found.pop(), "in the checkout")


def package_sources(checkout: Path, package: str, given: str | None) -> str | None:
    if given is not None:
        folder = os.path.relpath(checkout / given, checkout)
        if folder.startswith(".") or not (checkout / folder).is_dir():
            raise UsageError("config", f"package_dir: {given} is no folder in {checkout}", "Correct it.")
        return folder
    folders = (parent + package.replace(".", "/") for parent in _SOURCE_PARENTS)
    return next((folder for folder in folders if (checkout / folder).is_dir()), None)


def _candidates(checkout: Path, facts: Facts) -> dict[str, str]:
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

    def learn() -> Learned:
        try:
            answer = ask(executable, "environment", question, os.environ, timeout=120)
        except BuildkitError as error:
            hint = "Set python in buildkit.toml to a working Python 3.9 or later."
            raise UsageError("missing-python", error.message, hint) from None
        return answer, [executable, *answer.pop("consulted")]

    relevant = sorted(item for item in os.environ.items() if item[0].startswith(("PYTHON", "PYENV", "HOME")))
    return msgspec.convert(
        facts.get("python", (executable, question, relevant, Interpreter.__struct_fields__), learn),
        Interpreter,
    )
