"""A build, and the pin that says which build an environment holds. Both are stored: see docs/storage.md."""

import hashlib
from typing import Literal

from msgspec import Struct

from buildkit.model.project import Surroundings


class File(Struct, frozen=True):
    sha256: str
    # The quick digest, by which files are compared with the checkout and the environment.
    digest: str
    size: int
    executable: bool = False


class Compile(Struct, frozen=True):
    """One source of a target, by its path in the checkout."""

    source: str
    outcome: Literal["compiled", "cached", "untouched"]
    # "plain", "exact" or "kernels": how the object was made, whenever that was.
    method: str
    archs: list[str]
    # Of the last real compile, which may have been an earlier build's.
    seconds: float
    peak_bytes: int
    # Of an accelerated object: its path in the build tree, and one digest for it and all its inputs.
    object: str = ""
    identity: str = ""
    # Why some of the files that it read may be unknown. Such a build is never taken for up to date.
    incomplete: str = ""


class Evidence(Struct, frozen=True):
    hipified: list[str]
    hipify_untouched: list[str]
    compiles: list[Compile]
    linked: bool
    # Read from the binary; from the compile commands if `arch_unproven` says why it could not be.
    archs: list[str]
    arch_unproven: str | None
    # The torch ops that importing the target registered, as `namespace::name`.
    ops: list[str]
    schemas: dict[str, str] = {}

    @property
    def incomplete(self) -> str:
        return next((unit.incomplete for unit in self.compiles if unit.incomplete), "")

    def sources(self, outcome: str) -> list[str]:
        return [unit.source for unit in self.compiles if unit.outcome == outcome]


class Target(Struct, frozen=True):
    # By path, relative to the installed package.
    files: dict[str, File]
    # Those of `files` that are shared libraries, the target's own module first.
    libraries: list[str]
    # The stored `Inputs`: those outside the checkout, and the rest.
    outside: str
    inputs: str
    evidence: Evidence

    @property
    def main(self) -> str:
        """The file that stands for the target in reports. With none, as in a package of only Python, its folder."""
        return next(iter(self.libraries or self.files), ".")

    @property
    def sha256(self) -> str | None:
        return self.files[self.main].sha256 if self.files else None

    def accelerated(self) -> dict[str, Compile]:
        """Its accelerated compiles, by identity. Release 0.2.0 recorded none, so there one is derived."""
        whole = " ".join([self.inputs, self.outside, *(file.sha256 for file in self.files.values())])
        return {
            unit.identity or hashlib.sha256(f"{whole} {number}".encode()).hexdigest(): unit
            for number, unit in enumerate(self.evidence.compiles)
            if unit.method != "plain"
        }


class PackageChange(Struct, frozen=True):
    """A file of the package that differs from the baseline. None stands for no file."""

    file: File | None
    baseline_digest: str | None


class TimelineStep(Struct, frozen=True):
    label: str
    name: str
    # Seconds from the start of the build.
    start: float
    seconds: float


class Record(Struct, frozen=True):
    id: int
    created: float
    preset: str
    archs: list[str]
    accelerate: str
    python: str
    package: str
    head: str | None
    # The commit that `package_changes` differ from; None if they were found by content.
    baseline: str | None
    targets: dict[str, Target]
    package_changes: dict[str, PackageChange]
    # One digest for all of the package's sources in the checkout.
    package_digest: str
    editable: bool
    # What set this build off, the targets that were built for it, and those left with old inputs.
    changed: list[str]
    built: list[str]
    stale: list[str]
    timeline: list[TimelineStep]
    seconds: float
    # Whether its targets are all that pip would build, so that one which the project gains or loses follows.
    is_whole: bool = False
    # What `-D` and `--set` gave, by name, with secrets masked.
    values: dict[str, str] = {}
    # The usual variables that shape the code, such as CFLAGS, likewise; and the environment that it was made for.
    variables: dict[str, str] = {}
    made_for: Surroundings | None = None

    def outputs(self) -> dict[str, File]:
        """The files of all targets. Of a generated file that several share, a stale target's gives way."""
        names = sorted(self.targets, key=lambda name: name not in self.stale)
        return {path: file for name in names for path, file in self.targets[name].files.items()}

    def libraries(self) -> list[str]:
        return [path for target in self.targets.values() for path in target.libraries]

    @property
    def code(self) -> frozenset[str]:
        """The SHA-256 of each library."""
        targets = self.targets.values()
        return frozenset(target.files[path].sha256 for target in targets for path in target.libraries)

    @property
    def digest(self) -> str:
        """One digest for all that it installs. Ids will not do: a copy of a store gives them anew."""
        listed = sorted((path, file.sha256 if file else "") for path, file in self.installs().items())
        return hashlib.sha256(ascii(listed).encode()).hexdigest()

    def installs(self) -> dict[str, File | None]:
        """Every file that the build puts in the package, or takes out of it."""
        return {**{path: change.file for path, change in self.package_changes.items()}, **self.outputs()}


class Pin(Struct, frozen=True):
    # The store that `build` is a number in: another checkout may install here too.
    store: str
    build: int
    installed_at: float
    # What buildkit put in the package; None for a file that it deleted.
    files: dict[str, File | None]
    # The builds that were pinned before, oldest first.
    history: list[int]
    # Tells this environment from others that share the store.
    environment: str
    transaction: str
    # The digests of the builds in `history` and of `build`, as far back as they are known.
    digests: list[str] = []
