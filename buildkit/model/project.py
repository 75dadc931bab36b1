"""A project with everything resolved: what to build, with what, where, and for which Python."""

from pathlib import Path

from msgspec import Struct

from buildkit.model.config import Config
from buildkit.model.preset import Preset


class Torch(Struct, frozen=True):
    folder: str
    version: str
    hip: str | None
    cuda: str | None

    @property
    def flavour(self) -> str:
        return f"{self.version} hip={self.hip} cuda={self.cuda}"


class Interpreter(Struct, frozen=True):
    """What the service's Python says about itself and the package, without importing the package."""

    executable: str
    version: str
    site_packages: str
    include: str
    search_path: list[str]
    # Those of extension modules, in the order in which `import` tries them.
    suffixes: list[str]
    cache_tag: str
    torch: Torch | None
    package_folder: str | None
    # Where it imports the package's libraries from, if that is another folder, as in some editable installs.
    library_folder: str | None
    # Whether more than a module's path decides which file is imported.
    has_hooks: bool
    package_version: str | None
    # The installed distribution's RECORD file, and the commit that the distribution names.
    wheel_record: str | None
    commit: str | None


class Toolchain(Struct, frozen=True):
    sdk: str | None
    sdk_version: str | None
    compiler: str | None
    cmake: str
    ninja: str
    ccache: str | None
    git: str | None


class WorkDir(Struct, frozen=True):
    """The folders on local disk for one checkout and preset."""

    path: Path
    # Shared by all work dirs of this user.
    cache: Path

    @property
    def overlay(self) -> Path:
        return self.path / "src"

    @property
    def build(self) -> Path:
        return self.path / "build"

    @property
    def deps(self) -> Path:
        return self.path / "deps"

    @property
    def fetched(self) -> Path:
        """Downloads as they arrived, before any patch."""
        return self.path / "fetched"

    @property
    def aside(self) -> Path:
        """What earlier builds made, while a configure runs without it."""
        return self.path / "aside"

    @property
    def staging(self) -> Path:
        return self.path / "staging"

    @property
    def tools(self) -> Path:
        return self.path / "tools"


class Choice(Struct, frozen=True):
    """A setting, and how it was detected; `origin` is empty if the user gave it."""

    key: str
    value: str
    origin: str = ""


class Project(Struct, frozen=True):
    checkout: Path
    config: Config
    config_file: Path | None
    preset_name: str
    preset: Preset
    archs: list[str]
    toolchain: Toolchain
    python: Interpreter
    package: str
    # The package's sources, relative to the checkout; None if the checkout has none.
    package_dir: str | None
    # Where the service's Python finds the package's libraries; and its Python files, unless it is `editable`.
    installed: Path
    editable: bool
    state_dir: Path
    work: WorkDir
    cache_variables: dict[str, str]
    # What the SDK's script, the preset and the config set, on top of the user's environment.
    own_env: dict[str, str]
    # All that the build sees, and all that the service's Python sees.
    build_env: dict[str, str]
    service_env: dict[str, str]
    service_dir: Path | None
    choices: list[Choice]
    # The flags that were taken from the last rebuild.
    recalled: list[str] = []
