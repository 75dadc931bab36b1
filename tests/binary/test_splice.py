"""New device code in an old library, held against the linker's own result."""

import subprocess

import pytest

from buildkit.binary import splice

SOURCE = r"""
__asm__(".section %s,\"a\"\n.align 8\ncode: .ascii \"%s\"\n.zero %d\n.size code, .-code\n.text");
extern const char code[] __attribute__((visibility("hidden")));
const char* %s(void) { return code + %d; }
"""


@pytest.fixture
def build(tmp_path):
    def build(code, zeros=0, offset=0, neighbour="another source's", section=".nv_fatbin"):
        """Its object, and a library with a second one."""
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        (folder / "a.c").write_text(SOURCE % (section, neighbour, 0, "first", 0))
        (folder / "b.c").write_text(SOURCE % (section, code, zeros, "second", offset))
        for words in ("-c -fPIC a.c b.c", "-shared -s -Wl,--build-id=none a.o b.o -o library.so"):
            subprocess.run(["gcc", *words.split()], cwd=folder, check=True)
        return folder / "b.o", folder / "library.so"

    return build


def test_the_result_is_the_link_of_the_padded_object(build):
    (old, library), (new, _), (_, expected) = build("old code"), build("new"), build("new", zeros=5)
    content = bytearray(library.read_bytes())
    for offset, code in splice.patches(library, [(old, new)]).items():
        content[offset : offset + len(code)] = code
    assert content == expected.read_bytes() != library.read_bytes()


def test_a_link_is_needed_for_more_code_other_host_code_or_a_place_that_is_not_known(build):
    (old, library), (new, _) = build("old code"), build("new code")
    assert splice.patches(library, [(old, build("longer code")[0])]) is None
    assert splice.patches(library, [(old, build("new code", offset=1)[0])]) is None
    assert splice.patches(build("old code", neighbour="old code")[1], [(old, new)]) is None
    assert splice.patches(build("its code")[1], [(old, new)]) is None


def test_relocatable_code_needs_its_link_which_makes_the_code_that_runs(build):
    (old, library), (new, _) = (build(code, section="__nv_relfatbin") for code in ("old code", "new code"))
    assert splice.patches(library, [(old, new)]) is None
