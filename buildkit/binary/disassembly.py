"""Has objdump find the addresses and the padding in x86-64 code. All other code is compared as bytes."""

import bisect
import itertools
import os
import re
import subprocess
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from buildkit.base import process
from buildkit.base.errors import UsageError

_LINE = re.compile(r" *([0-9a-f]+):\t([0-9a-f ]+)\t(.*)")
_PADDING = re.compile(r"(data16 |cs )*(nop[lw]?|int3|xchg +%ax,%ax)( |$)")
_BRANCH = re.compile(r"(?:[\w.]+ +)*?(?:callq?|j\w+|loop\w*) +([0-9a-f]+) <(.*)>$")
_RIP = re.compile(r"(-?0x[0-9a-f]+)\(%rip\).*# ([0-9a-f]+)")
_LEA = re.compile(r"leaq? .*\(%rip\),(%\w+)")
_TABLE_LOAD = re.compile(r"movslq +(?:0x0)?\((%\w+),%\w+,4\),(%\w+)")
_INDIRECT_JUMP = re.compile(r"(notrack )?jmpq? +\*%")
# How many instructions may stand between loading a table's entry and adding the table's address to it.
_TABLE_WINDOW = 6
# Parts of a library are disassembled side by side.
_MOST_PARTS, _LEAST_FUNCTIONS_IN_A_PART = 8, 100


class Instruction(NamedTuple):
    address: int
    size: int
    # With zeros for the address that it holds. Padding has none.
    code: bytes
    # That address, or `name@plt`.
    target: int | str | None


class Listing(NamedTuple):
    # Only those that hold an address or are padding.
    instructions: list[Instruction]
    # Tables of offsets from their own start, as a switch compiles to, and the jumps through a register.
    tables: set[int]
    jumps: list[int]

    def within(self, start: int, end: int) -> list[Instruction]:
        first, last = (bisect.bisect_left(self.instructions, (address,)) for address in (start, end))
        return self.instructions[first:last]

    def after_padding(self, address: int) -> int:
        while (here := self.within(address, address + 1)) and not here[0].code:
            address += here[0].size
        return address


def read(path: Path, functions: list[int]) -> Listing:
    """`functions` are addresses at which an instruction is known to start."""
    found = Listing([], set(), [])
    held: dict[str, int] = {}
    recent: deque[str] = deque(maxlen=_TABLE_WINDOW)
    for line in filter(None, map(_LINE.match, _lines(path, sorted(set(functions))))):
        address, code, text = int(line[1], 16), bytes.fromhex(line[2]), line[3]
        if _PADDING.match(text):
            found.instructions.append(Instruction(address, len(code), b"", None))
            continue
        target: int | str | None = None
        if "%rip" in text and (rip := _RIP.search(text)):
            target = int(rip[2], 16)
            distance = (int(rip[1], 16) & 0xFFFFFFFF).to_bytes(4, "little")
            code = code.replace(distance, bytes(4), 1)
            if lea := _LEA.match(text):
                held[lea[1]] = target
        elif len(code) > 4 and text.endswith(">") and (branch := _BRANCH.match(text)):
            target = branch[2] if branch[2].endswith("@plt") else int(branch[1], 16)
            code = code[:-4] + bytes(4)
        elif _INDIRECT_JUMP.match(text):
            found.jumps.append(address)
        elif text.startswith(("add", "lea")):
            for entry in filter(None, map(_TABLE_LOAD.match, recent)):
                if entry[1] in held and entry[1] in text and entry[2] in text:
                    found.tables.add(held[entry[1]])
        recent.append(text)
        if target is not None:
            found.instructions.append(Instruction(address, len(code), code, target))
    return found


def _lines(path: Path, functions: list[int]) -> "itertools.chain[str]":
    step = max(_LEAST_FUNCTIONS_IN_A_PART, len(functions) // _MOST_PARTS + 1)
    bounds = [0, *functions[step::step], 1 << 62]
    with ThreadPoolExecutor(_MOST_PARTS) as pool:
        return itertools.chain(*pool.map(_lines_of_a_part, itertools.repeat(path), bounds, bounds[1:]))


def _lines_of_a_part(path: Path, start: int, end: int) -> list[str]:
    """The quarter of objdump's lines that may matter. Plain tests for text are far quicker than a pattern."""
    command = ["objdump", "--disassemble", "--disassemble-zeroes", "--insn-width=15"]
    command += [f"--start-address={start}", f"--stop-address={end}", str(path.absolute())]
    kept, window = [], 0
    with process.started(command, env={**os.environ, "LC_ALL": "C"}, stderr=subprocess.DEVNULL) as child:
        for line in child.stdout or ():
            if "nop" in line or "int3" in line or "xchg" in line:
                window += bool(window)  # Padding does not count.
                kept.append(line)
            elif "movslq" in line:
                window = _TABLE_WINDOW + 1
                kept.append(line)
            elif window or "<" in line or "%rip" in line or "*%" in line:
                kept.append(line)
            window -= bool(window)
        if code := child.wait():
            raise UsageError("disassemble", f"`{process.quote(command)}` {process.describe_exit(code)}")
    return kept
