"""Finds the functions whose inline assembly may depend on each other.

One assembler reads the whole file, and keeps its labels, symbols and macros from one kernel to the next.
"""

import re

from buildkit.compile.methods.kernel_groups.ir import Module

# In IR, a quote or a line break in the text is written as a backslash and two digits.
TEXT = re.compile(rb' asm (?:[a-z]+ )*"([^"]*)"')
ESCAPE = re.compile(rb"\\([0-9A-F]{2})")
COMMENT = re.compile(rb"(;|//).*")
# A name and its operands, so neither a label, nor a directive, nor an assignment.
INSTRUCTION = re.compile(rb"\s*(?:[A-Za-z_]\w*(?:\s+[^\s:=].*)?\s*)?")
# A comment may hide a label. The others read the assembler's own symbols, or number each use in the file.
READS_STATE = re.compile(rb"/\*|\.[A-Za-z_]|\$\{:")


def sharing_state(module: Module) -> list[bytes]:
    """All that have any assembly, once one has more than instructions: a bare name may be its macro or symbol."""
    texts = {
        name: set(TEXT.findall(entity.text)) for name, entity in module.entities.items() if entity.has_asm
    }
    if all(map(_is_only_instructions, set[bytes]().union(*texts.values()))):
        return []
    return list(texts)


def _is_only_instructions(escaped: bytes) -> bool:
    text = ESCAPE.sub(lambda digits: bytes.fromhex(digits[1].decode()), escaped)
    lines = (COMMENT.sub(b"", line) for line in text.splitlines())
    return all(INSTRUCTION.fullmatch(line) and not READS_STATE.search(line) for line in lines)
