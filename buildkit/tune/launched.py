"""Finds the kernels that a call launched in the binaries of two builds."""

from collections.abc import Sequence

from buildkit.binary import device, kernels
from buildkit.binary.names import demangle, signature
from buildkit.compile.cache import Cache
from buildkit.model.kernel import Kernel
from buildkit.model.replay import Launched
from buildkit.tune.subject import Subject


class KernelIndex:
    """A binary is read once, however many builds and replays have it."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._code: dict[str, device.DeviceCode] = {}
        self._by_name: dict[str, dict[str, list[Kernel]]] = {}

    def launched(self, a: Subject, b: Subject, names: Sequence[str]) -> list[Launched]:
        """`names` are the profiler's. Those of other libraries are left out."""
        rows = []
        for name in dict.fromkeys(map(signature, demangle(names))):
            before, after = (self._find(subject, name) for subject in (a, b))
            changes = {change.after: change for change in kernels.diff(before, after)}
            for kernel in dict.fromkeys(after):
                moved = kernels.figures(changes[kernel]) if kernel in changes else ""
                figures = (kernel.registers, kernel.spills, kernel.scratch, kernel.lds)
                rows.append(Launched(name, kernel.arch, kernel in changes, *figures, moved))
        return rows

    def device_code(self, subject: Subject, path: str) -> device.DeviceCode:
        if (digest := subject.digests[path]) not in self._code:
            self._code[digest] = device.read(subject.files[path], self._cache)
        return self._code[digest]

    def _find(self, subject: Subject, name: str) -> list[Kernel]:
        found: list[Kernel] = []
        for path in subject.libraries:
            if (digest := subject.digests[path]) not in self._by_name:
                listed = self.device_code(subject, path).kernels
                by_name = self._by_name[digest] = {}
                for kernel, plain in zip(listed, demangle(each.name for each in listed), strict=True):
                    by_name.setdefault(key_of(plain), []).append(kernel)
            found += self._by_name[digest].get(key_of(name), [])
        return found


def key_of(demangled: str) -> str:
    """Demanglers differ in their spaces."""
    return signature(demangled).replace(" ", "")
