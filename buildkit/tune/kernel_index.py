"""The code in the libraries that are replayed, and its kernels by the names that a profiler gives them."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from buildkit.base.errors import BuildkitError
from buildkit.binary import changes, device, host, kernels, names
from buildkit.binary.fatbin import Image
from buildkit.binary.host import HostCode
from buildkit.model.kernel import Kernel
from buildkit.model.replay import Launched
from buildkit.shim.cache import Cache
from buildkit.tune.subject import Subject

_MOST_HOSTS = 4


class KernelIndex:
    """The kernels in builds' binaries. A binary is read once, however many builds and replays have it."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        # By the library's digest.
        self.known: dict[str, device.DeviceCode] = {}
        self.hosts: dict[str, HostCode] = {}
        self._alike: dict[tuple[str, str], changes.HostChanges] = {}
        self._by_name: dict[str, dict[str, list[Kernel]]] = {}

    def launched(self, a: Subject, b: Subject, profiled: Sequence[str]) -> list[Launched]:
        """B's kernels among those that the profiler names, and how each differs from A's."""
        rows: list[Launched] = []
        for name in dict.fromkeys(map(names.signature, names.demangle(profiled))):
            rows += as_launched(self.find(a, name), self.find(b, name), name)
        return rows

    def device_code(self, subject: Subject, path: str) -> device.DeviceCode:
        digest = subject.digests[path]
        if digest not in self.known:
            self.known[digest] = device.read(subject.files[path], self._cache)
        return self.known[digest]

    def host_changes(self, a: Path, b: Path, is_moved: changes.MovedLine) -> changes.HostChanges:
        """The host functions that differ between two libraries."""
        # Reading a host's code takes a second, and an edit of a kernel mostly leaves it as it was.
        pair = host.digest(a), host.digest(b)
        if pair[0] == pair[1]:
            return changes.HostChanges([], [], [])
        found = self._alike.get(pair) or changes.between(self.host_code(a), self.host_code(b), is_moved)
        if not any(found):
            self._alike[pair] = found
        return found

    def host_code(self, file: Path) -> HostCode:
        digest = host.digest(file)
        self.hosts[digest] = self.hosts.pop(digest) if digest in self.hosts else host.read(file)
        self.hosts = dict(list(self.hosts.items())[-_MOST_HOSTS:])
        return self.hosts[digest]

    def of(self, subject: Subject) -> list[Kernel]:
        return [kernel for path in subject.libraries for kernel in self.device_code(subject, path).kernels]

    def find(self, subject: Subject, name: str) -> list[Kernel]:
        """The kernels that the profiler calls so."""
        found: list[Kernel] = []
        for path in subject.libraries:
            digest = subject.digests[path]
            if digest not in self._by_name:
                listed = self.device_code(subject, path).kernels
                by_name = self._by_name[digest] = {}
                for kernel, key in zip(listed, names.keys(each.name for each in listed), strict=True):
                    by_name.setdefault(key, []).append(kernel)
            found += self._by_name[digest].get(names.keys([name])[0], [])
        return found


def as_launched(before: list[Kernel], after: list[Kernel], name: str = "") -> list[Launched]:
    changed, rows = {change.after: change for change in kernels.diff(before, after)}, []
    for kernel in dict.fromkeys(after):
        moved = kernels.figures(changed[kernel]) if kernel in changed else ""
        figures = (kernel.registers, kernel.spills, kernel.scratch, kernel.lds)
        rows.append(Launched(name or kernel.name, kernel.arch, kernel in changed, *figures, moved))
    return rows


def compiled_at_run_time(binaries: Iterable[tuple[str, str, int]]) -> list[Kernel]:
    """The kernels in the files that a worker has saved of Triton's. Their shared memory is given at the launch."""
    found = []
    for path, arch, shared in binaries:
        with contextlib.suppress(BuildkitError, OSError):
            listed, _ = device.read_image(Image(arch, memoryview(Path(path).read_bytes())))
            found += [replace(kernel, lds=(kernel.lds or 0) + shared) for kernel in listed]
    return found
