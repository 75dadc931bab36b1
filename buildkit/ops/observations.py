"""What a worker reports about the machine, and about one operator."""

import msgspec


class Card(msgspec.Struct, frozen=True):
    name: str
    memory: int


class Machine(msgspec.Struct, frozen=True):
    device: str
    key: str
    cards: list[Card]
    torch: str
    python: str
    backend: str


class Outcome(msgspec.Struct, frozen=True):
    """What came of one layout. `status` is right, wrong, missing, error, crash or hang."""

    status: str
    detail: str = ""
    seconds: float | None = None


class Observation(msgspec.Struct):
    """What a worker reported about one operator, up to where it stopped."""

    step: str = "start"
    machine: Machine | None = None
    error: str = ""
    death: Outcome | None = None
    healthy: bool = True
    output: str = ""
    loaded: list[str] = []
    import_error: str = ""
    registration: str = ""
    contiguous: Outcome | None = None
    strided: Outcome | None = None
    contiguous_inputs: list[str] = []
    strided_inputs: list[str] = []
    bytes: float | None = None
    flops: float = 0
    unmeasured: str = ""
    reached: list[str] = []
    fallbacks: list[str] = []
    kernels: list[str] = []
    kernel_seconds: float | None = None
    through_host: bool = False
    scratch: int | None = None
    half_scratch: int | None = None

    @property
    def right(self) -> bool:
        return is_right(self.contiguous)


def is_right(outcome: Outcome | None) -> bool:
    return outcome is not None and outcome.status == "right"
