"""What `probes/build_script.py` says of one run of a project's build."""

from typing import Any

from msgspec import Struct


class Call(Struct):
    """A command of the script's."""

    words: list[str]
    folder: str
    # The variables that the script has set for it, and with None those that it has removed.
    env: dict[str, str | None]


class Step(Call):
    """A compile, a link, or a command such as `strip` that changes the output of one."""

    # Only of a compile: the shim with its options, and the source.
    launcher: list[str]
    source: str
    output: str
    began: float


class Hipify(Struct):
    calls: list[dict[str, Any]] = []
    # Each file that it read, with its translation, or with itself if it needs none.
    results: dict[str, str] = {}


class Answer(Struct):
    """The probe's `Commands` and `Reads` describe the fields."""

    failed: bool
    download: str
    steps: list[Step]
    programs: list[str]
    tools: list[str]
    hipify: Hipify
    files: list[str]
    origins: dict[str, str]
    copied: list[str]
    written: list[str]
    packed: dict[str, str]
    searches: list[tuple[str, str]]
    variables: dict[str, bool]
