"""The keys of buildkit.toml. Their descriptions become docs/configuration.md."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Accelerate = Literal["off", "exact", "kernels"]
Backend = Literal["cmake", "setuptools", "scikit-build-core"]
Value = str | bool | int | float


def doc(text: str) -> Meta:
    return Meta(description=text)


class Filled(Struct, frozen=True, forbid_unknown_fields=True):
    """A value in which `{python}` and the other placeholders of presets are replaced."""

    fill: str


class CacheConfig(Struct, frozen=True):
    remote: Annotated[
        str | None, doc("The team's ccache storage: a `redis://` or `http://` URL, or a shared folder.")
    ] = None


class ClusterConfig(Struct, frozen=True):
    ray: Annotated[
        str | None, doc('The [Ray cluster](cluster.md) to work with: its `HOST:PORT`, `"auto"` or `"off"`.')
    ] = None


class ServiceConfig(Struct, frozen=True):
    command: Annotated[str | None, doc("The command that `run` and `compare` start.")] = None
    port: Annotated[int | None, doc("The port that it listens on.")] = None
    ready: Annotated[str, doc("The URL path that answers 200 once it is ready.")] = "/health"
    directory: Annotated[
        str | None, doc("The folder that it starts in. A copy of the package there wins the import.")
    ] = None
    marker: Annotated[str, doc("The word that starts a dispatch line in its log.")] = "DCU_KERNEL_DIAG"
    marker_env: Annotated[str, doc("The setting that switches those lines on.")] = "VLLM_DCU_KERNEL_DIAG=1"
    timeout: Annotated[float, doc("Seconds to wait for it to be ready.")] = 900


class ResultsConfig(Struct, frozen=True):
    completed: Annotated[int | None, doc("Requests that must complete.")] = None
    max_failed: Annotated[int, doc("Requests that may fail.")] = 0
    output_tokens: Annotated[int | None, doc("Output tokens that the run must total.")] = None
    reference: Annotated[str | None, doc("A results file whose generated text must be matched.")] = None


class CheckConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """What only the user knows of one op."""

    tolerance: Annotated[float, Meta(ge=0)] | None = None
    scratch: list[str] = []
    skip: bool = False
    reference: Annotated[str, Meta(pattern=r"^([\w.]+:\w+)?$")] = ""


class Config(Struct, frozen=True):
    preset: Annotated[str | None, doc("A built-in preset's name, or a preset file. Detected.")] = None
    arch: Annotated[list[str], doc('The archs to build for, or [`"native"`](#archs). Detected.')] = []
    sdk_root: Annotated[str | None, doc("The SDK's folder. Detected.")] = None
    python: Annotated[str | None, doc("The service's interpreter. Detected.")] = None
    backend: Annotated[Backend | None, doc("The project's [build system](projects.md). Detected.")] = None
    setup_script: Annotated[str | None, doc("The script to run in place of `setup.py`.")] = None
    setup_args: Annotated[list[str], doc("More arguments for that script, such as `--cuda_ext`.")] = []
    source_dir: Annotated[str, doc("The folder of the top `CMakeLists.txt`, if not the project's.")] = ""
    checkout: Annotated[
        str | None,
        doc('The folder to copy, such as `".."`, if the build reaches above the project\'s. Detected.'),
    ] = None
    package: Annotated[
        str | None, doc("The Python package that holds the extension, or its top-level module. Detected.")
    ] = None
    package_dir: Annotated[
        str | None,
        doc("The package's sources in the checkout, if not `PACKAGE`, `src/PACKAGE` or `python/PACKAGE`."),
    ] = None
    install_prefix: Annotated[
        str, doc("The folder in site-packages that CMake's install destinations are relative to.")
    ] = ""
    targets: Annotated[
        list[str], doc("What to build when the command line names nothing. Else the last build's.")
    ] = []
    baseline: Annotated[
        str | None, doc("The git revision that the installed package was made from. Found from its version.")
    ] = None
    work_dir: Annotated[str | None, doc("A folder on local disk for overlays, build trees and caches.")] = (
        None
    )
    state_dir: Annotated[str | None, doc("Where builds are kept, if not in `.buildkit/`.")] = None
    exclude: Annotated[list[str], doc("Paths to leave out of the overlay, as in `.gitignore`.")] = []
    accelerate: Annotated[Accelerate, doc("How to compile: see [acceleration](acceleration.md).")] = "kernels"
    jobs: Annotated[
        int | None, doc("Compilers to run at once. By default, what the cores and memory allow.")
    ] = None
    cmake_preset: Annotated[
        str | None, doc("A configure preset in the project's own `CMakePresets.json` to inherit from.")
    ] = None
    pass_env: Annotated[
        list[str], doc("More variables for the build to see, `*` allowed. A change in one rebuilds.")
    ] = []
    cmake: Annotated[
        dict[str, Value | list[str] | Filled], doc("CMake cache variables. They win over the preset's.")
    ] = {}
    env: Annotated[
        dict[str, Value | Filled], doc("Variables for the build and for the service's Python.")
    ] = {}
    ops: Annotated[dict[str, list[str]], doc("Per target, the torch ops that its import must register.")] = {}
    check: Annotated[
        dict[str, CheckConfig],
        doc(
            "Per op, [what only you know](tuning.md#what-only-you-know): `tolerance`, `scratch`, `skip`, `reference`."
        ),
    ] = {}
    cache: CacheConfig = CacheConfig()
    cluster: ClusterConfig = ClusterConfig()
    service: ServiceConfig = ServiceConfig()
    results: ResultsConfig = ResultsConfig()
