"""Finds the addresses in x86-64 code, with binutils' objdump."""

import os
import re
import subprocess
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from buildkit.base import process
from buildkit.base.errors import UsageError

_LINE = re.compile(r" *([0-9a-f]+):\t([0-9a-f ]+?) *\t(.*)")
_PADDING = re.compile(r"(data16 |cs )*(nop[lw]?|int3|xchg +%ax,%ax)( |$)")
_BRANCH = re.compile(r"(?:[\w.]+ +)*?(?:callq?|j\w+|loop\w*) +([0-9a-f]+) <(.*)>$")
_RIP = re.compile(r"(-?0x[0-9a-f]+)\(%rip\).*# ([0-9a-f]+)")
_LEA = re.compile(r"leaq? .*\(%rip\),(%\w+)")
_TABLE_LOAD = re.compile(r"movslq +(?:0x0)?\((%\w+),%\w+,4\),(%\w+)")
_INDIRECT_JUMP = re.compile(r"(notrack )?jmpq? +\*%")
# How many instructions may stand between loading a table's entry and adding the table's address to it.
_TABLE_WINDOW = 6


class Instruction(NamedTuple):
    """`code` has zeros for the address; `target` is that address, or `name@plt`."""

    address: int
    code: bytes
    target: int | str | None


class Disassembly(NamedTuple):
    """`tables` hold offsets from their own start, as a switch compiles to; `jumps` go through a register."""

    instructions: list[Instruction]
    tables: set[int]
    jumps: list[int]


def _listing(path: Path) -> Iterator[str]:
    """Line by line: the whole is many times the size of the code."""
    command = ["objdump", "--disassemble", "--disassemble-zeroes", "--insn-width=15", str(path.absolute())]
    with process.started(command, env={**os.environ, "LC_ALL": "C"}, stderr=subprocess.DEVNULL) as child:
        yield from child.stdout or ()
        if code := child.wait():
            raise UsageError("disassemble", f"`{process.quote(command)}` {process.describe_exit(code)}")


def disassemble(path: Path) -> Disassembly:
    """Without the padding between functions."""
    found = Disassembly([], set(), [])
    held: dict[str, int] = {}
    recent: deque[str] = deque(maxlen=_TABLE_WINDOW)
    for line in filter(None, map(_LINE.match, _listing(path))):
        address, code, text = int(line[1], 16), bytes.fromhex(line[2]), line[3]
        if _PADDING.match(text):
            continue
        target: int | str | None = None
        if rip := _RIP.search(text):
            target = int(rip[2], 16)
            distance = (int(rip[1], 16) & 0xFFFFFFFF).to_bytes(4, "little")
            code = code.replace(distance, bytes(4), 1)
            if lea := _LEA.match(text):
                held[lea[1]] = target
        elif len(code) > 4 and (branch := _BRANCH.match(text)):
            target = branch[2] if branch[2].endswith("@plt") else int(branch[1], 16)
            code = code[:-4] + bytes(4)
        elif _INDIRECT_JUMP.match(text):
            found.jumps.append(address)
        elif text.startswith(("add", "lea")):
            for load in filter(None, map(_TABLE_LOAD.match, recent)):
                if load[1] in held and load[1] in text and load[2] in text:
                    found.tables.add(held[load[1]])
        recent.append(text)
        found.instructions.append(Instruction(address, code, target))
    return found
