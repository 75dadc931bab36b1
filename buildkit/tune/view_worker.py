"""A process of the service's Python that imports one build or draft from its view, to replay functions."""

import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from buildkit.base.errors import Failure
from buildkit.install import view
from buildkit.session import Session
from buildkit.source import git
from buildkit.tune.subject import Subject
from buildkit.tune.worker import ReplayWorker


class ViewWorker(ReplayWorker):
    """Python cannot unload a module, so each version takes a new process."""

    # The view's folder, which stands for site-packages.
    root: Path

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
        if self.loaded:
            self.close()
        self.warm_up()
        project, folder = session.project, Path(tempfile.mkdtemp(dir=self.folder.resolve()))
        given = _as_committed(session, subject, other.package, folder) if project.editable else {}
        self._view = view.make(session.site, given | subject.installs, subject.libraries, folder)
        self.root = folder / "view"
        self.copies[side] = {path: self.root / project.in_wheel(path) for path in subject.libraries}
        for path in subject.files:  # The store keeps no mode.
            (self.root / project.in_wheel(path)).chmod(0o755)
        before()
        checkout = str(project.checkout / project.subfolder)
        self.ask(
            "enter_view", side=side, variables=self._view.variables, checkout=checkout, folder=str(folder)
        )
        self.loaded[side], self.flushes[side] = [], False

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
