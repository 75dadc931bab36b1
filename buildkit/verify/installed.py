"""Gates 3 and 4: the service's Python finds the pinned file, can load it, and gets its ops."""

import contextlib
import json
import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from buildkit.base import digests, elf, process
from buildkit.base.errors import some, suggest
from buildkit.base.units import plural
from buildkit.binary.names import demangle
from buildkit.install import probe
from buildkit.install.site import Site
from buildkit.model.gate import Finding
from buildkit.model.project import Project
from buildkit.model.record import Record, Target
from buildkit.project import advice, interpreter
from buildkit.store.builds import Store

REBUILD = "Run `buildkit rebuild`."
_TIMEOUT_S = 600
_KERNELS = {"kernel": "a {} kernel", "default backend kernel": "a kernel for every device, {} too"}
_KERNELS["math kernel"] = _KERNELS["default backend kernel"]
# Gives the probe's next answer.
Answers = Callable[[], dict[str, Any]]


@contextlib.contextmanager
def probing(project: Project, targets: Mapping[str, Target]) -> Iterator[Answers]:
    """Runs the probe for gates 3 and 4. It is started first, so that torch is imported while 1 to 3 are judged."""
    libraries = [path for target in targets.values() for path in target.libraries]
    has_ops = any(target.evidence.ops for target in targets.values())
    with_torch = has_ops or any(_links_torch(project.installed_at(path)) for path in libraries)
    question = {
        "directory": project.service_dir and str(project.service_dir),
        "package": project.prefix.replace("/", "."),
        "modules": {path: project.module_at(path) for path in libraries},
        "imports": ["torch", *project.preset.device.imports] if with_torch and project.python.torch else [],
        "key": project.preset.device.dispatch_key,
    }
    command = interpreter.probe_command(project.python.executable, "extension")
    cwd, env = project.service_dir or Path("/"), project.service_env
    with process.started(command, cwd=cwd, env=env, stdin=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        assert child.stdin
        with contextlib.suppress(BrokenPipeError), child.stdin:
            json.dump(question, child.stdin)
        watchdog = threading.Timer(_TIMEOUT_S, os.killpg, (child.pid, 9))
        watchdog.start()
        try:
            yield lambda: _next_answer(child)
        finally:
            watchdog.cancel()


def _next_answer(child: "subprocess.Popen[str]") -> dict[str, Any]:
    """What the probe says next. If it dies instead, the answer is an `error` with its last words."""
    said = []
    for line in child.stdout or ():
        if line.startswith(interpreter.ANSWER):
            answer: dict[str, Any] = json.loads(line.removeprefix(interpreter.ANSWER))
            if "exit" not in answer:
                return answer
            break
        said.append(line)
    else:
        answer = {"exit": child.wait()}
    last_words = "".join(said).strip()[-4000:]
    return {"error": f"Python {process.describe_exit(answer['exit'])}\n{last_words}".strip()}


def _links_torch(library: Path) -> bool:
    try:
        return any(name.startswith(("libtorch", "libc10")) for name in elf.load(library).needed())
    except (OSError, elf.Malformed):
        return False


def install(
    site: Site, store: Store, record: Record, targets: Mapping[str, Target], answers: Answers
) -> Iterator[Finding]:
    project, resolved = site.project, answers()
    if "error" in resolved:
        yield Finding("fail", resolved["error"], f"Check that {project.python.executable} works.")
        return
    for text in probe.misdirected(project, record):
        yield Finding("fail", text, "Install the package again.")
    where = f", started in {project.service_dir}," if project.service_dir else ""
    for name, target in targets.items():
        for path, file in target.files.items():
            expected = project.installed_at(path)
            found = resolved.get(path, str(expected))
            if not found or not os.path.isfile(found):
                text = f"{project.python.executable}{where} finds {project.package}, but not its {path}"
                yield Finding("fail", text, f"A reinstall of the wheel does that. {REBUILD}")
            elif (sha256 := digests.sha256(found)) != file.sha256:
                text = f"{found} is {_identify(site, store, path, found, sha256)}, not build {record.id}"
                if os.path.realpath(found) == os.path.realpath(expected):
                    yield Finding("fail", f"{text}: sha256 {sha256[:12]}, pinned {file.sha256[:12]}", REBUILD)
                else:
                    fix = "Remove that file, or start the service elsewhere."
                    yield Finding("fail", f"{text}, and Python{where} imports it instead of {expected}", fix)
            elif path in target.libraries:
                yield Finding("pass", f"{found} has the pinned sha256 {sha256[:12]}")
        if others := len(target.files) - len(target.libraries):
            yield Finding("pass", f"{name}: checked {plural(others, 'other file')}")
    if not any(target.files for target in targets.values()):
        yield Finding("unproven", f"{some(targets)} has no library to look for; gate 1 has checked its files")


def _identify(site: Site, store: Store, path: str, found: str, sha256: str) -> str:
    holders = (each for each in store.records if any(f.sha256 == sha256 for f in each.outputs().values()))
    if builds := [str(record.id) for record in holders][::-1]:
        return f"build {' or '.join(builds[:3])}"
    if site.originals.digests.get(path) == digests.of_file(found):
        return "the file from before buildkit"
    return "no build that buildkit knows"


def ops(
    project: Project, targets: Mapping[str, Target], asked: Sequence[str], answers: Answers
) -> Iterator[Finding]:
    key = project.preset.device.dispatch_key
    everything: dict[str, str] = {}
    for name, target in targets.items():
        registered: dict[str, str] = {}
        for library in target.libraries:
            answer = answers()
            if error := answer.get("error"):
                error = re.sub(r"(?<=undefined symbol: )_Z\w+", lambda name: demangle([name[0]])[0], error)
                yield Finding("fail", f"{library} does not import: {error}", advice.explain(error) or REBUILD)
                return
            if stray := probe.other_copy(answer["mapped"], list(map(project.installed_at, target.libraries))):
                text = f"{library} loads {stray}, not the one that was built with it"
                yield Finding("fail", text, probe.OTHER_COPY)
                return
            registered |= answer["ops"]
            yield Finding("pass", f"{library} imports, and registers {plural(len(answer['ops']), 'op')}")
        yield from (_op(op, registered, key) for op in project.config.ops.get(name, []) if op not in asked)
        everything |= registered
    yield from (_op(op, everything, key) for op in asked)
    if not any(target.libraries for target in targets.values()):
        yield Finding("unproven", f"{some(targets)} has no library to import")


def _op(wanted: str, registered: dict[str, str], key: str) -> Finding:
    """Whether an op has a kernel. `registered` gives each op's tag in the dispatcher's table for the device."""
    matches = probe.match_op(wanted, sorted(registered))
    if not matches:
        names = {op.split("::")[-1] for op in registered}
        return Finding("fail", f"no op {wanted} is registered", suggest(wanted, names))
    if op := next((op for op in matches if registered[op] in _KERNELS), None):
        return Finding("pass", f"{op} has {_KERNELS[registered[op]].format(key)}")
    op = matches[0]
    has = f"only a {registered[op]}" if registered[op] else "a schema"
    return Finding("fail", f"{op} has {has}, but no {key} kernel", f"Register it with `impl` under {key}.")
