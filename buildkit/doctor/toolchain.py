"""`doctor`'s checks of the toolchain and the machine, made by really running things."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from buildkit.base import mounts, process, units
from buildkit.base.errors import BuildkitError
from buildkit.model.doctor_check import Check
from buildkit.model.project import Project
from buildkit.project import advice, archs, interpreter, presets

_OLDEST_CCACHE = (4, 5, 1)
_ROOM = {"work dir": 5e9, "state": 1e9, "package": 0.5e9}


def sdk(project: Project) -> Iterator[Check]:
    tools, known = project.toolchain, project.preset.sdk
    if not (tools.sdk and known):
        yield Check("sdk", "ok", f"preset {project.preset_name}, which needs none")
        return
    described = " ".join(filter(None, [project.preset.description, tools.sdk_version]))
    yield Check("sdk", "ok", f"{described} in {tools.sdk}, preset {project.preset_name}")
    usual = next(iter(known.folders), "")
    if os.path.basename(tools.sdk).startswith(f"{os.path.basename(usual)}-") and not os.path.exists(usual):
        fix = f"buildkit copes, but the vendor's own tools may not: ln -s {tools.sdk} {usual}"
        yield Check("sdk", "warning", f"there is no {usual} link to it", fix)
    if known.script and not Path(tools.sdk, known.script).exists():
        fix = "Check sdk_root, or set its variables under [env]."
        yield Check("sdk", "warning", f"it has no {known.script}", fix)


def compilers(project: Project) -> Iterator[Check]:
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


def torch_and_devices(project: Project) -> Iterator[Check]:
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


def tools(project: Project) -> Iterator[Check]:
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


def disks(project: Project) -> Iterator[Check]:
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
