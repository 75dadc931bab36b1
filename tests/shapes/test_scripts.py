"""Whatever a project's build script does, the installed files are those of pip's wheel.

SCRIPTS is how many projects to generate, from SCRIPT_SEED on.
"""

import os

import pytest

from tests.shapes.project import Project
from tests.shapes.scripts import Generated
from tests.shapes.shapes import Shape

FIRST = int(os.environ.get("SCRIPT_SEED", "0"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST, FIRST + int(os.environ.get("SCRIPTS", "2"))))
def test_the_installed_files_are_the_wheels(tmp_path, accelerator_cache, seed):
    generated, outside = Generated(seed), tmp_path / "outside"
    print(*(feature.__name__ for feature in generated.features))
    env = {name: value.format(outside=outside) for name, value in generated.env.items()}
    # Without debug info, a library does not depend on where it was built.
    p = Project(tmp_path, Shape(generated.files), OUTSIDE=str(outside), CFLAGS="-O1 -g0", **env)
    p.share_cache(accelerator_cache)
    expected = p.pips_files(install=True)
    for number in (0, 2, 3):
        if number:
            print(edit := generated.next_edit())
            generated.edits[edit](p, number)
            expected = p.pips_files()
        before, done = p.installed_files(), p.run("rebuild", code=None)
        print(done.stderr)
        if done.returncode:  # pip would drop an optional extension that an edit has broken.
            assert "#error no" in done.stderr and number and p.installed_files() == before
            return
        assert p.installed_files() == expected
