"""Looks for what will go wrong, before a long build finds it. Each finding has its fix.

The toolchain and the machine are checked by really running things. The other checks are of the checkout,
the installed package and what earlier work left behind.
"""

import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from buildkit.backends.api import DownloadFailed, LeftOut
from buildkit.base import mounts, process, units
from buildkit.base.errors import BuildkitError, some
from buildkit.base.events import Events
from buildkit.builds import installed
from buildkit.cluster import installs
from buildkit.cluster.messages import Look
from buildkit.install import package_changes, probe
from buildkit.install.loaded import Extension
from buildkit.model.gate import Check
from buildkit.model.project import Project
from buildkit.project import advice, archs, interpreter, jobs, presets, remarks, remote_cache
from buildkit.project.resolve import Request
from buildkit.rebuild import status
from buildkit.session import Session
from buildkit.source import baseline
from buildkit.verify.service import Services

_OLDEST_CCACHE = (4, 5, 1)
_ROOM = {"work dir": 5e9, "state": 1e9, "package": 0.5e9}
_LONGEST_LINE = 1 << 16


def examine(request: Request, events: Events) -> Iterator[Check]:
    """Makes every check. A missing SDK or arch does not stop those that can do without it."""
    session, complete = None, True
    for need_toolchain in (True, False):
        try:
            session = Session.open(request, events, need_toolchain=need_toolchain)
            break
        except BuildkitError as error:
            if complete:
                yield Check(error.kind, "error", error.message, error.hint)
            complete = False
    if session is None:
        return
    project = session.project
    checks = {
        "sdk": _sdk(project) if complete or project.toolchain.sdk else (),
        "compiler": _compilers(project),
        "torch": _torch_and_devices(project),
        "settings": settings(session) if complete else (),
        "tools": _tools(project),
        "disks": _disks(project),
        "machine": _machine(session),
        "git": _sources(session),
        "package": _package(session),
        "leftovers": _leftovers(session),
        "cluster": _cluster(session),
    }
    for name, found in checks.items():
        for check in _or_error(name, found):
            complete &= check.status != "error"
            yield check
    if complete:
        yield from _or_error("project", _buildable(session))
    yield from (Check("note", "ok", note) for note in project.preset.notes)


def _buildable(session: Session) -> Iterator[Check]:
    """Configures a project that was never built, to see whether buildkit can build it."""
    yield from (Check("project", "warning", warning) for warning in remarks.unfilled(session.project))
    if session.store.ids() or status.may_download(session.project):
        return
    try:
        found = status.survey(session, [])
    except (DownloadFailed, LeftOut) as error:
        yield Check("project", "warning", f"not tried to the end: {error.message}", error.hint)
        return
    known = f"with the targets {some(found.targets, 8)}"
    targets = known if found.targets else "whose first build will tell the targets"
    yield Check("project", "ok", f"{session.project.backend}, {targets}")
    yield from (Check("project", "warning", warning) for warning in found.warnings)


def _cluster(session: Session) -> Iterator[Check]:
    with session.leaving_the_cluster():
        answers = installs.ask(session, Look(), None)
    for name, answer in answers.items():
        if problem := answer.problem:
            yield Check("cluster", "error", f"node {name}: {problem.message}", problem.hint)
        else:
            yield Check("cluster", "ok", f"node {name} holds {answer.holds}")


def _or_error(name: str, checks: Iterable[Check]) -> Iterator[Check]:
    try:
        yield from checks
    except BuildkitError as error:
        yield Check(name, "error", error.message, error.hint)


def explain(log: Path) -> Iterator[Check]:
    """The failures in a build's or a service's log that have a known cause, each once."""
    seen = set()
    with log.open(encoding="utf-8", errors="replace") as stream:
        for line in iter(lambda: stream.readline(_LONGEST_LINE), ""):
            if (fix := advice.explain(line)) and fix not in seen:
                seen.add(fix)
                yield Check("log", "error", re.sub(r"\x1b\[[\d;]*m", "", line).strip()[:300], fix)
    if not seen:
        yield Check("log", "ok", f"{log} has no failure that buildkit knows")


def _sdk(project: Project) -> Iterator[Check]:
    chain, known = project.toolchain, project.preset.sdk
    if not (chain.sdk and known):
        yield Check("sdk", "ok", f"preset {project.preset_name}, which needs none")
        return
    described = " ".join(filter(None, [project.preset.description, chain.sdk_version]))
    yield Check("sdk", "ok", f"{described} in {chain.sdk}, preset {project.preset_name}")
    usual = next(iter(known.folders), "")
    if os.path.basename(chain.sdk).startswith(f"{os.path.basename(usual)}-") and not os.path.exists(usual):
        fix = f"buildkit copes, but the vendor's own tools may not: ln -s {chain.sdk} {usual}"
        yield Check("sdk", "warning", f"there is no {usual} link to it", fix)
    if known.script and not Path(chain.sdk, known.script).exists():
        fix = "Check sdk_root, or set its variables under [env]."
        yield Check("sdk", "warning", f"it has no {known.script}", fix)


def _compilers(project: Project) -> Iterator[Check]:
    host = project.cache_variables.get("CMAKE_CXX_COMPILER") or project.build_env.get("CXX", "c++")
    command = [*host.split(), f"-I{project.python.include}"]
    source = "#include <Python.h>\n#include <cmath>\n"
    yield _compile(project, command, "host.cpp", source, "C++ with Python.h")
    arch, compiler = project.preset.arch, project.toolchain.compiler
    if not (arch and compiler):
        return
    for name in project.archs:
        values = {"sdk": project.toolchain.sdk or "", "arch": name}
        command = [compiler, *(presets.fill(flag, values, project.build_env) for flag in arch.compile_flags)]
        if "hipcc" in os.path.basename(compiler):
            fix = advice.explain("hipcc wrapper") or ""
            yield Check("compiler", "error", f"{compiler} is the hipcc wrapper", fix)
        else:
            yield _compile(project, command, arch.kernel_file, arch.kernel, f"a kernel for {name}")


def _compile(project: Project, command: list[str], file: str, source: str, what: str) -> Check:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, file).write_text(source + "\n")
        command = [*command, "-c", file, "-o", "out.o"]
        try:
            done = process.run(command, cwd=Path(scratch), env=project.build_env, timeout=300)
        except BuildkitError as error:
            return Check("compiler", "error", error.message, error.hint)
    if done.code == 0:
        return Check("compiler", "ok", f"{command[0]} compiles {what}")
    lines = done.stderr.strip().splitlines() or [process.describe_exit(done.code)]
    reason = next((line for line in lines if re.search("error|fatal", line)), lines[-1])
    fix = advice.explain(done.stderr) or "Check that the SDK is complete, and sdk_root right."
    return Check("compiler", "error", f"{command[0]} cannot compile {what}: {reason}", fix)


def _torch_and_devices(project: Project) -> Iterator[Check]:
    python, preset = project.python, project.preset
    yield Check("python", "ok", f"{python.executable}, version {python.version}")
    if not python.torch:
        yield Check("torch", "warning", "it has no torch", "hipify and torch ops need it: check python.")
        return
    question = {"type": preset.device.type, "imports": preset.device.imports}
    try:
        answer = interpreter.ask(python.executable, "devices", question, project.service_env, timeout=120)
    except BuildkitError as error:
        yield Check("torch", "error", error.message, advice.explain(error.message) or error.hint)
        return
    abi = int(answer["cxx11_abi"])
    yield Check("torch", "ok", f"{python.torch.flavour}, _GLIBCXX_USE_CXX11_ABI={abi}")
    if preset.torch and not re.search(preset.torch, python.torch.flavour):
        message = f"it is no {preset.description} build, so no kernel can run"
        yield Check("torch", "warning", message, "Set python to the interpreter that has the vendor's torch.")
    flags = " ".join([*project.cache_variables.values(), project.build_env.get("CXXFLAGS", "")])
    if f"_GLIBCXX_USE_CXX11_ABI={1 - abi}" in flags:
        message = "the build's flags set the other C++ ABI, which ends in undefined symbols at import"
        yield Check("torch", "error", message, "Take _GLIBCXX_USE_CXX11_ABI out of CXXFLAGS and [cmake].")
    if preset.device.nodes:
        yield from _devices(project, answer["devices"])


def _devices(project: Project, seen: list[dict[str, str]]) -> Iterator[Check]:
    nodes = archs.device_nodes(project.preset)
    if closed := [node for node in nodes if not os.access(node, os.R_OK | os.W_OK)]:
        fix = "Join its group: see `ls -l` of it."
        yield Check("devices", "error", f"this user may not open {closed[0]}", fix)
    elif not seen:
        fix = f"Building needs none. To run, give the container {', '.join(project.preset.device.nodes)}."
        yield Check("devices", "warning", "torch sees no device", fix)
    else:
        kinds = sorted({f"{card['name']} ({card['arch']})" for card in seen})
        yield Check("devices", "ok", f"{units.plural(len(seen), 'card')}: {', '.join(kinds)}")
        asked = {arch.partition(":")[0] for arch in project.archs}
        if others := sorted({card["arch"] for card in seen if card["arch"].startswith("gfx")} - asked):
            fix = "Add it, or no kernel will run here."
            yield Check("devices", "warning", f"arch does not list {', '.join(others)}", fix)


def _tools(project: Project) -> Iterator[Check]:
    def version(program: str) -> str:
        done = process.run([program, "--version"], env=project.build_env, timeout=60)
        output = done.check("missing-tool", "Reinstall it.")
        return next(iter(re.findall(r"\d+(?:\.\d+)+", output.stdout)), "0")

    chain = project.toolchain
    yield Check("cmake", "ok", f"{version(chain.cmake)}  {chain.cmake}")
    yield Check("ninja", "ok", f"{version(chain.ninja)}  {chain.ninja}")
    if not chain.ccache:
        fix = "Install it: apt-get install ccache."
        yield Check("ccache", "warning", "not installed: no compile is cached", fix)
        return
    number = version(chain.ccache)
    if tuple(map(int, number.split("."))) < _OLDEST_CCACHE:
        yield Check("ccache", "warning", f"{number} is older than 4.5.1", "Install a newer one.")
    else:
        yield Check("ccache", "ok", f"{number}  {chain.ccache}")
        folder = process.run([chain.ccache, "-k", "cache_dir"], env=project.build_env).stdout.strip()
        if mounts.is_remote(folder):
            fix = "Set CCACHE_DIR to a local folder, and [cache] remote to the shared one."
            yield Check("ccache", "warning", f"its folder {folder} is on a network disk", fix)


def _disks(project: Project) -> Iterator[Check]:
    remote = " (a network disk: the overlay makes up for it)" if mounts.is_remote(project.checkout) else ""
    yield Check("disks", "ok", f"checkout  {project.checkout}  {mounts.filesystem(project.checkout)}{remote}")
    places = {"work dir": project.work.cache.parent, "state": project.state_dir, "package": project.installed}
    for name, path in places.items():
        existing = next(folder for folder in (path, *path.parents) if folder.exists())
        free = shutil.disk_usage(existing).free
        described = f"{name}  {path}  {mounts.filesystem(existing)}, {units.size(free)} free"
        if not os.access(existing, os.W_OK):
            fix = "Set state_dir." if name == "state" else "Run as its owner, on a writable mount."
            yield Check("disks", "error", f"{described}, but read-only for this user", fix)
        elif free < _ROOM[name]:
            yield Check("disks", "warning", described, "Free some space, for one with `buildkit gc`.")
        elif name == "work dir" and mounts.is_remote(path):
            fix = "Set work_dir to a local disk: see `buildkit bench configure`."
            yield Check("disks", "warning", described, fix)
        else:
            yield Check("disks", "ok", described)


def settings(session: Session) -> Iterator[Check]:
    if spare := remarks.spare_archs(session.project, session.digests, session.pinned()):
        yield spare
    if flags := remarks.wheel_flags(session.project):
        yield Check("note", "ok", flags)


def _machine(session: Session) -> Iterator[Check]:
    project, capacity = session.project, jobs.capacity()
    count = jobs.choose(project, capacity, 0, Events())
    cores = units.plural(capacity.cores, "core")
    described = f"{units.size(capacity.memory)} available and {cores}: {units.plural(count, 'job')}"
    if capacity.memory < count * jobs.ASSUMED_PEAK:
        fix = "One vLLM file takes up to 2.7 GB: raise the container's limit, or lower jobs."
        yield Check("memory", "warning", described, fix)
    else:
        yield Check("memory", "ok", described)
    if remote := project.config.cache.remote:
        if problem := remote_cache.problem(remote):
            yield Check("cache", "warning", problem, "Check [cache] remote.")
        else:
            yield Check("cache", "ok", remote)


def _sources(session: Session) -> Iterator[Check]:
    scan = session.scan()
    found, _ = baseline.find(session.project, scan, session.digests)
    plan = package_changes.plan(session.site, session.store, scan.snapshot, found)
    if plan.notes:
        fix = "Make git usable here, and fetch the tags or set baseline."
        yield Check("git", "warning", plan.notes[0], fix)
    else:
        count = len(plan.changes)
        against = f"{count} of the package's differ from {found.name}" if found else "no baseline is needed"
        yield Check("git", "ok", f"{units.plural(len(scan.snapshot.files), 'file')}; {against}")
    for warning in plan.warnings:
        yield Check("git", "warning", warning, "Set baseline to the revision that it was made from.")


def _package(session: Session) -> Iterator[Check]:
    project, site = session.project, session.site
    kind = "editable" if project.editable else project.python.package_version or "no version"
    yield Check("package", "ok", f"{project.package} ({kind}) in {project.installed}")
    parts = project.package.split(".")
    copies = {os.path.realpath(Path(folder, *parts)) for folder in project.python.search_path}
    for copy in sorted(copies - {str(project.installed)}):
        if os.path.exists(f"{copy}/__init__.py"):
            fix = "Uninstall it: a service with another PYTHONPATH or folder would import that one."
            yield Check("package", "warning", f"another copy lies in {copy}", fix)
    for warning in installed.unmet_needs(project):
        yield Check("package", "warning", warning, "Export it in the shell that starts the service.")

    pinned = session.pinned()
    names = [*project.config.targets, *(pinned.targets if pinned else ())]
    libraries = {path.name for name in names for path in project.installed.glob(f"{glob.escape(name)}.*so")}
    for library in sorted(libraries):
        if shadows := site.shadows(library):
            message = f"{shadows[0]} is imported instead of {library}"
            yield Check("package", "error", message, "Remove the older of the two.")
            continue
        with (
            probe.ImportCheck(project, session.events, with_torch=bool(project.python.torch)) as importer,
            tempfile.TemporaryDirectory() as scratch,
        ):
            view = probe.make_view(project, {library: project.installed_at(library)}, Path(scratch, "view"))
            ops = importer.load(view, library, ())
        yield Check("package", "ok", f"{library} loads, and registers {units.plural(len(ops), 'op')}")
    if project.package_dir and not project.editable:
        for copy in sorted(map(str, (project.checkout / project.package_dir).glob("*.so"))):
            message = f"a service started in the checkout would load {copy}"
            yield Check("package", "warning", message, "Remove it, or start the service in another folder.")


def _leftovers(session: Session) -> Iterator[Check]:
    project, site = session.project, session.site
    found = []
    if site.pin or site.pin_damaged or site.interrupted():
        problems = installed.problems(session, session.pinned())
        found += [Check("leftovers", "warning", problem, "Run `buildkit rebuild`.") for problem in problems]
    place = project.package_place
    if abandoned := sorted(path.name for path in place.parent.glob(f"~{place.name[1:]}*")):
        message = f"an interrupted pip left {some(abandoned)}"
        found.append(Check("leftovers", "warning", message, "Remove that."))
    services = Services(Extension([], str(place), 0, lambda library: ()), [])
    orphans = (finding for finding in services.running([], None) if finding.status == "fail")
    found += [Check("leftovers", "warning", orphan.text, orphan.fix) for orphan in orphans]
    yield from found or [Check("leftovers", "ok", "none")]
