"""Makes JSON of what torch's profiler writes: it copies names and values into its output unchecked."""

import re
from typing import IO

_BLOCK = 1 << 20
_CONTROLS = bytes.maketrans(bytes(range(32)), b" " * 32)
_NAME = re.compile(rb'("name": ")([^\n]*?)(", "pid")')
_ESCAPE = re.compile(rb'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\')
_NO_NUMBER = re.compile(rb'(":|[,\[])( *)-?(?:inf|nan|Infinity|NaN)(?= *[,\]}])')
_HUGE = re.compile(rb'(": *-?\d{19,})(?= *[,}])')


class Mended:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._rest = stream, b""

    def read(self, size: int) -> bytes:
        """The parser takes a block of any length. Each ends with an object, so that no token is cut."""
        while size and (more := self._stream.read(_BLOCK)):
            whole, end, self._rest = (self._rest + more).rpartition(b"}")
            if end:
                return _mend(whole + end)
        block, self._rest = (self._rest, b"") if size else (b"", self._rest)
        return _mend(block)


def _mend(block: bytes) -> bytes:
    block = _NAME.sub(lambda name: name[1] + re.sub(rb'\\?"', b"'", name[2]) + name[3], block)
    block = _ESCAPE.sub(lambda escape: escape[1] or b"/", block.translate(_CONTROLS))
    block = _HUGE.sub(rb"\1.0", _NO_NUMBER.sub(rb"\1\2null", block))
    return block.decode(errors="replace").encode()
