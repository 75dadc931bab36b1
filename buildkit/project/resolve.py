"""Turns the config, a preset and this machine into a `Project`."""

import importlib.util
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from buildkit.base import digests, workroot
from buildkit.base.digest_index import Digests
from buildkit.base.errors import UsageError
from buildkit.model.config import Config
from buildkit.model.preset import Preset
from buildkit.model.project import Choice, Interpreter, Project, Toolchain, WorkDir
from buildkit.project import archs, cards, config, environment, interpreter, last_flags, presets, sdk
from buildkit.project.facts import FOLDER_NAME, Facts


class Request(NamedTuple):
    """What the command line says: a config file, and flags named after config keys."""

    config_file: Path | None = None
    flags: Mapping[str, object] = {}
    # Whether the last rebuild's flags stand in for those that neither this nor a variable gives.
    as_last_rebuild: bool = False


def resolve(request: Request, *, need_toolchain: bool = True) -> tuple[Project, Digests]:
    """Without `need_toolchain`, a missing SDK or arch is no error: stored builds can still be handled."""
    checkout, config_file, settings, consulted = config.load(request.config_file, request.flags)
    root = Path(workroot.claim(settings.work_dir or workroot.default()))
    label = re.sub(r"[^\w.-]", "_", checkout.name, flags=re.ASCII)
    home = root / f"{label}-{digests.of_bytes(str(checkout))[:8]}"
    known = Digests.load(home / "index")
    for path in consulted:
        known.seen.note(path)
    recalled = {
        name: value
        for name, value in last_flags.load(home, known).items()
        if request.as_last_rebuild
        and not (request.flags.get(name) or os.environ.get(config.variable_for(name)))
    }
    if recalled:
        settings = config.load(request.config_file, {**request.flags, **recalled}).config
    facts = Facts(home / FOLDER_NAME, known)

    package = Choice("package", settings.package) if settings.package else interpreter.find_package(checkout)
    if not re.fullmatch(r"\w+(\.\w+)*", package.value):
        raise UsageError("config", f"package: '{package.value}' cannot be imported", "Give its import name.")
    service_dir = Path(settings.service.directory) if settings.service.directory else None
    python, python_choice = interpreter.find(settings.python, package.value, checkout, service_dir, facts)
    package_dir = interpreter.package_sources(checkout, package.value, settings.package_dir)
    assert python.package_folder
    sources, installed = Path(python.package_folder), Path(python.library_folder or python.package_folder)
    editable = package_dir is not None and (checkout / package_dir).resolve() == sources
    if not editable:
        _refuse_other_checkout(sources, package.value, python)

    if settings.preset:
        chosen = Choice("preset", settings.preset)
    else:
        chosen = sdk.detect_preset(settings.sdk_root, python, facts)
    preset = presets.load(chosen.value, known)
    try:
        vendor = _vendor(preset, settings, python, facts, need_arch=need_toolchain)
    except UsageError:
        if need_toolchain:
            raise
        vendor = _Vendor(None, None, [], {}, {}, [])

    own_env = vendor.env | _config_env(settings)
    build_env = _let_through(preset, settings) | own_env
    preset_name = Path(chosen.value).stem.lower()
    project = Project(
        checkout=checkout,
        config=settings,
        config_file=config_file,
        preset_name=preset_name,
        preset=preset,
        archs=vendor.archs,
        toolchain=_toolchain(preset, vendor, build_env),
        python=python,
        package=package.value,
        package_dir=package_dir,
        installed=installed,
        editable=editable,
        state_dir=Path(settings.state_dir) if settings.state_dir else checkout / ".buildkit",
        work=WorkDir(home / preset_name, root / "cache"),
        cache_variables=vendor.cache_variables | _user_variables(settings, build_env),
        own_env=own_env,
        build_env=build_env,
        service_env=dict(os.environ) | own_env,
        service_dir=service_dir,
        choices=[chosen, *vendor.choices, python_choice, package],
        recalled=[f"--{name} {value}" for name, value in recalled.items()],
    )
    return project, known


class _Vendor(NamedTuple):
    sdk: str | None
    compiler: str | None
    archs: list[str]
    env: dict[str, str]
    cache_variables: dict[str, str]
    choices: list[Choice]


def _vendor(
    preset: Preset, settings: Config, python: Interpreter, facts: Facts, *, need_arch: bool
) -> _Vendor:
    found = sdk.find(preset, settings.sdk_root, python, facts)
    root, compiler, env = found.value if found else None, None, {}
    visible = _let_through(preset, settings)
    if root and preset.sdk:
        if preset.sdk.script and facts.digests.seen.note(script := Path(root, preset.sdk.script)):
            env = sdk.sourced(script, visible, facts)
        named = [settings.cmake.get(name) for name, value in preset.cmake.items() if value == "{compiler}"]
        compiler = _given_compiler(str(named[0]), visible | env) if any(named) else None
        compiler = compiler or sdk.compiler(root, preset, facts.digests)

    service_env = dict(os.environ) | env | _config_env(settings)
    names, origin = archs.choose(
        settings.arch,
        preset,
        preset_named=bool(settings.preset),
        detect=lambda: cards.find(preset, root, python, service_env, facts),
    )
    if need_arch:
        archs.require(names, settings.arch, preset, service_env)
    values = {"sdk": root or "", "compiler": compiler or "", "python": python.executable}
    values |= {"python_include": python.include, "site_packages": python.site_packages}
    values |= archs.forms(names, preset.arch)
    values |= sdk.parts(root, preset.sdk, facts.digests) if root and preset.sdk else {}
    for name, text in preset.env_defaults.items():
        if name not in visible | env and (value := presets.fill(text, values, visible | env)):
            env = env | {name: value}
    env = env | {name: presets.fill(text, values, visible | env) for name, text in preset.env.items()}
    variables = {name: presets.fill(text, values, visible | env) for name, text in preset.cmake.items()}
    wanted = archs.without_suffixes(names, preset.arch)
    choices = [*([found] if found else []), *([Choice("arch", " ".join(wanted), origin)] if wanted else [])]
    return _Vendor(root, compiler, wanted, env, variables, choices)


def _config_env(settings: Config) -> dict[str, str]:
    return {name: config.as_text(value, true="1", false="0") for name, value in settings.env.items()}


def _given_compiler(name: str, env: dict[str, str]) -> str:
    if found := shutil.which(name, path=env.get("PATH")):
        return found
    raise UsageError("missing-compiler", f"the compiler {name} does not exist", "Correct it under [cmake].")


def _let_through(preset: Preset, settings: Config) -> dict[str, str]:
    lists = preset.environment
    return environment.only(os.environ, [*lists.inputs, *lists.if_named, *lists.passed, *settings.pass_env])


def _user_variables(settings: Config, env: dict[str, str]) -> dict[str, str]:
    """What vLLM's setup.py would take from the environment, then the config's own."""
    variables = {name: env[name] for name in ("CMAKE_BUILD_TYPE",) if env.get(name)}
    try:
        arguments = shlex.split(re.sub(r"(?<!\S)-D\s+", "-D", env.get("CMAKE_ARGS", "")))
    except ValueError as error:
        raise UsageError("config", f"CMAKE_ARGS: {error}", "Correct its quotes.") from None
    for argument in arguments:
        if not (match := re.fullmatch(r"-D([^:=]+)(?::\w+)?=(.*)", argument)):
            raise UsageError("config", f"CMAKE_ARGS: {argument} is no -DNAME=VALUE", "Take it out.")
        variables[match[1]] = match[2]
    for name, value in settings.cmake.items():
        variables[name.removeprefix("-D").partition(":")[0]] = config.as_text(value)
    return variables


def _toolchain(preset: Preset, vendor: _Vendor, env: dict[str, str]) -> Toolchain:
    import ninja

    # Importing the cmake package costs more than all the rest of resolving.
    spec = importlib.util.find_spec("cmake")
    assert spec and spec.origin
    cmake = os.path.join(os.path.dirname(spec.origin), "data", "bin", "cmake")
    if vendor.sdk and preset.sdk and preset.sdk.cmake:
        if not (own := shutil.which(preset.sdk.cmake, path=env.get("PATH"))):
            hint = "Install the part of the SDK that has it, or correct sdk_root."
            raise UsageError("missing-tool", f"{preset.sdk.cmake} is not in {vendor.sdk} or on PATH", hint)
        cmake = own
    return Toolchain(
        sdk=vendor.sdk,
        sdk_version=sdk.version(vendor.sdk, preset.sdk) if vendor.sdk and preset.sdk else None,
        compiler=vendor.compiler,
        cmake=cmake,
        ninja=os.path.join(ninja.BIN_DIR, "ninja"),
        ccache=shutil.which("ccache", path=env.get("PATH")),
        git=shutil.which("git", path=env.get("PATH")),
    )


def _refuse_other_checkout(installed: Path, package: str, python: Interpreter) -> None:
    parent = installed.parents[package.count(".")]
    roots = [parent, parent.parent] if parent.name in ("src", "python") else [parent]
    if any((root / "CMakeLists.txt").exists() for root in roots):
        raise UsageError(
            "other-checkout",
            f"{python.executable} imports {package} from another checkout, {installed}",
            "Run buildkit there, or install this checkout's package in that environment.",
        )
