"""A process of the service's Python that imports one build or draft from its view, to replay functions."""

import shutil
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import msgspec

from buildkit.base import files
from buildkit.base.errors import Failure, UsageError
from buildkit.install import bytecode, jit_caches, view
from buildkit.model.project import Project
from buildkit.model.replay import Call
from buildkit.session import Session
from buildkit.source import git
from buildkit.tune.subject import Subject
from buildkit.tune.worker import ReplayWorker, Stopped


class ViewWorker(ReplayWorker):
    """A worker for one version of the package. Python cannot unload a module, so the next takes a new process."""

    # The view's folder, which stands for site-packages.
    root: Path
    # The version whose view it has made ahead of an edit, if any.
    _early: Subject | None = None

    @property
    def is_early(self) -> bool:
        return self._early is not None

    def close(self) -> None:
        super().close()
        self._early = None

    def enter(
        self,
        session: Session,
        side: str,
        subject: Subject,
        other: Subject,
        before: Callable[[], None] = lambda: None,
    ) -> None:
        """Gives the process the subject's view. `before` is called once the libraries are in it."""
        if side in self.loaded:
            return
        is_ready = self._go_on_with(session.project, subject)
        if not is_ready and (self.loaded or self._early):
            self.close()
        request = None if is_ready else self._make_view(session, subject, other)
        self.copies[side] = {path: self.root / session.project.in_wheel(path) for path in subject.libraries}
        if request:
            before()
            self.ask(**request)
        self.loaded.add(side)
        self._early = None

    def import_ahead(self, session: Session, a: Subject, like: "ViewWorker") -> None:
        """Makes A's view, and starts to import the libraries that another worker has needed. It does not wait."""
        imports = like.ask("list_imports")["imports"]
        self._modules = imports.pop("modules")
        request = self._make_view(session, a, a)
        # No digest can name a version that is yet to be saved.
        request["variables"] |= jit_caches.new(session.project, self.folder / "caches", like._view.variables)
        self._supervisor.post(request)
        self._supervisor.post({"do": "import_ahead", **imports})
        self._early = a

    def place_ahead(self, calls: list[Call], data: Path) -> None:
        self._supervisor.post({"do": "place_ahead", "calls": msgspec.to_builtins(calls), "folder": str(data)})

    def _make_view(self, session: Session, subject: Subject, other: Subject) -> dict[str, Any]:
        """Starts the process and makes the view. Returns the request that joins them."""
        self.warm_up()
        project, folder = session.project, Path(tempfile.mkdtemp(dir=self.folder.resolve()))
        given = _as_committed(session, subject, other.package, folder) if project.editable else {}
        self._view = view.make(session.site, given | subject.installs, subject.libraries, folder)
        self.root = folder / "view"
        for path in subject.files:  # The store keeps no mode.
            (self.root / project.in_wheel(path)).chmod(0o755)
        checkout = str(project.checkout / project.subfolder)
        return {
            "do": "enter_view",
            "variables": dict(self._view.variables),
            "checkout": checkout,
            "folder": str(folder),
        }

    def _go_on_with(self, project: Project, subject: Subject) -> bool:
        """Turns a view that was made ahead into the subject's, and imports it. That takes the same libraries."""
        early = self._early
        if not early or (early.digests, early.baseline) != (subject.digests, subject.baseline):
            return False
        if project.editable and not subject.baseline:  # Which files were edited is not known.
            return False
        edited = {path for path, _ in early.package.items() ^ subject.package.items()}
        for path in edited:
            file, target = subject.installs.get(path), self.root / project.in_wheel(path)
            if path not in subject.installs or not target.parent.is_dir() or target.parent.is_symlink():
                return False
            for outdated in (path, *bytecode.cached_forms(path, project.python)):
                files.remove(self.root / project.in_wheel(outdated))
            if file:
                shutil.copy(file, target)
        try:
            self.ask("import_edit", modules=self._modules, edited=list(map(project.in_wheel, edited)))
        except (Stopped, UsageError):  # A plain import shows whose fault that is.
            return False
        return True

    def require_its_own(self, subject: Subject) -> None:
        for copy in self._view.imports().other_copies:
            self.close()
            hint = "Have the package find its files through its own __file__, and not import it from a .pth file."
            raise Failure("shadowed", f"{subject.name} loads {copy}, not its own", hint)


def _as_committed(
    session: Session, subject: Subject, added: Collection[str], folder: Path
) -> dict[str, Path | None]:
    """The package's files in the subject's baseline. An editable install would show today's checkout instead."""
    if not subject.baseline:
        return {}
    project = session.project
    try:
        repository = git.open_repository(project.checkout, session.digests)
        tracked = {project.path_from_checkout(name): name for *_, name in repository.tree(subject.baseline)}
        names = {path: name for path, name in tracked.items() if path}
        root = repository.check_out(subject.baseline, list(names.values()), str(folder))
    except git.Unusable as reason:
        message = f"the Python files of {subject.name} cannot be had from git: {reason}"
        raise Failure("damaged", message, "Fetch its commit, or install the package without -e.") from None
    return dict.fromkeys(added) | {
        path: root / name for path, name in names.items() if (root / name).is_file()
    }
