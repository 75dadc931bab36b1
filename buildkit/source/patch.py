"""The source patch of a build: what `git apply` turns the baseline into the overlay with."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from buildkit.base import files, secrets
from buildkit.base.errors import Failure
from buildkit.model.project import Project
from buildkit.model.snapshot import Baseline, Snapshot
from buildkit.source.git import Repository
from buildkit.source.overlay import PRESETS


@contextlib.contextmanager
def prepared(
    project: Project, repository: Repository, baseline: Baseline, snapshot: Snapshot
) -> Iterator[Callable[[], bytes]]:
    """Yields what makes the patch, from copies: it may run while reads of the overlay are being watched."""
    config_file = files.relative_to(str(project.config_file), project.checkout)
    edited = [
        path
        for path, entry in snapshot.files.items()
        # The config may hold a cache's password, and the overlay's presets are buildkit's.
        if baseline.digests.get(path) != entry.digest
        and path not in (PRESETS, config_file)
        and path not in snapshot.looked_for
    ]
    deleted = [
        path
        for path in baseline.digests
        if not (
            path in snapshot.files or path in snapshot.not_checked_out or (project.checkout / path).exists()
        )
    ]
    with tempfile.TemporaryDirectory(dir=project.work.path) as scratch:
        (copies := Path(scratch, "files")).mkdir()
        for path in edited:
            (copies / path).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(project.work.overlay / path, copies / path)
        tree = f"{baseline.commit}:{repository.prefix}"
        yield lambda: _diff(project.checkout, tree, copies, edited + deleted) if edited or deleted else b""


def _diff(checkout: Path, tree: str, copies: Path, changed: list[str]) -> bytes:
    """git writes nothing in the checkout."""
    from git import GitError, Repo

    scratch = copies.parent
    (scratch / "changed").write_bytes(b"\0".join(map(os.fsencode, changed)))
    try:
        with Repo(checkout, search_parent_directories=True) as repo:
            env = {
                "GIT_INDEX_FILE": f"{scratch}/index",
                "GIT_OBJECT_DIRECTORY": str(scratch),
                "GIT_ALTERNATE_OBJECT_DIRECTORIES": os.path.join(repo.common_dir, "objects"),
            }
            command = ["git", "-C", str(copies), f"--git-dir={repo.git_dir}", "--work-tree=."]
            for setting in ("sparseCheckout", "fsmonitor", "splitIndex", "safecrlf"):
                command += ["-c", f"core.{setting}=false"]
            repo.git.execute([*command, "read-tree", tree], env=env)
            with (scratch / "changed").open("rb") as paths:
                update = ["update-index", "--add", "--remove", "--replace", "-z", "--stdin"]
                repo.git.execute([*command, *update], env=env, istream=paths)
            with (scratch / "patch").open("w+b") as output:
                diff = ["diff-index", "--cached", "--patch", "--binary", "--ignore-submodules", tree]
                repo.git.execute([*command, *diff], env=env, output_stream=output)
                output.seek(0)
                return os.fsencode(secrets.mask_known(os.fsdecode(output.read())))
    except GitError as error:
        raise Failure("git", str(error), "Check the repository.") from None
