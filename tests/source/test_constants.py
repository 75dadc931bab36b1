"""`--set` finds the one definition, and changes nothing but its value."""

import pytest

from buildkit.base.errors import UsageError
from buildkit.source import constants


def changed(word, text, **others):
    texts = {"csrc/a.cu": text.encode(), **{f"csrc/{name}.h": each.encode() for name, each in others.items()}}
    found = constants._only(word, texts)
    return constants._with_value(texts[found.path], found, "64").decode()


@pytest.mark.parametrize(
    ("before", "value", "after"),
    [
        ("\ufeff#define TILE ", "32", "  // of 8\r\n#define TILES 1\r\n"),
        (
            "// #define TILE 1\n/* constexpr int TILE = 2; */\n  #  define\tTILE ",
            '(4 * "//"[0])',
            " /* x */\n",
        ),
        ("struct S { static constexpr int A = 1, TILE = ", "pick<1, 2>(3, 4)", ", B = 2; };"),
        (
            "constexpr int f(int TILE = 3);\nvoid g() { if constexpr (A) x = TILE == 2; constexpr int TILE{",
            "1'000",
            "}; }",
        ),
        (
            '#define TILE(x) x\nconst char* s = "constexpr int TILE = 1;";\nconstexpr auto TILE =\n  ',
            "8",
            ";",
        ),
        (
            "template <class T = pair<int, int>, int TILE = ",
            "(8 > 4 ? 1 << 2 : 3)",
            ">\nvoid f(int TILE = 2);",
        ),
        ("template <int TILE = ", "pick<1, 2>()", " , bool B = true> struct S { int TILE = 3; };"),
        ("template <int TILE = 4> struct S;\nconstexpr int TILE = ", "8", ";"),
    ],
)
def test_only_the_value_changes(before, value, after):
    assert changed("TILE", before + value + after) == f"{before}64{after}"


@pytest.mark.parametrize(
    ("before", "value", "after"),
    [
        ("\ufeff# TILE = 1\r\né = 'é'; TILE = ", "32", "  # of 8\r\nf(TILE=4)\r\n"),
        ("TILE: tl.constexpr = tl.constexpr(", "4 * 8", ")"),
        ("def launch():\n    kernel[grid](x, TILE=", "16", ", WIDTH=TILE)"),
        ("def launch(x, TILE=", "16", "):\n    kernel[grid](x, TILE=TILE)"),
        ("CONFIG = {'TILE': ", "16", "}"),
    ],
)
def test_only_the_value_changes_in_python(before, value, after):
    text = (before + value + after).encode()
    assert (
        constants._with_value(text, constants._only("TILE", {"a.py": text}), "64").decode()
        == f"{before}64{after}"
    )


def test_a_python_constant_is_chosen_by_the_line_of_its_name_or_of_its_value():
    texts = {"a.py": b"TILE = (\n    16\n)\nTILE = 32\n", "b.cu": b"#define TILE 1"}
    assert [constants._only(f"a.py:{line}:TILE", texts).line for line in (1, 2, 4)] == [2, 2, 4]
    with pytest.raises(UsageError, match=r"not in a\.py:3, but at a\.py:2, a\.py:4$"):
        constants._only("a.py:3:TILE", texts)


def test_lines_keep_their_numbers():
    assert changed("TILE", "#define TILE (1 + \\\n  2)\nint x;") == "#define TILE 64 \\\n\nint x;"


def test_none_or_several():
    twice = "#if A\n#define TILE 1\n#else\n#define TILE 2\n#endif\n"
    with pytest.raises(UsageError, match=r"3 times at csrc/a\.cu:2, csrc/a\.cu:4, csrc/b\.h:1") as error:
        changed("TILE", twice, b="#define TILE 3")
    assert "csrc/a.cu:2:TILE" in error.value.hint
    assert changed("a.cu:4:TILE", twice) == twice.replace("2", "64")
    assert changed("./csrc/b.h:TILE", twice, b="#define TILE 3") == "#define TILE 64"
    with pytest.raises(UsageError, match="no #define, constexpr"):
        changed("TILE", "#define TILE\nint x = TILE;")
