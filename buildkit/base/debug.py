"""What `--debug` shows: why something was not reused, and the errors that were handled in silence."""

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# These only answer a question, such as whether a file is there.
_ORDINARY = (StopIteration, GeneratorExit, SystemExit, FileNotFoundError, NotADirectoryError)

_listeners: list[Callable[[str], None]] = []


def say(text: str) -> None:
    for listener in _listeners:
        listener(text)


def listen(listener: Callable[[str], None]) -> None:
    """Sends `listener` all notes and errors. Errors are traced, so that no `except` can forget its own."""
    import threading

    last: list[object] = [None]

    def on_event(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and argument[1] is not last[0] and not isinstance(argument[1], _ORDINARY):
            last[0] = error = argument[1]
            place = f"{os.path.relpath(frame.f_code.co_filename, _PACKAGE)}:{frame.f_lineno}"
            say(f"{type(error).__name__} at {place}: {error}")
        return on_event

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        frame.f_trace_lines = False
        return on_event if frame.f_code.co_filename.startswith(_PACKAGE) else None

    _listeners.append(listener)
    threading.settrace(on_call)
    sys.settrace(on_call)
