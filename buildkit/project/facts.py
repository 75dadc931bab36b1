"""Remembers what is slow to learn, for as long as the files that it came from keep their stat."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from buildkit.base import cachefile, digests
from buildkit.base.digest_index import Digests

# The answer, in plain built-in types, and the paths that it depends on.
Learned = tuple[Any, Iterable[str]]


class Facts:
    def __init__(self, home: Path, known: Digests) -> None:
        # Beside the work dirs of a checkout's presets.
        self._folder = home / "facts"
        self.digests = known

    def get(self, topic: str, question: object, learn: Callable[[], Learned]) -> Any:
        path = self._folder / f"{topic}-{digests.of_bytes(repr(question))[:16]}"
        if saved := cachefile.load(path):
            answer, signatures = saved
            if all(self.digests.seen.note(source) == signature for source, signature in signatures.items()):
                return answer
        answer, sources = learn()
        signatures = {source: self.digests.seen.note(source) for source in sources}
        if self.digests.seen.unsettled.isdisjoint(signatures):
            cachefile.save(path, (answer, signatures))
        return answer
