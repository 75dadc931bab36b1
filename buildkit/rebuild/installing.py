"""The install step of a rebuild."""

import contextlib

from buildkit.base.errors import some
from buildkit.builds import installed, switch
from buildkit.install import imports, probe
from buildkit.model.record import PackageChange, Record
from buildkit.project import last_flags
from buildkit.rebuild import report
from buildkit.rebuild.options import Rebuilding
from buildkit.rebuild.plan import Plan


def refuse_early(run: Rebuilding, plan: Plan, package_files: dict[str, PackageChange]) -> None:
    """What would stop the install is said before the compile."""
    if run.options.install:
        installer = run.session.installer(overwrite=run.options.overwrite)
        installer.check(package_files, by_content=not plan.package.baseline)


def install(run: Rebuilding, plan: Plan, record: Record) -> list[str]:
    """Returns the files that it changed."""
    session, options, project, changed = run.session, run.options, run.session.project, []
    for name in plan.names():
        probe.require_ops(name, project.config.ops.get(name, []), record.targets[name].evidence.ops)
    with session.store.naming(options.name, record.id) if options.name else contextlib.nullcontext():
        if options.install and not switch.holds(session, record):
            drift = session.site.drift()
            changed = switch.install(session, record, overwrite=options.overwrite)
            if drift:
                session.events.say(
                    "repaired", f"{some(drift)} had been replaced or removed, as a reinstall does"
                )
            installed.say_installed(session, record, changed)
        elif options.install:
            imports.require_found(project, record)
    if options.install:
        with session.events.optional("other commands will not know this one's flags"):
            last_flags.save(project.work.path.parent, session.request.flags)
    for warning in report.lasting_warnings(session, plan, record):
        session.events.warn(warning)
    if options.install:
        installed.warn_of_old_processes(session, record)
    return changed
