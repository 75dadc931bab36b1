"""The shim: receipts, depfiles, and a ccache that never gives a wrong object."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import xxhash

from buildkit.shim import depfile, receipt
from tests.accelerate.conftest import DEFAULT_MODE
from tests.workspace import wait_for

GXX = ["g++"]
SOURCE = '#include "value.h"\nint value() { return VALUE; }\nconst char* file() { return __FILE__; }\n'
KERNEL = """#include <runtime.h>
#if defined(__gfx906__)
#include "old.h"
#elif defined(__HIP_DEVICE_COMPILE__)
#include "new.h"
#else
#define VALUE 0
#endif
__global__ void fill(int* out) { *out = VALUE; }
"""


@pytest.fixture
def cxx(work):
    work.write("a.cpp", SOURCE)
    work.write("include/value.h", "#define VALUE 1\n")
    return work


def test_receipt_names_the_sources_and_the_toolchain_by_content(cxx):
    made = cxx.compile(GXX, "a.cpp")
    assert (made.source, made.outcome, made.method) == (str(cxx.src / "a.cpp"), "compiled", "plain")
    assert made.object_digest == xxhash.xxh3_128_hexdigest(cxx.object.read_bytes())
    assert {"a.cpp", "value.h", "g++", "cc1plus", "as"} <= {Path(path).name for path in made.reads}
    assert all(xxhash.xxh3_128_hexdigest(Path(path).read_bytes()) == made.reads[path] for path in made.reads)
    assert {str(cxx.src / "value.h"), str(cxx.src / "first")} <= set(made.absent)
    assert not any(map(os.path.exists, made.absent))
    assert made.peak_bytes > 1 << 20 and not made.notes and not made.remote_error


def test_a_damaged_receipt_is_no_receipt(cxx):
    cxx.compile(GXX, "a.cpp")
    path = cxx.build / "out.o.receipt"
    whole = path.read_bytes()
    for damaged in (b"", whole[:20], whole[:-1], whole.replace(b"plain", b"exact")):
        path.write_bytes(damaged)
        assert receipt.load(cxx.object) is None


def test_a_failed_compile_reads_as_the_compilers_and_leaves_nothing(cxx):
    cxx.compile(GXX, "a.cpp")
    cxx.write("a.cpp", "int value() { return typo; }\n")
    done = cxx.run(GXX, "a.cpp")
    bare = subprocess.run(["g++", "-c", "../src/a.cpp"], cwd=cxx.build, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, bare.stderr)
    assert receipt.load(cxx.object) is None and not cxx.object.exists()


@pytest.mark.parametrize(("language", "mode"), [("c++", DEFAULT_MODE), ("hip", DEFAULT_MODE), ("hip", "off")])
def test_work_dirs_share_hits_warnings_and_code(new_work, language, mode):
    objects = []
    for name, outcome in (("one", "compiled"), ("deeper/an other", "cached")):
        work = new_work(name)
        work.configure(mode)
        work.write("a.cpp", "#include <runtime.h>\n#warning careful\n" + SOURCE)
        work.write("include/value.h", "#define VALUE 1\n")
        work.write(f"include/unrelated to {outcome}.h", "")
        compiler = GXX if language == "c++" else work.hip()
        made = work.compile(compiler, "a.cpp", "-g")
        assert made.outcome == outcome and str(work.src / "include/value.h") in made.reads
        objects.append(work.object.read_bytes())
        done, uncached = work.plain(compiler, "a.cpp", "-g")
        assert work.stderr == done.stderr and "careful" in done.stderr
        if (
            made.method != "plain"
        ):  # Its bytes are held against those that the same method gives with no cache.
            shutil.rmtree(work.cache / "objects")
            work.configure(mode, ccache=False)
            work.compile(compiler, "a.cpp", "-g")
            uncached = work.object.read_bytes()
        objects.append(uncached)
    assert len(set(objects)) == 1 and os.fsencode(work.path) not in objects[0]
    assert work.counters() == (1, 1)


def test_a_path_in_a_macro_is_kept_and_not_shared(new_work):
    for name in ("one", "two"):
        work = new_work(name)
        work.write("a.cpp", "const char* home() { return HOME; }\n")
        assert work.compile(GXX, "a.cpp", f'-DHOME="{work.src}"').outcome == "compiled"
        assert os.fsencode(work.src) in work.object.read_bytes()


@pytest.mark.either_clang
@pytest.mark.parametrize(
    ("mode", "via"), [("off", ["--via=env"]), ("off", []), ("exact", []), ("kernels", [])]
)
@pytest.mark.slow
def test_a_header_of_one_device_pass_counts(work, mode, via):
    work.configure(mode)
    work.write("k.hip", KERNEL)
    work.write("old.h", "#define VALUE 1\n")
    work.write("new.h", "#define VALUE 2\n")
    compiler = [*via, *work.hip("gfx906", "gfx90a")]
    first = work.compile(compiler, "k.hip")
    assert {"../src/old.h", "../src/new.h"} <= set(depfile.read(str(work.build / "out.o.d")))
    names = {Path(path).name.removeprefix("ld.") for path in first.reads}
    assert {"ocml.bc", "lld", "clang-offload-bundler"} <= names and not first.notes
    assert work.compile(compiler, "k.hip").outcome == "cached"
    assert any("libLLVM" in path for path in first.reads)
    work.write("old.h", "#define VALUE 3\n")
    second = work.compile(compiler, "k.hip")
    assert second.outcome == "compiled" and second.object_digest != first.object_digest


@pytest.mark.parametrize(
    ("start", "flags", "shadow"),
    [
        ('#include "value.h"', [], "value.h"),
        ("#include <value.h>", [], "first/value.h"),
        ('#define NAME "value.h"\n#include NAME', [], "value.h"),
        ("", ["-include", "value.h"], "../build/value.h"),
        (
            '#if __has_include(<x/y.h>)\n#define VALUE 2\n#else\n#include "value.h"\n#endif',
            [],
            "include/x/y.h",
        ),
    ],
)
def test_a_header_that_appears_or_goes_is_no_hit(cxx, start, flags, shadow):
    cxx.write("a.cpp", start + "\nint value() { return VALUE; }\n")
    without = cxx.compile(GXX, "a.cpp", *flags)
    path = cxx.write(shadow, "#define VALUE 2\n")
    assert any(map(os.path.exists, without.absent))
    shadowed = cxx.compile(GXX, "a.cpp", *flags)
    assert shadowed.outcome == "compiled" and shadowed.object_digest != without.object_digest
    assert os.path.normpath(path) in shadowed.reads
    again = cxx.compile(GXX, "a.cpp", *flags)
    assert (again.outcome, again.object_digest) == ("cached", shadowed.object_digest)
    path.unlink()
    with contextlib.suppress(OSError):
        path.parent.rmdir()
    back = cxx.compile(GXX, "a.cpp", *flags)
    assert (back.outcome, back.object_digest) == ("cached", without.object_digest)


def test_a_save_during_the_compile_fails_and_poisons_nothing(cxx):
    header, trigger = cxx.src / "include/value.h", cxx.write("trigger", "")
    edit = f'echo "#define VALUE 2" > "{header}"; rm "{trigger}"'
    saver = cxx.script("saver", f'"$@" || exit\nif [ -e "{trigger}" ]; then {edit}; fi')
    done = cxx.run([f"--via={saver}", *GXX], "a.cpp")
    assert done.returncode == 1 and "value.h changed during the compile" in done.stderr
    assert not cxx.object.exists()
    assert cxx.compile([f"--via={saver}", *GXX], "a.cpp").outcome == "compiled"
    assert cxx.object.read_bytes() == cxx.plain(GXX, "a.cpp")[1]


def test_a_save_between_the_compile_and_ccaches_hashing_is_no_hit(cxx):
    cxx.write("a.cpp", SOURCE)
    prefix = cxx.shim.with_name("buildkit-launcher")
    edit = f'echo "#define VALUE 2" > "{cxx.src}/include/value.h"\nexit '
    prefix.write_text(prefix.read_text().replace("\nexit ", "\n" + edit))
    stale = cxx.compile(GXX, "a.cpp")
    cxx.configure()
    fresh = cxx.compile(GXX, "a.cpp")
    assert cxx.counters()[0] == 1  # ccache did offer the stale object.
    assert fresh.outcome == "compiled" and fresh.object_digest != stale.object_digest
    assert cxx.compile(GXX, "a.cpp").outcome == "cached"


def test_a_replaced_wrapper_is_no_hit_even_with_its_size_and_mtime(cxx):
    digests = set()
    for level in "03":
        wrapper = cxx.script("c++", f'exec g++ "$@" -O{level}')
        os.utime(wrapper, (1e9, 1e9))
        made = cxx.compile([wrapper], "a.cpp")
        assert made.outcome == "compiled" and str(wrapper) in made.reads
        digests.add(made.object_digest)
    assert len(digests) == 2


def test_only_new_content_makes_a_tool_changed_during_the_compile(cxx):
    def wrapper(action):
        return [cxx.script("c++", f'case "$*" in *"-###"*) ;; *a.cpp) {action};; esac\nexec g++ "$@"')]

    assert cxx.compile(wrapper('ln "$0" "$0.link"'), "a.cpp").outcome == "compiled"
    assert "c++ changed during the compile" in cxx.run(wrapper('echo >> "$0"'), "a.cpp").stderr


@pytest.mark.slow
def test_replaced_device_bitcode_is_no_hit(work, hip_sdk):
    bitcode = shutil.copytree(hip_sdk / "amdgcn/bitcode", work.root / "bitcode")
    work.write("k.hip", "#include <runtime.h>\n__global__ void fill(int* out) { *out = 1; }\n")
    command = (work.hip(), "k.hip", f"--rocm-device-lib-path={bitcode}")
    assert [work.compile(*command).outcome for _ in range(2)] == ["compiled", "cached"]
    shutil.copy(bitcode / "oclc_finite_only_on.bc", bitcode / "oclc_finite_only_off.bc")
    assert work.compile(*command).outcome == "compiled"


def test_unsafe_ccache_settings_do_not_apply(cxx):
    cxx.write(
        cxx.root / "ccache/ccache.conf",
        "sloppiness = system_headers\nhard_link = true\ndirect_mode = false\n",
    )
    cxx.environment |= {"CCACHE_IGNOREOPTIONS": "-D*", "CCACHE_NODEPEND": "1", "CCACHE_COMPILER": "false"}
    cxx.write("a.cpp", "#include <system.h>\nint value() { return A + B; }\n")
    digests = set()
    for a, b in ((1, 10), (2, 10), (2, 20)):
        cxx.write(cxx.library / "system.h", f"#define A {a}\n")
        digests.add(cxx.compile(GXX, "a.cpp", f"-DB={b}").object_digest)
    assert len(digests) == 3 and cxx.compile(GXX, "a.cpp", "-DB=20").outcome == "cached"
    assert cxx.object.stat().st_nlink == 1


def test_recache_compiles_again(cxx):
    cxx.compile(GXX, "a.cpp")
    cxx.configure(recache=True)
    assert cxx.compile(GXX, "a.cpp").outcome == "compiled"


def test_remote_storage_is_shared_and_its_failure_reported(cxx):
    cxx.environment["CCACHE_SECONDARY_STORAGE"] = f"file:{cxx.root}/remote"
    cxx.compile(GXX, "a.cpp")
    cxx.environment["CCACHE_DIR"] = str(cxx.root / "a colleague's")
    assert cxx.compile(GXX, "a.cpp").outcome == "cached"
    with socket.socket() as deaf:  # Bound but not listening, so it refuses.
        deaf.bind(("127.0.0.1", 0))
        cxx.environment["CCACHE_SECONDARY_STORAGE"] = f"redis://127.0.0.1:{deaf.getsockname()[1]}"
        assert cxx.compile(GXX, "a.cpp", "-DNEW").remote_error


def test_a_broken_ccache_costs_only_the_cache(cxx):
    cxx.environment["CCACHE_MAXSIZE"] = "plenty"
    assert "ccache was not used" in cxx.compile(GXX, "a.cpp").notes[0]
    cxx.configure(ccache=str(cxx.root / "missing"))
    assert "ccache was not used" in cxx.compile(GXX, "a.cpp").notes[0]


def test_the_projects_launcher_runs_unless_it_is_ccache(cxx):
    launcher = cxx.script("launcher", f'echo "$1" >> "{cxx.log}"; shift; exec "$@"')
    cxx.compile([f"--via={launcher}", "--via=two words", *GXX], "a.cpp")
    assert cxx.log.read_text() == "two words\n"
    cxx.compile(GXX, "a.cpp")
    assert cxx.compile(["--via=/nowhere/ccache", *GXX], "a.cpp").outcome == "cached"


def test_a_response_file_is_an_input(cxx):
    options = cxx.write("options", "\ufeff-DEXTRA=1\r\n")
    assert str(options) in cxx.compile(GXX, "a.cpp", f"@{options}").reads
    cxx.write("options", "-DEXTRA=2\n")
    assert cxx.compile(GXX, "a.cpp", f"@{options}").outcome == "compiled"


def test_a_compiler_that_lists_no_jobs_is_never_cached(cxx):
    opaque = cxx.script("opaque", 'case "$*" in *"-###"*) exit 1;; esac\nexec g++ "$@"')
    for _ in range(2):
        made = cxx.compile([opaque], "a.cpp")
        assert made.outcome == "compiled" and "does not list its jobs" in made.notes[0]


@pytest.mark.parametrize(
    "listed", ["exit 1", "LIST | grep -v -e fcuda-is-device >&2; exit"], ids=["none", "the host's"]
)
def test_a_compiler_that_hides_its_device_passes_is_never_cached(work, listed):
    compiler, *flags = work.hip()
    listed = listed.replace("LIST", f'"{compiler}" "$@" 2>&1')
    opaque = work.script("opaque", f'case "$*" in *"-###"*) {listed};; esac\nexec "{compiler}" "$@"')
    work.write("k.hip", KERNEL)
    work.write("new.h", "#define VALUE 1\n")
    for _ in range(2):
        made = work.compile([opaque, *flags], "k.hip")
        assert (made.outcome, made.method) == ("compiled", "plain")
        assert "only a device pass reads" in made.incomplete and "in every rebuild" in made.notes[0]


def test_a_launcher_that_leaves_no_depfile_is_never_cached(cxx):
    careless = cxx.script("careless", '"$@" && rm out.o.d')
    for _ in range(2):
        made = cxx.compile([f"--via={careless}", *GXX], "a.cpp")
        assert made.outcome == "compiled" and "wrote no depfile" in made.incomplete


def test_other_commands_pass_through(work):
    assert subprocess.check_output([work.shim, "g++", "--version"]).startswith(b"g++")
    done = work.run(["/nowhere/g++"], "a.cpp")
    assert done.returncode == 1 and "/nowhere/g++" in done.stderr and "Traceback" not in done.stderr


def test_running_lists_live_compiles_only(cxx):
    slow = cxx.script("slow", f'touch "{cxx.log}"; sleep 60')
    shim = cxx.start([f"--via={slow}", *GXX], "a.cpp", start_new_session=True)
    try:
        wait_for(cxx.log.exists)
        [(path, started)] = receipt.running(cxx.shim.parent)
        assert path == str(cxx.object) and abs(time.time() - started) < 60
    finally:
        os.killpg(shim.pid, signal.SIGKILL)
        shim.wait()
    assert receipt.running(cxx.shim.parent) == []
    cxx.compile(GXX, "a.cpp")
    assert not list((cxx.shim.parent / "running").iterdir())


def test_shims_share_one_job_budget(cxx):
    cxx.configure(jobs=1)
    logged = cxx.script("logged", f'echo in >> "{cxx.log}"; sleep 0.3; "$@"; echo out >> "{cxx.log}"')
    shims = [
        subprocess.Popen(
            [cxx.shim, f"--via={logged}", "g++", "-I../src/include", "-o", f"{name}.o", "-c", "../src/a.cpp"],
            cwd=cxx.build,
            env=cxx.environment | {"CCACHE_DISABLE": "1"},
        )
        for name in "abc"
    ]
    assert [shim.wait() for shim in shims] == [0, 0, 0]
    assert cxx.log.read_text().split() == ["in", "out"] * 3


@pytest.mark.slow
def test_cmake_and_ninja_rebuild_for_a_device_header(work, hip_sdk):
    work.write("k.hip", KERNEL)
    header = work.write("new.h", "#define VALUE 1\n")
    work.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.26)\nproject(k HIP)\nadd_library(k OBJECT k.hip)\n",
    )
    work.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    variables = {
        "COMPILER": work.hip()[0],
        "COMPILER_LAUNCHER": work.shim,
        "COMPILER_ROCM_ROOT": hip_sdk,
        "COMPILER_FORCED": "ON",
        "PLATFORM": "amd",
        "ARCHITECTURES": "gfx90a",
        "FLAGS": " ".join([*work.clang[1:], "-nogpuinc", f"-I{work.library}"]),
    }

    def cmake(*arguments):
        subprocess.run(["cmake", *arguments], env=work.environment, check=True)
        return receipt.load(work.build / "CMakeFiles/k.dir/k.hip.o")

    cmake(
        "-GNinja", "-S", work.src, "-B", work.build, *(f"-DCMAKE_HIP_{k}={v}" for k, v in variables.items())
    )
    first = cmake("--build", work.build)
    assert cmake("--build", work.build) == first
    header.write_text("#define VALUE 2\n")
    assert cmake("--build", work.build).object_digest != first.object_digest
