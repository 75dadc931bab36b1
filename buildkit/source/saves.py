"""Hears of saves in the checkout. What it hears are hints: the scan decides what has changed."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from watchdog import events as fs
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from buildkit.base import mounts, stats
from buildkit.base.events import Events
from buildkit.base.stats import Signature

# An editor's save is a burst of events, and a branch switch a longer one.
_QUIET_S, _LONGEST_BURST_S = 0.04, 3.0
# The shortest pause between polls, and how many times a poll's own length the pause is at least.
_POLLING, _BEHIND_INOTIFY = (0.3, 2), (3.0, 300)
_HEARD: list[type[fs.FileSystemEvent]] = [
    *(fs.FileCreatedEvent, fs.FileModifiedEvent, fs.FileMovedEvent, fs.FileDeletedEvent),
    *(fs.DirCreatedEvent, fs.DirMovedEvent, fs.DirDeletedEvent),
]


class Saves(fs.FileSystemEventHandler):
    """Listens to inotify where that works, and polls in any case: often without it, rarely with it."""

    def __init__(
        self, checkout: Path, matters: Callable[[str, str], bool], events: Events, *, poll: bool
    ) -> None:
        """Asks `matters` about each absolute path, and whether it is a "folder", a new "name" or "content"."""
        self._checkout, self._matters, self._events = checkout, matters, events
        self._observer: BaseObserver | None = None
        self._heard = threading.Condition()
        self._paths: set[str] = set()
        self._last_heard = 0.0
        self._folders_changed = True
        self._expected: dict[str, Signature | None] = {}
        self._stopped = threading.Event()
        self.polling = poll or mounts.is_remote(checkout)
        if self.polling:
            why = "asked" if poll else f"{mounts.filesystem(checkout)} does not report other machines' writes"
            events.say("watch", f"polling {checkout}, as {why}")

    def __enter__(self) -> "Saves":
        self._listen()
        threading.Thread(target=self._poll, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._stop_listening()

    def expect(self, signatures: Mapping[str, Signature | None]) -> None:
        """Notes what the latest scan saw, for the polls to compare with."""
        self._expected = dict(signatures)

    def expect_too(self, signatures: Mapping[str, Signature | None]) -> None:
        self._expected = self._expected | dict(signatures)

    def pending(self) -> set[str]:
        with self._heard:
            return set(self._paths)

    def wait(self) -> set[str]:
        """The paths of the next burst of saves."""
        with self._heard:
            self._heard.wait_for(lambda: self._paths)
            deadline = time.monotonic() + _LONGEST_BURST_S
            while (left := min(self._last_heard + _QUIET_S, deadline) - time.monotonic()) > 0:
                self._heard.wait(left)
            paths, self._paths = self._paths, set()
        self._listen()
        return paths

    def on_any_event(self, event: fs.FileSystemEvent) -> None:
        kind = "folder" if event.is_directory else "content" if event.event_type == "modified" else "name"
        for path in filter(None, map(os.fsdecode, (event.src_path, event.dest_path))):
            if path in self._expected:  # Or a poll could report this save again, while its round is running.
                self._expected[path] = stats.signature(path)
            self._hear(path, kind)

    def _hear(self, path: str, kind: str) -> None:
        if self._matters(path, kind):
            with self._heard:
                self._folders_changed |= kind == "folder"
                self._paths.add(path)
                self._last_heard = time.monotonic()
                self._heard.notify_all()

    def _listen(self) -> None:
        """Sets the watches. They follow inodes, so all are set again once a folder is added or replaced."""
        if self.polling or not self._folders_changed:
            return
        self._folders_changed = False
        self._stop_listening()
        try:
            self._observer = Observer(timeout=60)
            self._observer.schedule(self, str(self._checkout), recursive=True, event_filter=_HEARD)
            self._observer.start()
        except FileNotFoundError:
            self._folders_changed = True
        except OSError as error:
            self._stop_listening()
            self.polling = True
            why = f"inotify cannot watch it: {error.strerror}"
            self._events.say("watch", f"polling {self._checkout}, as {why}")

    def _stop_listening(self) -> None:
        if self._observer:
            self._observer.stop()
            self._observer = None

    def _poll(self) -> None:
        took = 0.0
        while True:
            shortest, factor = _POLLING if self.polling else _BEHIND_INOTIFY
            if self._stopped.wait(max(shortest, min(took * factor, 60))):
                return
            start, expected = time.monotonic(), self._expected
            changed = stats.differing(stats.batched(expected))
            took = time.monotonic() - start
            # Otherwise a scan has seen these changes meanwhile.
            if expected is self._expected:
                for path, now in changed.items():
                    before, expected[path] = expected[path], now
                    replaced = not (before and now and stats.unpack(before).inode == stats.unpack(now).inode)
                    self._hear(path, "folder" if replaced and not os.path.isfile(path) else "name")
