"""The places in which two versions of a Python function differ, and the branches that a call has entered."""

import ast
import copy
import difflib
from collections.abc import Collection, Iterator, Sequence

Statement = ast.stmt | ast.ExceptHandler
Block = Sequence[Statement]
_BLOCKS = ("body", "handlers", "orelse", "finalbody")


def changed(old: Block, new: Block) -> set[range]:
    """The lines in `new` of each run of new statements, and of each block that has only lost some."""
    before, after = dict(_with_blocks(old)), dict(_with_blocks(new))
    were, are = list(before), list(after)
    old_texts, new_texts = ([ast.dump(_alone(each)) for each in side] for side in (were, are))
    matcher = difflib.SequenceMatcher(None, old_texts, new_texts, autojunk=False)
    kept = {
        were[a + step]: are[b + step] for a, b, size in matcher.get_matching_blocks() for step in range(size)
    }
    places = []
    for kind, old_start, old_end, start, end in matcher.get_opcodes():
        if kind == "delete":
            blocks = (before[each] for each in were[old_start:old_end])
            places += [[kept[each] for each in block if each in kept] for block in blocks]
        elif kind != "equal":
            written = set(are[start:end])
            places += [[each for each in after[statement] if each in written] for statement in written]
    # No call that is judged reaches a block that ends in an error.
    reachable = (place for place in places if place and not isinstance(after[place[0]][-1], ast.Raise))
    return set(map(lines_of, reachable))


def entered(block: Block, lines: Collection[int]) -> Iterator[Statement]:
    """The statements of those branches in which one of the `lines` lies."""
    for statement, branch in _with_blocks(block):
        if not set(lines_of(branch)).isdisjoint(lines):
            yield _alone(statement)


def lines_of(block: Block) -> range:
    first = min(each.lineno for each in (block[0], *getattr(block[0], "decorator_list", ())))
    return range(first, (block[-1].end_lineno or first) + 1)


def is_comment(node: ast.AST) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _with_blocks(block: Block) -> Iterator[tuple[Statement, Block]]:
    """At any depth, each statement that Python has something to run for, and the block that holds it."""
    for statement in block:
        if not (is_comment(statement) or isinstance(statement, ast.Global | ast.Nonlocal)):
            yield statement, block
        for name in _BLOCKS:
            yield from _with_blocks(getattr(statement, name, ()))


def _alone(statement: Statement) -> Statement:
    """A statement without the blocks that it holds."""
    alone = copy.copy(statement)
    vars(alone).update({name: [] for name in _BLOCKS if hasattr(alone, name)})
    return alone
