import shutil

import pytest

from tests.shapes.project import Project
from tests.shapes.shapes import MESON, SHAPES

EVERY_SHAPE = SHAPES | {"meson-python": MESON}


@pytest.fixture(scope="session")
def as_pip_left_it(shared, tmp_path_factory):
    """Gives a site-packages with that shape's wheel. pip takes seconds, so it runs once for all workers."""

    def site(name):
        with shared(f"shape{list(EVERY_SHAPE).index(name)}") as folder:
            if not (folder / "site").exists():
                made = Project(tmp_path_factory.mktemp("wheel"), EVERY_SHAPE[name]).pip_install()
                (made.site / "tools.pth").unlink()  # Each project has its own.
                made.site.rename(folder / "site")
        return folder / "site"

    return site


@pytest.fixture
def project(tmp_path, accelerator_cache, as_pip_left_it):
    """Installs a shape, and then writes `changed` over its files."""

    def make(name="extension", changed=None, *, editable=False):
        made = Project(tmp_path, EVERY_SHAPE[name])
        if editable:
            made.pip_install(editable=True)
        else:
            shutil.copytree(as_pip_left_it(name), made.site, dirs_exist_ok=True)
        made.share_cache(accelerator_cache)
        for path, text in (changed or {}).items():
            made.write(path, text)
        return made

    return make
