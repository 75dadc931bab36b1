"""A project with everything resolved: what to build, with what, where, and for which Python."""

import os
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
    # Whether the "package" is a top-level module. Its folder is then the one that holds it.
    is_module: bool
    # All packages and top-level modules of the installed distribution.
    top_level: list[str]
    # Where it imports the package's libraries from, if that is another folder, as in some editable installs.
    library_folder: str | None
    # Whether more than a module's path decides which file is imported.
    has_hooks: bool
    # Whether its editable install builds the project again on import.
    rebuilds_on_import: bool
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
    def stash(self) -> Path:
        """What earlier builds made, while a configure runs without it."""
        return self.path / "aside"

    @property
    def wheel(self) -> Path:
        """The wheel that the project's own build has made, unpacked."""
        return self.build / "wheel"

    @property
    def script(self) -> Path:
        """What is kept of the last run of that build, and its temporary files."""
        return self.path / "script"

    @property
    def linked(self) -> Path:
        """The objects and libraries of earlier links, by their digests."""
        return self.path / "linked"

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
    """A resolved project. A file that it installs goes by its *path*, relative to the folder `installed`.

    That is the package's, so `../other/a.py` is a file of another package of the project.
    """

    # What is copied. The project's own folder is that, or in a monorepo a `subfolder` of it.
    checkout: Path
    subfolder: str
    backend: str
    # Whether its own build is run, and not just CMake; and the setup.py or the like that does it, if any.
    makes_wheel: bool
    script: str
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
    # The folders and files of the checkout that are installed as they are, each with its path.
    sources: dict[str, str]
    # Where the service's Python finds the package's libraries; and its Python files, unless it is `editable`.
    installed: Path
    editable: bool
    state_dir: Path
    work: WorkDir
    cache_variables: dict[str, str]
    # Those of them that the user gave, which win over what the project's script says.
    given_variables: dict[str, str]
    # What the SDK's script, the preset and the config set, on top of the user's environment.
    own_env: dict[str, str]
    # All that the build sees, and all that the service's Python sees.
    build_env: dict[str, str]
    service_env: dict[str, str]
    service_dir: Path | None
    choices: list[Choice]
    # The flags that were taken from the last rebuild.
    recalled: list[str] = []
    # From `-D` and from `--set`, by name.
    defined: dict[str, str] = {}
    constants: dict[str, str] = {}
    # Without one, builds come from files, and `checkout` is a folder that does not exist.
    has_checkout: bool = True

    @property
    def prefix(self) -> str:
        """How `installed` lies in site-packages, or wherever it is imported from."""
        return "" if self.python.is_module else self.package.replace(".", "/")

    @property
    def installs_by_wheel(self) -> bool:
        """Whether its wheel says which of the checkout's files are installed. If not, `sources` does."""
        return self.makes_wheel and not self.editable

    @property
    def package_place(self) -> Path:
        """The package's folder; for a top-level module, its name in the folder that holds it."""
        return self.installed if self.prefix else self.installed / self.package

    def installed_at(self, path: str) -> Path:
        return Path(os.path.normpath(self.installed / path))

    def in_wheel(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.prefix, path))

    def path_from_wheel(self, name: str) -> str:
        return os.path.relpath(f"/{name}", f"/{self.prefix}")

    def module_at(self, path: str) -> str:
        folder, name = os.path.split(self.in_wheel(path))
        return os.path.join(folder, name.partition(".")[0]).replace("/", ".")

    def path_from_checkout(self, name: str) -> str | None:
        """The path at which a file of the checkout is installed; None if it is not among the `sources`."""
        for source, path in self.sources.items():
            if name == source or name.startswith(f"{source}/"):
                return (path + name[len(source) :]).removeprefix("./")
        return None

    def in_checkout(self, path: str) -> str:
        for source, start in self.sources.items():
            if path == start or path.startswith(f"{start}/"):
                return source + path[len(start) :]
        return os.path.normpath(os.path.join(self.package_dir or self.subfolder, path))


class Surroundings(Struct, frozen=True):
    """The Python, torch and package that a build is made for, and that an environment needs to run it."""

    # The full suffix of an extension module's name.
    abi: str
    torch: str | None
    version: str | None
    commit: str | None

    @classmethod
    def of(cls, project: Project) -> "Surroundings":
        python = project.python
        torch = python.torch.flavour if python.torch else None
        return cls(python.suffixes[0], torch, python.package_version, python.commit)
