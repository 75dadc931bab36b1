"""What a backend is given, what it must do, and what it gives back. Nothing else knows a build system."""

import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from buildkit.base.digest_index import Digests
from buildkit.base.errors import Failure, some
from buildkit.base.events import Events
from buildkit.model.costs import Costs
from buildkit.model.draft import Instances
from buildkit.model.inputs import Inputs
from buildkit.model.project import Project
from buildkit.model.record import Compile, TimelineStep
from buildkit.project.fingerprints import Fingerprints
from buildkit.shim.receipt import Part

# With these variables, no compiler cache answers.
NO_CACHES = {"CCACHE_DISABLE": "1", "SCCACHE_RECACHE": "1"}


@dataclass(frozen=True)
class Timeline:
    started: float = field(default_factory=time.time)
    steps: list[TimelineStep] = field(default_factory=list)

    def add(self, label: str, name: str, start: float, seconds: float | None = None) -> float:
        """Notes a step and returns its length, which by default is until now."""
        length = time.time() - start if seconds is None else seconds
        self.steps.append(TimelineStep(label, name, round(start - self.started, 3), round(length, 3)))
        return length


@dataclass(frozen=True)
class BuildContext:
    project: Project
    # Of the snapshot that is to be built.
    fingerprints: Fingerprints
    digests: Digests
    events: Events
    timeline: Timeline = field(default_factory=Timeline)
    costs: Costs = field(default_factory=Costs)
    # Whether to compile every source again, past all caches.
    force: bool = False
    # By their paths in the checkout, the sources that must not be accelerated.
    plain_sources: Collection[str] = ()
    # Whether compiles may take shortcuts. What comes of that must not be stored or installed.
    draft: bool = False
    # The kernel instances that a draft needs, if not all.
    instances: Instances | None = None
    # Whether `configure` is only to learn the targets and their commands. It then compiles nothing, so
    # what it learns of a project's script may be wrong, and must not lead to an install.
    is_survey: bool = False


class Forecast(NamedTuple):
    # Why a configure would run. Until it has, the sources to compile are not known.
    configure: str
    sources: list[str] | None


class Built(NamedTuple):
    """A target that was built, and is not yet checked or stored. Sources are paths in the checkout."""

    # By their paths in the package.
    files: dict[str, Path]
    inputs: Inputs
    compiles: list[Compile]
    hipified: list[str]
    hipify_untouched: list[str]
    linked: bool
    # Of a draft: each object that lacks some kernel instances.
    parts: list[Part]


class Attempt(NamedTuple):
    """One command of a build that went on after errors."""

    # Of a compile: its source's path in the checkout, that source in the overlay, and its object.
    source: str
    text: Path | None
    object: Path
    is_generator: bool
    # Whether it and all that it needs succeeded.
    built: bool
    # If it failed: what it printed, and for a compile the compiler's own command.
    output: list[str] | None
    command: list[str]


class PlainObject(NamedTuple):
    unit: Compile
    accelerated: Path
    # Or why there is none.
    plain: Path | Failure


class LeftOut(Failure):
    """The build looked for files of the checkout that the overlay lacks."""

    def __init__(self, paths: Collection[str]) -> None:
        message = f"the build looks for {some(sorted(paths))}, which is not among the copied sources"
        super().__init__("left-out", message, "Run `buildkit rebuild`, which copies it.")


class DownloadFailed(Failure):
    """A dependency could not be fetched."""


class Backend(Protocol):
    """A build system, made from a `BuildContext`. It builds the overlay, and writes only in the work dir."""

    # These change nothing, and need no lock.

    def forecast(self, target: str) -> Forecast:
        """What building the target would run, once the overlay is synced."""

    def time_configure(self, sources: Path, build: Path) -> float:
        """The seconds of a fresh configure of these sources into that folder, with the plain tool."""

    # From here on, the work dir is locked and the overlay holds the snapshot.

    def configure(self) -> None:
        """Learns the targets and their commands, unless nothing that decides them has changed. It comes first.

        A project's own script is run to its end for that, so this may compile.
        """

    def targets(self) -> dict[str, str]:
        """Each name that a user may give, with the name of the group that is installed for it."""

    def default_targets(self) -> list[str]:
        """What pip would build, where that is known."""

    def compiles(self, target: str) -> dict[str, list[str]]:
        """The target's sources, each with the archs in its command. An unknown target is a UsageError."""

    def uses_torch(self) -> bool: ...

    def why_no_code_for(self, archs: list[str]) -> tuple[str, str]:
        """Why the project would leave these archs out, if that is known, and what to do."""

    def build(self, targets: list[str]) -> None: ...

    def outputs(self, target: str) -> Built:
        """After `build`: which files go where, and all that they were made from."""

    def device_objects(self, target: str) -> dict[str, list[Path]]:
        """Where the objects of each source with device code lie. One may be missing, or stale."""

    def build_objects(self, target: str, sources: Collection[str]) -> tuple[list[Compile], list[Part]]:
        """Compiles just these sources, and links nothing. The results are as in `Built`."""

    def preprocessed(self, target: str, source: str) -> bytes | None:
        """After `build`: the preprocessed source, with its macros' definitions. None if that fails."""

    def precompile(
        self, targets: list[str], but: Collection[str], must_stop: Callable[[], object]
    ) -> Iterator[str]:
        """Precompiles the headers for drafts of the targets' sources, and yields each source that is done.

        This needs no `configure`, and does nothing unless there has been one.
        """

    # For `ops compile` and `ops repro`.

    def attempt(self, targets: list[str]) -> dict[str, list[Attempt]]:
        """Builds all that can be built."""

    def attempt_source(self, target: str, source: str) -> Attempt: ...

    # For `audit --quick`.

    def compile_plainly(self, units: Sequence[Compile]) -> Generator[PlainObject, None, None]:
        """Compiles anew those objects of a stored build that the work dir holds. This needs no `configure`."""

    def remake(self, units: Sequence[Compile]) -> None:
        """Builds a stored build's objects in the work dir again, as far as the project still has them."""
