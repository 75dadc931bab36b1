"""How the steps say what they are doing, without knowing who listens."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from buildkit.base.errors import BuildkitError, from_os_error
from buildkit.base.secrets import redact


class Event(NamedTuple):
    label: str
    text: str
    time: float
    fields: dict[str, object]


class Activity(NamedTuple):
    """Something that is running now; `expected` is how many seconds it took the last time."""

    name: str
    started: float
    expected: float | None = None


class Events:
    """Collects the events and the tools' output of one run, and passes events on as they happen."""

    def __init__(
        self,
        on_event: Callable[[Event], None] = lambda event: None,
        on_progress: Callable[[list[Activity]], None] = lambda tasks: None,
        on_commit: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_event, self._on_progress, self._on_commit = on_event, on_progress, on_commit
        self.history: list[Event] = []
        self.transcript: list[str] = []

    def fresh(self) -> "Events":
        """The same listeners with nothing collected, for the next of several runs."""
        return Events(self._on_event, self._on_progress)

    def pass_on(self, event: Event) -> None:
        """Shows an event that another `Events` collects."""
        self._on_event(event)

    def say(self, label: str, text: str, **fields: object) -> None:
        """One line for the user, such as `link  _C.so`. An empty label prints the text as it is."""
        event = Event(label, redact(text), time.time(), fields)
        self.history.append(event)
        self._on_event(event)

    def once(self, label: str, text: str, **fields: object) -> None:
        if redact(text) not in self.texts(label):
            self.say(label, text, **fields)

    def warn(self, text: str) -> None:
        self.once("warning", text)

    @contextlib.contextmanager
    def optional(self, consequence: str) -> Iterator[None]:
        """Turns a failure in the block into a warning, for work that is not worth a finished build."""
        try:
            yield
        except (BuildkitError, OSError) as error:
            cause = from_os_error(error) if isinstance(error, OSError) else error
            self.warn(f"{consequence}: {cause.message}")

    def committing(self) -> None:
        """Announces that an install is about to become final."""
        self._on_commit()

    def texts(self, label: str) -> list[str]:
        return [event.text for event in self.history if event.label == label]

    def log(self, text: str) -> None:
        """A line for the build's full log only."""
        self.transcript.append(redact(text))

    def progress(self, tasks: list[Activity]) -> None:
        """Shows what is running now; an empty list ends the display."""
        self._on_progress(tasks)
