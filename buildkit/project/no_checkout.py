"""Where there is no checkout, the project is the package that buildkit has installed a build in."""

from pathlib import Path

from buildkit.base.errors import UsageError
from buildkit.model.project import Interpreter
from buildkit.project import interpreter
from buildkit.project.facts import Facts

_NO_PACKAGE = "buildkit_asks_for_no_package"


def store_of(python: Interpreter, package: str) -> Path:
    """Its name is no package's folder of pins, as no package's name has a dash."""
    return Path(python.site_packages, f".buildkit-{package}-builds")


def pinned_package(given_python: str | None, nowhere: Path, facts: Facts) -> str | None:
    for python in interpreter.each(given_python, _NO_PACKAGE, nowhere, facts):
        pins = Path(python.site_packages).glob(".buildkit-*")
        found = sorted({path.name.split("-")[1] for path in pins})
        if len(found) > 1:
            message = f"buildkit has installed builds of {', '.join(found)} for {python.executable}"
            raise UsageError("config", message, "Choose one with the variable BUILDKIT_PACKAGE.")
        if found:
            return found[0]
    return None
