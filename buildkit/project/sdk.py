"""Finds the vendor's SDK and the environment that it sets, and picks the preset that fits."""

import glob
import os
import re
import shutil
import sys
from pathlib import Path

from buildkit.base import files, process
from buildkit.base.digest_index import Digests
from buildkit.base.errors import BuildkitError, UsageError
from buildkit.model.preset import Preset, Sdk
from buildkit.model.project import Choice, Interpreter
from buildkit.project import presets
from buildkit.project.advice import NO_DEVICE_CODE
from buildkit.project.facts import Facts, Learned

_SHELL_OWN = ("_", "PWD", "OLDPWD", "SHLVL")
_IN_A_USUAL_FOLDER = "found"
# On its first run, rocm-sdk unpacks several gigabytes.
_LOCATOR_TIMEOUT_S = 900
_PRINT_ENVIRONMENT = "import sys; sys.stdout.buffer.write(open('/proc/self/environ', 'rb').read())"


def detect_preset(sdk_root: str | None, python: Interpreter, facts: Facts) -> Choice:
    """The preset that fits. Vendors pose as one another, so an SDK that is there outweighs torch's word."""
    torch, digests = python.torch, facts.digests
    known = {name: presets.load(name, digests) for name in presets.names()}
    ranked = sorted(known, key=lambda name: -known[name].priority)
    sdks = {name: sdk for name in ranked if (sdk := known[name].sdk)}
    if sdk_root:
        for name, sdk in sdks.items():
            if _is_sdk(sdk_root, sdk, digests):
                return Choice("preset", name, "from sdk_root")
        hint = "Correct sdk_root, or name a preset."
        raise UsageError("sdk", f"{sdk_root} is no SDK that buildkit knows", hint)
    found = {name: root for name, sdk in sdks.items() if (root := _look_everywhere(sdk, python, facts)[0])}
    fitting = [name for name in sdks if torch and re.search(known[name].torch or "$^", torch.flavour)]
    for name in fitting:
        if name in found:
            return Choice("preset", name, "torch and the SDK fit")
    if fitting:
        return Choice("preset", fitting[-1], "torch fits")
    for name, root in found.items():
        if root.origin != _IN_A_USUAL_FOLDER or not torch:
            return Choice("preset", name, "its SDK is there")
    return Choice("preset", ranked[-1], "torch is a CPU build" if torch else "no SDK found")


def search(sdk: Sdk, digests: Digests) -> Choice | None:
    """The SDK in the first of its usual places that has one, in its highest version."""
    for pattern in sdk.folders:
        digests.seen.note(os.path.dirname(pattern))
        for folder in sorted(glob.glob(pattern), key=_version_order, reverse=True):
            if _is_sdk(folder, sdk, digests):
                return Choice("sdk_root", folder, _IN_A_USUAL_FOLDER)
    return None


def _look_everywhere(sdk: Sdk, python: Interpreter, facts: Facts) -> tuple[Choice | None, str]:
    """The SDK's folder, by torch's order: variable, locator, usual folders. Also the locator's complaint."""
    # The path stays unresolved: parts of DTK go by the folder being named "dtk".
    for variable in sdk.variables:
        if (folder := os.environ.get(variable)) and _is_sdk(folder, sdk, facts.digests):
            return Choice("sdk_root", os.path.abspath(folder), f"${variable}"), ""
    try:
        if sdk.locator and (located := _ask_locator(sdk, python, facts)):
            return Choice("sdk_root", located, sdk.locator[0]), ""
    except BuildkitError as error:
        return search(sdk, facts.digests), error.message
    return search(sdk, facts.digests), ""


def _ask_locator(sdk: Sdk, python: Interpreter, facts: Facts) -> str | None:
    # pip puts it beside the service's Python, whose environment need not be active.
    folders = [os.path.dirname(python.executable), *os.get_exec_path()]
    for folder in folders:
        facts.digests.seen.note(folder)
    if not (program := shutil.which(sdk.locator[0], path=os.pathsep.join(folders))):
        return None
    command = [program, *sdk.locator[1:]]

    def learn() -> Learned:
        done = process.run(command, cwd=Path("/"), timeout=_LOCATOR_TIMEOUT_S)
        root = done.stdout.strip().rpartition("\n")[2]
        if done.code:
            problem = f"{process.describe_exit(done.code)}: {done.stderr.strip()[-500:]}"
        elif not (os.path.isabs(root) and _is_sdk(root, sdk, facts.digests)):
            problem = f"printed '{root}', which is no such SDK"
        else:
            return root, [program, root]
        raise UsageError("sdk", f"`{process.quote(command)}` {problem}", "Run it by hand to see why.")

    return str(facts.get("sdk", command, learn))


def find(preset: Preset, sdk_root: str | None, python: Interpreter, facts: Facts) -> Choice | None:
    if not preset.sdk:
        return None
    if sdk_root and not facts.digests.seen.note(sdk_root):
        message = f"sdk_root is {sdk_root}, which does not exist"
        raise UsageError("sdk", message, "Correct it, or leave it out.")
    if sdk_root:
        return Choice("sdk_root", sdk_root)
    found, complaint = _look_everywhere(preset.sdk, python, facts)
    if found:
        return found
    places = ", ".join([*(f"${name}" for name in preset.sdk.variables), *preset.sdk.folders])
    message = f"{preset.description} was not found in {places}" + (f", and {complaint}" if complaint else "")
    raise UsageError("sdk", message, f"Set sdk_root in buildkit.toml. {NO_DEVICE_CODE}")


def parts(root: str, sdk: Sdk, digests: Digests) -> dict[str, str]:
    """The values of a preset's `{sdk_PART}` placeholders."""
    values = {}
    for name, part in sdk.parts.items():
        folders = (os.path.join(root, folder) for folder in part.folders)
        holding = (path for path in folders if digests.seen.note(f"{path}/{part.holds}"))
        values[f"sdk_{name}"] = next(holding, "")
    return values


def version(root: str, sdk: Sdk) -> str | None:
    for path in filter(Path.is_file, (Path(root, name) for name in sdk.version_files)):
        if number := re.search(r"\d[\w.+-]*", files.read_text(path)):
            return number[0]
    return None


def compiler(root: str, preset: Preset, digests: Digests) -> str | None:
    assert preset.sdk
    names = preset.sdk.compilers
    found = next(filter(digests.seen.note, (os.path.join(root, name) for name in names)), None)
    if found or not names:
        return found
    message = f"{preset.description} in {root} has no compiler: looked for {', '.join(names)}"
    hint = "Install the SDK's compiler, correct sdk_root, or set the compiler under [cmake]."
    raise UsageError("missing-compiler", message, hint)


def sourced(script: Path, env: dict[str, str], facts: Facts) -> dict[str, str]:
    """The variables that a shell script sets or changes."""

    def learn() -> Learned:
        # The trace names the scripts that this one sources in turn. It must see no arguments.
        code = "PS4='+${BASH_SOURCE[0]}+ '; set -x; . \"$0\" >&2; set +x; "
        code += f"exec {process.quote([sys.executable, '-ISc', _PRINT_ENVIRONMENT])}"
        done = process.run(["bash", "--norc", "-c", code, script], env=env, cwd=script.parent, timeout=120)
        if not done.stdout:
            complaint = "\n".join(line for line in done.stderr.splitlines() if not line.startswith("+"))
            message = f"{script} {process.describe_exit(done.code)}:\n{complaint}"
            raise UsageError("sdk", message, "Source it by hand to see why.")
        after = dict(item.split("=", 1) for item in done.stdout.split("\0") if "=" in item)
        changed = {name: value for name, value in after.items() if env.get(name) != value}
        scripts = {str(script), *re.findall(r"(?m)^\++(/[^+]+)\+ ", done.stderr)}
        return {name: value for name, value in changed.items() if name not in _SHELL_OWN}, scripts

    return dict(facts.get("script", (str(script), sorted(env.items())), learn))


def _is_sdk(folder: str, sdk: Sdk, digests: Digests) -> bool:
    return any(digests.seen.note(os.path.join(folder, marker)) for marker in sdk.markers)


def _version_order(folder: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", os.path.basename(folder))]
