import pytest

from tests.shapes.project import Project
from tests.shapes.shapes import SHAPES


@pytest.fixture
def project(tmp_path, accelerator_cache):
    """Installs a shape, and then writes `changed` over its files."""

    def make(name="extension", changed=None, *, editable=False):
        made = Project(tmp_path, SHAPES[name]).pip_install(editable=editable)
        (tmp_path / "work").mkdir(mode=0o700)
        (tmp_path / "work/cache").symlink_to(accelerator_cache)
        for path, text in (changed or {}).items():
            made.write(path, text)
        return made

    return make
