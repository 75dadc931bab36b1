"""Has a worker tell which of some host functions run. `probes/ops/replay_trace.c` does that with breakpoints."""

import os
from collections.abc import Mapping
from pathlib import Path

from buildkit.base import elf, files, process
from buildkit.tune.reach import Site
from buildkit.workers.channel import PROBES

_BREAKPOINT = 0xCC


class Tracer:
    """The library that notes hits. Its `folder` outlasts the workers, so what ran before a crash is known."""

    def __init__(self, folder: Path, env: Mapping[str, str]) -> None:
        self.library, self.hits = folder / "trace.so", folder / "hits"
        source = PROBES / "replay_trace.c"
        process.run(["cc", "-shared", "-fPIC", source, "-o", self.library, "-ldl"], env=env).check("compile")
        self.hits.touch()

    def take_hits(self, copies: Mapping[str, Path]) -> set[Site]:
        """The sites hit since the last call. `copies` are the loaded libraries, by their paths in the package."""
        libraries = {os.path.realpath(copy): path for path, copy in copies.items()}
        rows = (line.partition(" ") for line in os.fsdecode(files.read(self.hits)).splitlines())
        found = {Site(libraries[copy], int(address)) for address, _, copy in rows if copy in libraries}
        os.truncate(self.hits, 0)
        return found


class Breakpoints:
    """The breakpoints of one loaded build."""

    def __init__(self, sites: list[Site], originals: Mapping[str, Path], copies: Mapping[str, Path]) -> None:
        self.copies = copies
        # Each a copy, an address, its place in the file, and the true byte.
        self._rows: list[tuple[str, int, int, int]] = []
        for path in {site.library for site in sites}:
            library, copy = elf.load(originals[path]), str(copies[path].resolve())
            code = [section for section in library.sections if section.flags & elf.EXECUTE]
            with open(f"{copy}.bytes", "wb") as table:
                for address in (site.address for site in sites if site.library == path):
                    section = next(each for each in code if 0 <= address - each.address < each.size)
                    byte = library.content(section)[address - section.address]
                    os.pwrite(table.fileno(), bytes([byte]), address)
                    self._rows.append((copy, address, section.offset + address - section.address, byte))

    def set_in_files(self) -> None:
        """Sets them in the copies before those are loaded, to see what runs then."""
        for copy, _, offset, _ in self._rows:
            with open(copy, "r+b") as stream:
                os.pwrite(stream.fileno(), bytes([_BREAKPOINT]), offset)

    def changes(self, *, are_set: bool) -> list[tuple[str, int, int]]:
        """The bytes that the worker must `put` in its memory, to set or clear them."""
        return [(copy, address, _BREAKPOINT if are_set else byte) for copy, address, _, byte in self._rows]
