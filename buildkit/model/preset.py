"""The keys of a preset file: all that buildkit knows about a vendor.

Text in `cmake`, `env` and `env_defaults` may hold `{sdk}`, `{compiler}`, `{python}`, `{python_include}`,
`{site_packages}`, `{arch}` (joined by `;`), `{arch_commas}`, `{arch_FORM}` for each of `arch.forms`,
`{sdk_PART}` for each of `sdk.parts`, and `{env_NAME}` for a variable.
"""

from typing import Annotated

from msgspec import Struct

from buildkit.model.config import doc


class Part(Struct, frozen=True, forbid_unknown_fields=True):
    """A folder of the SDK that lies in different places from one release to the next."""

    folders: list[str]
    holds: str


class Sdk(Struct, frozen=True):
    variables: Annotated[list[str], doc("Variables that may name the SDK's folder.")] = []
    locator: Annotated[
        list[str], doc("A command that prints the folder, beside the service's Python or on `PATH`.")
    ] = []
    folders: Annotated[list[str], doc("Where else to look, `*` allowed; the highest version wins.")] = []
    markers: Annotated[list[str], doc("Paths in the folder, any of which shows that it is this SDK.")] = []
    version_files: Annotated[list[str], doc("Files whose first line holds its version.")] = []
    script: Annotated[str | None, doc("A script in the folder to source first, if it is there.")] = None
    compilers: Annotated[list[str], doc("Where the device compiler may be; the first found is used.")] = []
    cmake: Annotated[str | None, doc("The vendor's own command to run in place of `cmake`.")] = None
    parts: Annotated[
        dict[str, Part],
        doc("Tables with `folders` and `holds`: `{sdk_PART}` is the first folder with that file, or empty."),
    ] = {}


class Arch(Struct, frozen=True):
    pattern: Annotated[str, doc("A regular expression for a valid arch.")]
    example: Annotated[str, doc("An arch to show in messages.")]
    flag: Annotated[str, doc("A regular expression that captures each arch in a compile command.")]
    default: Annotated[list[str], doc("Used when the config names this preset and no arch is detected.")] = []
    optional: Annotated[
        bool, doc("Whether to go on without one, as the usual project has no device code.")
    ] = False
    variable: Annotated[str | None, doc("A variable in which the user may have named the archs.")] = None
    lister: Annotated[list[str], doc("A command that prints the devices' archs.")] = []
    listed: Annotated[
        str, doc("A regular expression that captures each card's arch in its output, and then maybe its id.")
    ] = ""
    lister_reads: Annotated[list[str], doc("Variables that change what it prints, `*` allowed.")] = []
    selectors: Annotated[
        list[str], doc("Variables that pick among the listed cards, by number or id. The first set counts.")
    ] = []
    same_order: Annotated[
        dict[str, str], doc("Settings without which the runtime numbers the cards unlike the lister.")
    ] = {}
    spellings: Annotated[
        list[tuple[str, str]], doc("Pattern and replacement pairs that normalise an arch.")
    ] = []
    forms: Annotated[dict[str, tuple[str, str]], doc("Pattern and replacement for each `{arch_FORM}`.")] = {}
    suffixes: Annotated[
        dict[str, str], doc("Per form, what may follow an arch, and is handed on in that form alone.")
    ] = {}
    shorthands: Annotated[
        list[tuple[str, str]],
        doc("Pattern and replacement pairs that spell flags out before `flag` reads them."),
    ] = []
    compile_flags: Annotated[
        list[str], doc("What `doctor` passes to compile a kernel for one `{arch}`.")
    ] = []
    kernel_file: Annotated[str, doc("That kernel's file name.")] = "kernel.cu"
    kernel: Annotated[str, doc("Its source.")] = "__global__ void kernel(float* x) { x[threadIdx.x] *= 2; }"


class Device(Struct, frozen=True):
    type: Annotated[str, doc("torch's name for the device.")] = "cpu"
    dispatch_key: Annotated[str, doc("The key under which its kernels are registered.")] = "CPU"
    imports: Annotated[list[str], doc("Modules to import after torch, to enable the device.")] = []
    nodes: Annotated[list[str], doc("Its device files, `*` allowed.")] = []
    lister: Annotated[list[str], doc("A command that lists the cards.")] = []


class Environment(Struct, frozen=True):
    """Which of the user's variables the build sees, `*` allowed."""

    inputs: Annotated[list[str], doc("Variables that can change the code: a change rebuilds.")] = []
    if_named: Annotated[list[str], doc("Variables that rebuild only if the project's CMake names them.")] = []
    passed: Annotated[list[str], doc("Variables that the build sees, and that never rebuild.")] = []


class Need(Struct, frozen=True):
    variable: Annotated[str, doc("A variable of `env` that a service started by hand needs too.")]
    otherwise: Annotated[str, doc("What happens without it.")]


class Preset(Struct, frozen=True):
    description: Annotated[str, doc("The vendor and SDK, for messages.")]
    priority: Annotated[int, doc("Detection tries the highest first.")] = 0
    torch: Annotated[str | None, doc("A regular expression for torch's `VERSION hip=… cuda=…`.")] = None
    sdk: Sdk | None = None
    arch: Arch | None = None
    device: Device = Device()
    environment: Environment = Environment()
    cmake: Annotated[dict[str, str], doc("CMake cache variables.")] = {}
    env: Annotated[dict[str, str], doc("Variables for the build and for the service's Python.")] = {}
    env_defaults: Annotated[
        dict[str, str], doc("Like `env`, for variables that are not set already. An empty one is left out.")
    ] = {}
    setup_scripts: Annotated[
        list[str], doc("Scripts that a project may have for this vendor, in place of its usual build.")
    ] = []
    install_in_package: Annotated[bool, doc("Whether `install_prefix` is the package by default.")] = False
    service_needs: Annotated[
        list[Need],
        doc(
            "Tables with `variable` and `otherwise`: `rebuild` warns if the variable is not set as in `env`."
        ),
    ] = []
    notes: Annotated[list[str], doc("Advice that `doctor` shows.")] = []
