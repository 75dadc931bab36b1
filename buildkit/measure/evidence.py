"""What logs, traces and results share: they may be gzipped, and must be newer than the install."""

import contextlib
import gzip
import re
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from buildkit.base.errors import UsageError
from buildkit.model.gate import Finding

TAIL_BYTES = 3000
_BLOCK, _LONGEST_LINE = 1 << 22, 1 << 16
_BOM = b"\xef\xbb\xbf"


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with open(path, "rb") as stream:
            head = stream.peek(3)
            if head[:2] in (b"\xff\xfe", b"\xfe\xff"):
                raise UsageError("evidence", f"{path} is UTF-16", "Save it as UTF-8.")
            if head.startswith(_BOM):
                stream.read(len(_BOM))
            yield cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if head.startswith(b"\x1f\x8b") else stream
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        message = f"{path} is cut short or garbled: {error}"
        raise UsageError("evidence", message, "Wait until it is written.") from None


def tail(path: Path) -> str:
    with path.open("rb") as stream:
        stream.seek(max(path.stat().st_size - TAIL_BYTES, 0))
        return stream.read().decode(errors="replace")


def blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """Whole lines, unless one is very long."""
    while block := stream.read(_BLOCK):
        yield block + stream.readline(_LONGEST_LINE)


def too_old(what: object, when: float, installed_at: float) -> Finding:
    times = (time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment)) for moment in (when, installed_at))
    text = "{} is from {}, older than the install at {}: it proves nothing".format(what, *times)
    return Finding("fail", text, "Restart the service and run the workload again.")


def normal(value: str) -> str:
    """A field's value, however it was printed: `torch.Size([1, 4096])` is `(1,4096)`."""
    text = re.sub(r"^torch\.size\((.*)\)$|^torch\.|[\s'\"]", r"\1", value.strip().lower())
    return text.replace("[", "(").replace("]", ")").replace(",)", ")")


def shape(value: str) -> str:
    """A shape, however it was printed: also as `1,4096` or `1x4096`."""
    text = normal(value)
    return f"({text.replace('x', ',').rstrip(',')})" if re.fullmatch(r"[\d,x]+", text) else text
