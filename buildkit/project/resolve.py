"""Turns the config, a preset and this machine into a `Project`."""

import contextlib
import functools
import importlib.util
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from buildkit.base import digests, workroot
from buildkit.base.digest_index import Digests
from buildkit.base.errors import UsageError
from buildkit.model.config import Config, Filled
from buildkit.model.preset import Preset
from buildkit.model.project import Choice, Interpreter, Project, Toolchain, WorkDir
from buildkit.project import archs, build_system, config, interpreter, last_flags, packages, presets, sdk
from buildkit.project.checkout import BUILD_FILES, find_project, has_device_sources, no_project, to_copy
from buildkit.project.environment import let_through
from buildkit.project.facts import Facts


class Request(NamedTuple):
    """What the command line says: a config file, and flags named after config keys."""

    config_file: Path | None = None
    flags: Mapping[str, object] = {}
    # Whether the last rebuild's flags stand in for those that neither this nor a variable gives.
    as_last_rebuild: bool = False
    # Whether that goes for its `-D` and `--set` too.
    with_last_values: bool = True
    # Whether the command can do without a checkout, and which package it is then about, if that is known.
    needs_checkout: bool = True
    package: str | None = None
    # On a node of the cluster: the preset that the checkout's machine has.
    of_node: Preset | None = None
    # Which of the checkout's work dirs: a sweep drafts in several at once.
    lane: int = 0


# Stands for the project's folder where there is none.
_NOWHERE = Path("/nonexistent/no-checkout")
_NO_TOOLS = Toolchain(sdk=None, sdk_version=None, compiler=None, cmake="", ninja="", ccache=None, git=None)


def resolve(request: Request, *, need_toolchain: bool = True) -> tuple[Project, Digests]:
    """Resolves a request. Without `need_toolchain`, a missing SDK or arch is no error: stored builds need none."""
    # A node works on what it is sent, whatever lies around it.
    found, consulted = (None, []) if request.of_node else find_project(Path.cwd())
    if not found and request.needs_checkout:
        raise no_project(Path.cwd())
    folder, need_toolchain = found or _NOWHERE, need_toolchain and found is not None
    settings, config_file, has_config = config.load(request.config_file, request.flags, folder)
    root = Path(workroot.claim(settings.work_dir or workroot.default()))
    label = re.sub(r"[^\w.-]", "_", folder.name, flags=re.ASCII)
    home = root / f"{label}-{digests.of_bytes(str(folder))[:8]}"
    if request.lane:
        home /= f"lane-{request.lane}"
    known = Digests.load(home / "index")
    for path in (*consulted, config_file):
        known.seen.note(path)
    recalled = {
        name: value
        for name, value in last_flags.load(home, known).items()
        if request.as_last_rebuild
        and (request.with_last_values or name not in config.ASSIGNING)
        and not (request.flags.get(name) or os.environ.get(config.variable_for(name)))
    }
    flags = {**request.flags, **recalled}
    if recalled:
        settings = config.load(request.config_file, flags, folder)[0]
    defined, constants = config.assignments("define", flags), config.assignments("set", flags)
    facts = Facts(home, known)
    if not found:
        name = request.package or settings.package
        name = name or interpreter.pinned_package(settings.python, folder, facts)
        if not name:
            raise no_project(Path.cwd())
        # A build from elsewhere must fit the cards, and not every arch that the image's variables name.
        settings = replace(settings, package=name, arch=settings.arch or [archs.NATIVE])

    service_dir = Path(settings.service.directory) if settings.service.directory else None
    try:
        python, python_choice, package = interpreter.find(settings, folder, service_dir, facts)
    except UsageError:
        # That there is nothing to build is the truer cause.
        build_system.detect(folder, settings, Preset(""), known)
        raise
    named = Choice("preset", settings.preset) if settings.preset else None
    chosen = named or sdk.detect_preset(settings.sdk_root, python, facts)
    preset = request.of_node or presets.load(chosen.value, known)
    if found and not named and _needs_no_sdk(folder, preset, settings, python, facts):
        chosen = Choice("preset", "cpu", "no card was found, and the project has no device code")
        preset = presets.load(chosen.value, known)
    system = build_system.detect(folder, settings, preset, known)
    settings = replace(settings, cmake={**settings.cmake, **defined})
    if python.rebuilds_on_import and need_toolchain:
        message = f"the editable install of {package.value} builds it again on each import"
        hint = "Install it from a wheel; or under scikit-build-core, with -Ceditable.rebuild=false."
        raise UsageError("editable", f"{message}, so Python would run that build", hint)
    checkout = to_copy(folder, settings.checkout, system.build_files(folder))
    package_dir = packages.sources_of(checkout, folder, package.value, python, settings.package_dir)
    assert python.package_folder
    sources, installed = Path(python.package_folder), Path(python.library_folder or python.package_folder)
    editable = package_dir is not None and (checkout / package_dir).resolve() == sources
    if not editable and _is_in_other_checkout(sources, folder, package.value, python):
        if not request.of_node:
            message = f"{python.executable} imports {package.value} from another checkout, {sources}"
            hint = "Run buildkit there, or install this checkout's package in that environment."
            raise UsageError("other-checkout", message, hint)
        editable = True

    try:
        vendor = _vendor(preset, settings, python, facts, need_arch=need_toolchain)
    except UsageError:
        if need_toolchain:
            raise
        vendor = _Vendor(archs=_archs_alone(preset, settings, python, facts) if request.package else [])
    settings = _filled(settings, vendor)

    own_env = vendor.env | _config_env(settings)
    build_env = let_through(preset, settings) | own_env
    given = _user_variables(settings, build_env)
    # No package's name has a dash, so a store in site-packages never meets another package's pin.
    store = folder / ".buildkit" if found else Path(python.site_packages, f".buildkit-{package.value}-builds")
    preset_name = Path(chosen.value).stem.lower()
    project = Project(
        checkout=checkout,
        subfolder="" if folder == checkout else str(folder.relative_to(checkout)),
        backend=system.backend,
        makes_wheel=system.makes_wheel,
        script=system.script,
        config=settings,
        config_file=config_file if has_config else None,
        preset_name=preset_name,
        preset=preset,
        archs=vendor.archs,
        toolchain=_NO_TOOLS if request.of_node else _toolchain(preset, vendor, build_env),
        python=python,
        package=package.value,
        package_dir=package_dir,
        sources=packages.installed_sources(checkout, folder, package.value, package_dir, python),
        installed=installed,
        editable=editable,
        state_dir=Path(settings.state_dir) if settings.state_dir else store,
        work=WorkDir(home / preset_name, root / "cache"),
        cache_variables=vendor.cache_variables | given,
        given_variables=given,
        own_env=own_env,
        build_env=build_env,
        service_env=dict(os.environ) | own_env,
        service_dir=service_dir,
        choices=[chosen, *vendor.choices, *_backend_choice(system, settings), python_choice, package],
        recalled=[word.replace("=", " ", 1) for word in config.as_words(recalled)],
        defined=defined,
        constants=constants,
        has_checkout=found is not None,
    )
    return project, known


class _Vendor(Struct, frozen=True):
    """The SDK, compiler, archs and variables that a preset gives on this machine."""

    sdk: str | None = None
    compiler: str | None = None
    archs: list[str] = []
    env: dict[str, str] = {}
    cache_variables: dict[str, str] = {}
    choices: list[Choice] = []
    placeholders: dict[str, str] = {}


def _needs_no_sdk(folder: Path, preset: Preset, settings: Config, python: Interpreter, facts: Facts) -> bool:
    """Whether a preset that was only detected would refuse a project for which it has nothing to do."""
    if not preset.arch or preset.arch.optional or settings.arch or settings.sdk_root:
        return False
    with contextlib.suppress(UsageError):
        if _vendor(preset, settings, python, facts, need_arch=False).archs:
            return False
    return not has_device_sources(folder)


def _backend_choice(system: build_system.BuildSystem, settings: Config) -> list[Choice]:
    origin = "" if settings.backend else system.script or "pyproject.toml"
    return [] if system.backend == "cmake" else [Choice("backend", system.backend, origin)]


def _filled(settings: Config, vendor: _Vendor) -> Config:
    """The config with its placeholders filled in. Without a toolchain nothing is built, so they stay."""

    def fill(value: object) -> object:
        if isinstance(value, Filled) and vendor.placeholders:
            return presets.fill(value.fill, vendor.placeholders, os.environ, user="the config")
        return value

    cmake = {name: fill(value) for name, value in settings.cmake.items()}
    return replace(settings, cmake=cmake, env={name: fill(value) for name, value in settings.env.items()})


def _vendor(
    preset: Preset, settings: Config, python: Interpreter, facts: Facts, *, need_arch: bool
) -> _Vendor:
    found = sdk.find(preset, settings.sdk_root, python, facts)
    root, compiler, env = found.value if found else None, None, {}
    visible = let_through(preset, settings)
    if root and preset.sdk:
        if preset.sdk.script and facts.digests.seen.note(Path(root, preset.sdk.script)):
            env = sdk.sourced(Path(root, preset.sdk.script), visible, facts)
        named = [settings.cmake.get(name) for name, value in preset.cmake.items() if value == "{compiler}"]
        if any(named) and not isinstance(named[0], Filled):
            compiler = shutil.which(str(named[0]), path=(visible | env).get("PATH"))
            if not compiler:
                message = f"the compiler {named[0]} does not exist"
                raise UsageError("missing-compiler", message, "Correct it under [cmake].")
        compiler = compiler or sdk.compiler(root, preset, facts.digests)

    service_env = dict(os.environ) | env | _config_env(settings)
    detect = functools.partial(archs.find_cards, preset, root, python, service_env, facts)
    names, origin = archs.choose(settings.arch, preset, preset_named=bool(settings.preset), detect=detect)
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
    return _Vendor(root, compiler, wanted, env, variables, choices, values)


def _archs_alone(preset: Preset, settings: Config, python: Interpreter, facts: Facts) -> list[str]:
    """The archs of a machine with no SDK, which a build from elsewhere must fit all the same."""
    detect = functools.partial(archs.find_cards, preset, None, python, dict(os.environ), facts)
    try:
        names, _ = archs.choose(settings.arch or [archs.NATIVE], preset, preset_named=True, detect=detect)
    except UsageError:
        return []
    return archs.without_suffixes(names, preset.arch)


def _config_env(settings: Config) -> dict[str, str]:
    return {name: config.as_text(value, true="1", false="0") for name, value in settings.env.items()}


def _user_variables(settings: Config, env: dict[str, str]) -> dict[str, str]:
    """The user's cache variables: those that vLLM's setup.py takes from the environment, then the config's."""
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


def _is_in_other_checkout(installed: Path, folder: Path, package: str, python: Interpreter) -> bool:
    parent = installed if python.is_module else installed.parents[package.count(".")]
    roots = [parent, parent.parent] if parent.name in ("src", "python") else [parent]
    # A careless wheel may leave a setup.py in site-packages.
    roots = [root for root in roots if root != folder.resolve() and not packages.is_site_packages(root)]
    return any((root / name).exists() for root in roots for name in BUILD_FILES)
