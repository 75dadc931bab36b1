"""What the backend tells the shim, and the scripts through which Ninja and ccache reach it."""

import json
import os
import shlex
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import xxhash

from buildkit.base import files

SHIM = "shim"
PREFIX = "buildkit-launcher"
COPIER = "buildkit-copier"
SETTINGS = "settings.json"
# With this variable, the shim only makes the headers that a draft of its source would need.
ONLY_HEADERS = "BUILDKIT_ONLY_HEADERS"

# ccache starts this in place of the compiler. Its standard input is a socket to the waiting shim,
# which knows the compile already: that saves a second interpreter, and ccache's rewriting of flags.
PREFIX_SCRIPT = """#!/bin/sh
echo >&0 && read -r code || exit 1
cat "$BUILDKIT_LAUNCHER_STDERR" >&2
exit "$code"
"""
# The "compiler" by which `ccache.share` hands over an entry. With none given, it fails.
COPIER_SCRIPT = """#!/bin/sh
mv given entry.o && echo 'entry.o: entry.c entry.h' > entry.d
"""
# A compile is short, so looking for cycles, and freeing all at its end, only cost time.
START = (
    "import gc, os, sys; gc.disable(); sys.path += {!r}; from buildkit.accelerate.launcher import main; "
    "code = main(sys.argv[1:]); sys.stderr.flush(); os._exit(code)"
)


@dataclass(frozen=True)
class Settings:
    work_dir: str
    cache_dir: str
    ccache: str | None
    accelerate: Literal["off", "exact", "kernels"]
    jobs: int
    recache: bool = False
    # Absolute paths of the objects that may take a draft's shortcuts. Any other compile is a build's.
    drafts: list[str] = field(default_factory=list)
    # Absolute paths, as they are compiled, of the sources that the accelerator must leave alone.
    plain_sources: list[str] = field(default_factory=list)
    # Per object, the files that the project says it depends on. All are absolute.
    declared: dict[str, list[str]] = field(default_factory=dict)
    # The symbols of the kernel instances that a draft needs, if not all; and whether it needs the host's code.
    instances: list[str] | None = None
    needs_host: bool = True
    # Under `try --watch`: the symbols that the calls launch, a folder for parked front ends, and its process id.
    launched: list[str] = field(default_factory=list)
    parking: str = ""
    owner: int = 0


def install(folder: Path, settings: Settings) -> Path:
    """Writes the shim and its settings. The shim's path depends on `folder` alone."""
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    # -I -S: the build's PYTHONPATH cannot reach the shim, and no time goes on .pth files.
    packages = (Path(os.path.abspath(__file__)).parents[1], Path(os.path.abspath(xxhash.__file__)).parent)
    imports = [str(package.parent) for package in packages]
    start = shlex.join([sys.executable, "-I", "-S", "-c", START.format(imports), str(folder)])
    files.write(folder / SETTINGS, json.dumps(asdict(settings)))
    files.write(folder / PREFIX, PREFIX_SCRIPT, executable=True)
    files.write(folder / COPIER, COPIER_SCRIPT, executable=True)
    files.write(folder / SHIM, f'#!/bin/sh\nexec {start} "$@"\n', executable=True)
    return folder / SHIM


def load(folder: str) -> Settings:
    return Settings(**json.loads(files.read(os.path.join(folder, SETTINGS))))
