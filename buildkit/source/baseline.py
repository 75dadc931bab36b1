"""Finds the commit that the installed package was made from, and the source patch against it."""

import os
import re
import tempfile
from pathlib import Path

from buildkit.base import cachefile, digests, files, secrets
from buildkit.base.errors import Failure, UsageError
from buildkit.model.project import Project
from buildkit.model.snapshot import Baseline, Snapshot
from buildkit.source import git
from buildkit.source.git import Repository
from buildkit.source.overlay import PRESETS

_REGULAR_FILE = "100"


def find(project: Project, repository: Repository | None) -> tuple[Baseline | None, str | None]:
    """The baseline, and the commit that is checked out."""
    if repository is None:
        return None, None
    given = project.config.baseline
    names = [given] if given else _revisions_of_version(project)
    *commits, head = repository.commits([*names, "HEAD"])
    for name, commit in zip(names, commits, strict=True):
        if commit:
            return Baseline(name, commit, True, _digests(project, repository, commit)), head
    if given:
        hint = "Correct it, or fetch it: git fetch --tags."
        raise UsageError("baseline", f"baseline: git knows no revision '{given}' in {project.checkout}", hint)
    return (Baseline("HEAD", head, False, _digests(project, repository, head)) if head else None), head


def patch(project: Project, repository: Repository, baseline: Baseline, snapshot: Snapshot) -> bytes:
    """What `git apply` turns the baseline into the overlay with. git writes nothing in the checkout."""
    from git import GitError, Repo

    config_file = files.relative_to(str(project.config_file), project.checkout)
    changed = [
        path
        for path, entry in snapshot.files.items()
        # The config may hold a cache's password, and the overlay's presets are buildkit's.
        if baseline.digests.get(path) != entry.digest and path not in (PRESETS, config_file)
    ]
    changed += [
        path
        for path in baseline.digests
        if path not in snapshot.files and not (project.checkout / path).exists()
    ]
    if not changed:
        return b""
    try:
        with (
            Repo(project.checkout, search_parent_directories=True) as repo,
            tempfile.TemporaryDirectory(dir=project.work.path) as scratch,
        ):
            tree = f"{baseline.commit}:{repository.prefix}"
            listing = Path(scratch, "changed")
            listing.write_bytes(b"\0".join(map(os.fsencode, changed)))
            env = {
                "GIT_INDEX_FILE": f"{scratch}/index",
                "GIT_OBJECT_DIRECTORY": scratch,
                "GIT_ALTERNATE_OBJECT_DIRECTORIES": os.path.join(repo.common_dir, "objects"),
            }
            command = ["git", "-C", str(project.work.overlay), f"--git-dir={repo.git_dir}", "--work-tree=."]
            command += [
                "-c",
                "core.sparseCheckout=false",
                "-c",
                "core.fsmonitor=false",
                "-c",
                "core.splitIndex=false",
            ]
            repo.git.execute([*command, "read-tree", tree], env=env)
            with listing.open("rb") as paths:
                update = [*command, "update-index", "--add", "--remove", "--replace", "-z", "--stdin"]
                repo.git.execute(update, env=env, istream=paths)
            with Path(scratch, "patch").open("w+b") as output:
                diff = [
                    *command,
                    "diff-index",
                    "--cached",
                    "--patch",
                    "--binary",
                    "--ignore-submodules",
                    tree,
                ]
                repo.git.execute(diff, env=env, output_stream=output)
                output.seek(0)
                return os.fsencode(secrets.mask_known(os.fsdecode(output.read())))
    except GitError as error:
        raise Failure(
            "git", f"git could not make the source patch: {error}", "Check the repository."
        ) from None


def _revisions_of_version(project: Project) -> list[str]:
    """setuptools-scm puts the commit in a version, as in 0.18.2.dev3+g1a2b3c4; a release has a tag."""
    python = project.python
    if project.editable and not python.package_version:
        return []
    release, _, local = (python.package_version or "").partition("+")
    names = [python.commit, *re.findall(r"(?:^|\.)g([0-9a-f]{6,})", local)]
    if release:
        names += [f"v{release}", release, f"{project.package}-{release}"]
    return [name for name in names if name]


def _digests(project: Project, repository: Repository, commit: str) -> dict[str, str]:
    paths, blobs = (project.work.path.parent / name for name in ("baseline", "blobs"))
    by_path: dict[str, str]
    saved_commit, by_path = cachefile.load(paths) or ("", {})
    if saved_commit != commit:
        by_path.clear()
        by_path, by_blob = _read_tree(repository, commit, cachefile.load(blobs) or {})
        cachefile.save(blobs, by_blob)
        cachefile.save(paths, (commit, by_path))
    return by_path


def _read_tree(
    repository: Repository, commit: str, known: dict[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The digests of a commit's files, by path and by blob. Blobs that are `known` are not read again."""
    from git import GitError, Repo

    by_path, by_blob = {}, {}
    try:
        with Repo(repository.checkout, search_parent_directories=True) as repo:
            for mode, blob, path in repository.tree(commit):
                if mode.startswith(_REGULAR_FILE):
                    digest = known.get(blob) or digests.of_bytes(repo.git.get_object_data(blob)[3])
                    by_path[path] = by_blob[blob] = digest
    except (GitError, ValueError, git.Unusable) as error:
        hint = "Repair the repository, or fetch that commit whole."
        raise Failure("git", f"git could not read the baseline {commit[:12]}: {error}", hint) from None
    return by_path, by_blob
