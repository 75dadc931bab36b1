"""What a build is made for, and what an environment must have to run it."""

from msgspec import Struct

from buildkit.model.project import Project


class Surroundings(Struct, frozen=True):
    """A service's Python, torch and package. `abi` is the full suffix of an extension module's name."""

    abi: str
    torch: str | None
    version: str | None
    commit: str | None

    @classmethod
    def of(cls, project: Project) -> "Surroundings":
        python = project.python
        torch = python.torch.flavour if python.torch else None
        return cls(python.suffixes[0], torch, python.package_version, python.commit)
