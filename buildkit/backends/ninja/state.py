"""What buildkit remembers about how the files of a build tree were made."""

from collections.abc import Iterator

from msgspec import Struct

from buildkit.model.inputs import Digested


class Translation(Struct):
    """What one hipify command last left in the build tree."""

    source_folder: str
    output_folder: str
    # Sums up its inputs and outputs; None from before a run until that run has ended well.
    stamp: str | None = None
    killed: bool = False
    # Relative to the two folders: the files that it copied, and each generated file's source.
    copies: list[str] = []
    generated: dict[str, str] = {}
    # For each generated file, its digest and its source's.
    digests: dict[str, tuple[str, str]] = {}

    def paths(self) -> Iterator[str]:
        return (f"{self.output_folder}/{name}" for name in (*self.copies, *self.generated))


class LastRun(Struct):
    """The last good run of a link or a custom command."""

    command: str
    # What it read of the checkout and the machine.
    read: Digested
    # By path, its declared inputs and its outputs in the work dir.
    files: dict[str, str]


class TreeState(Struct):
    # The digest of the code that wrote all this, and the receipts.
    buildkit: str = ""
    ninja: str = ""
    # What the last good configure read; None while there is none.
    configured: Digested | None = None
    # Set during a step that may leave files behind of which nothing is known.
    unfinished: str = ""
    summary: str = ""
    # Where a project's script has put CMake's build tree, and how it has changed the variables for it.
    folder: str = ""
    env: dict[str, str | None] = {}
    # The digest of the script, if it fails unless it runs CMake by itself.
    runs_own_cmake: str = ""
    # Those that commands run in, besides the build tree.
    folders: list[str] = []
    translations: dict[str, Translation] = {}
    # By its first output.
    made: dict[str, LastRun] = {}
