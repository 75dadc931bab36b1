"""The instructions of a stored build's kernels, from the vendor's disassembler."""

import difflib
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Sequence

from msgspec import Struct

from buildkit.base import files, process
from buildkit.base.errors import UsageError
from buildkit.binary import device
from buildkit.builds.kernels import KernelRow
from buildkit.model.kernel import Kernel
from buildkit.model.project import Project
from buildkit.model.record import Record
from buildkit.session import Session

MOST_KERNELS = 20
# Addresses and encodings shift with every edit, and would bury a diff.
_POSITIONS = re.compile(r"\s*//.*|/\*[0-9a-f]{4,}\*/|(?<=\.L_x)_\d+")


class Listing(Struct, frozen=True):
    name: str
    arch: str
    # The instructions; or against an earlier build, their unified diff.
    text: str


def of_rows(
    session: Session, record: Record, before: Record | None, rows: Sequence[KernelRow]
) -> list[Listing]:
    if len(rows) > MOST_KERNELS:
        session.events.warn(
            f"instructions are shown for {MOST_KERNELS} of {len(rows)} kernels: choose with --match"
        )
    rows = rows[:MOST_KERNELS]
    new = _disassembled(session, record, [row.change.after for row in rows])
    if not before:
        return [
            Listing(row.name, row.change.kernel.arch, "\n".join(lines))
            for row, lines in zip(rows, new, strict=True)
        ]
    old = _disassembled(session, before, [row.change.before for row in rows])
    labels = (f"build {before.id}", f"build {record.id}")
    return [
        Listing(
            row.name, row.change.kernel.arch, "\n".join(difflib.unified_diff(was, now, *labels, lineterm=""))
        )
        for row, was, now in zip(rows, old, new, strict=True)
    ]


def _disassembled(session: Session, record: Record, wanted: Sequence[Kernel | None]) -> list[list[str]]:
    stored = (session.store.objects.path(record.outputs()[path].sha256) for path in record.libraries())
    images = [(image.arch, bytes(image.data)) for path in stored for image in device.images(path)]

    def lines(kernel: Kernel) -> list[str]:
        # Several sources may have an instance of one name, and then the first stands for them.
        mark = f"{kernel.name}\0" if kernel.arch.startswith("sm_") else f"{kernel.name}.kd\0"
        image = next(data for arch, data in images if arch == kernel.arch and mark.encode() in data)
        with tempfile.TemporaryDirectory() as folder:
            files.write(path := f"{folder}/code", image)
            text = _listing(session.project, kernel, path)
        return [" ".join(line.split()) for line in _POSITIONS.sub("", text).splitlines() if line.strip()]

    return [lines(kernel) if kernel else [] for kernel in wanted]


def _listing(project: Project, kernel: Kernel, path: str) -> str:
    if kernel.arch.startswith("sm_"):
        text = process.run([_tool(project, "nvdisasm"), "-c", path]).check("disassemble").stdout
        return text.partition(f".text.{kernel.name}:\n")[2].partition("//-----")[0]
    options = [
        "--no-show-raw-insn",
        "--no-leading-addr",
        "--symbolize-operands",
        f"--disassemble-symbols={kernel.name}",
    ]
    text = process.run([_tool(project, "llvm-objdump"), *options, path]).check("disassemble").stdout
    return text.partition(f"<{kernel.name}>:\n")[2]


def _tool(project: Project, name: str) -> str:
    """The compiler's own knows its archs."""
    compiler, sdk = project.toolchain.compiler, project.toolchain.sdk
    folders = [os.path.dirname(form(compiler)) for form in (str, os.path.realpath)] if compiler else []
    folders += [f"{sdk}/bin", *glob.glob(f"{glob.escape(sdk)}/*/bin")] if sdk else []
    if found := shutil.which(name, path=os.pathsep.join([*folders, project.service_env.get("PATH", "")])):
        return found
    raise UsageError(
        "missing-tool", f"{name} is not in the SDK or on PATH", "Install the SDK's part that has it."
    )
