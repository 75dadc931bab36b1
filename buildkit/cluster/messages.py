"""What a node is asked, and what it answers. Both ends run the same buildkit, so none of this is an interface."""

from msgspec import Struct

from buildkit.model.gate import Finding
from buildkit.model.preset import Preset
from buildkit.model.project import Surroundings
from buildkit.model.record import Record


class Setup(Struct, frozen=True):
    """What a node would otherwise learn from the checkout."""

    # A node pins builds by this store's ids.
    store: str | None
    package: str
    preset_name: str
    preset: Preset
    # By config key.
    settings: dict[str, object]
    made_for: Surroundings


class Look(Struct, frozen=True, tag=True):
    """Changes nothing, and only says what the node holds."""


class Stage(Struct, frozen=True, tag=True):
    """Stores the files that come with it, and finds all that would stop their install."""

    overwrite: bool


class Commit(Struct, frozen=True, tag=True):
    overwrite: bool


class Restore(Struct, frozen=True, tag=True):
    pass


class JudgeFiles(Struct, frozen=True, tag=True):
    """Judges gates 3 and 4."""

    targets: list[str]
    ops: list[str]


class JudgeProcesses(Struct, frozen=True, tag=True):
    """Judges gate 5. `wanted` are the targets that a worker must have loaded, if a service was named."""

    targets: list[str]
    wanted: list[str]
    is_named: bool = False
    is_idle: bool = False
    # For the workers of a service that was just stopped to end.
    patience_s: float = 0


class Call(Struct, frozen=True, tag=True):
    """Runs one of buildkit's functions, given the node's session and the folder of the files that were sent."""

    pickled: bytes


Step = Call | Look | Stage | Commit | Restore | JudgeFiles | JudgeProcesses


class Question(Struct, frozen=True):
    setup: Setup
    step: Step
    record: Record | None


class Problem(Struct, frozen=True):
    """What went wrong on a node. `kind` is an error's, or `lost` for a node that did not answer."""

    kind: str
    message: str
    hint: str


class Answer(Struct, frozen=True):
    problem: Problem | None = None
    # After the step: the build that is installed whole, and in words what is.
    build: int | None = None
    holds: str = "unknown"
    has_record: bool = False
    # The SHA-256 of the record's files that the node has no copy of.
    lacks: list[str] = []
    changed: list[str] = []
    warnings: list[str] = []
    # By the gate's number.
    findings: dict[int, list[Finding]] = {}
    # As `gates.place` gives it.
    place: str = ""
    ray_session: str = ""
    # What a `Call` has returned.
    pickled: bytes = b""

    @property
    def has_no_package(self) -> bool:
        return bool(self.problem and self.problem.kind == "missing-package")


class Share(Struct, frozen=True):
    """What one node compiled."""

    parts: int
    seconds: float
    sent: int
    received: int


class Tally(Struct, frozen=True):
    # All that were compiled, here or there.
    parts: int
    nodes: dict[str, Share]
    # Why a node did less, or nothing.
    notes: dict[str, str]
