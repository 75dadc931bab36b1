"""What `probes/build_script.py` says of one run of a project's build script."""

from typing import Any

from msgspec import Struct


class Step(Struct):
    """A command that the script wanted to run."""

    words: list[str]
    folder: str
    # The variables that the script set for it.
    env: dict[str, str]
    output: str
    # Those that change the output afterwards, such as `strip`.
    then: list["Step"]


class Hipify(Struct):
    calls: list[dict[str, Any]] = []
    # Each file that it read, with its translation, or with itself if it needs none.
    results: dict[str, str] = {}


class Answer(Struct):
    failed: bool
    # Why it was not run to its end: a kind, and the details.
    stopped: tuple[str, str] | None
    steps: list[Step]
    cmake: list[Step]
    hipify: Hipify
    files: list[str]
    searches: list[tuple[str, str]]
    variables: list[str]
