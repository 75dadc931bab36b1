"""Of an exception table's words, only those that the compiler relocates are taken for pointers."""

import subprocess

import pytest

from buildkit.base import elf
from buildkit.binary import unwind

OPENING = "struct Low {}; struct High {}; struct Guard { ~Guard(); }; void risky(int); void f() {"
CALLS = "".join(f"{{ Guard guard; risky({number}); }}" for number in range(200))


@pytest.mark.parametrize("compiler", ["g++", "clang++-19"])
@pytest.mark.parametrize(
    ("body", "count"),
    [
        (CALLS, 0),
        (f"try {{ {CALLS} }} catch (Low&) {{ risky(1); }}", 1),
        ("try { try { risky(0); } catch (Low&) { risky(1); } } catch (High&) {} catch (int) {}", 3),
    ],
    ids=["cleanups", "many call sites", "chained actions"],
)
def test_the_caught_types_are_what_the_compiler_relocates(tmp_path, compiler, body, count):
    command = [compiler, "-O1", "-fPIC", "-c", "-xc++", "-", "-o", tmp_path / "f.o"]
    subprocess.run(command, input=f"{OPENING} {body} }}", text=True, check=True)
    image = elf.load(tmp_path / "f.o")
    sections = {section.name: section for section in image.sections}
    relocations = sections.get(".rela.gcc_except_table")
    pointers = sorted(each.address for each in image.relocations(relocations)) if relocations else []
    table = image.content(sections[".gcc_except_table"])
    found = unwind.handlers(table).types
    assert len(pointers) == count and set(pointers) <= set(found)
    # Clang adds a null pointer, which catches everything, for where it must terminate.
    assert [bytes(table[at : at + 4]) for at in found if at not in pointers] in ([], [bytes(4)])
