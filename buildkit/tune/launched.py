"""Finds the kernels that a call launched in the binaries of two builds."""

from collections.abc import Sequence

from buildkit.binary import device, kernels
from buildkit.binary.names import demangle, signature
from buildkit.model.kernel import Kernel
from buildkit.model.replay import Launched
from buildkit.tune.subject import Subject


class KernelIndex:
    """A binary is read once, however many builds and replays have it."""

    def __init__(self) -> None:
        self._read: dict[str, dict[str, list[Kernel]]] = {}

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

    def _find(self, subject: Subject, name: str) -> list[Kernel]:
        found: list[Kernel] = []
        for path in subject.libraries:
            if (digest := subject.digests[path]) not in self._read:
                listed = device.read(subject.files[path]).kernels
                by_name = self._read[digest] = {}
                for kernel, plain in zip(listed, demangle(each.name for each in listed), strict=True):
                    by_name.setdefault(_key(signature(plain)), []).append(kernel)
            found += self._read[digest].get(_key(name), [])
        return found


def _key(name: str) -> str:
    """Demanglers differ in their spaces."""
    return name.replace(" ", "")
