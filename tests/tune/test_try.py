"""`try` as a user runs it: what a draft shows, what a command imports, and all that stays as it was."""

import json
import os
import signal

import psutil
import pytest

from buildkit.shim.cache import KINDS
from tests.rebuild.test_watch import watching
from tests.workspace import contents, marks_in, wait_for

GEMM, NORM, TUNING = "csrc/rocm/gemm.cu", "csrc/cpu/norm.cpp", "csrc/tuning.h"
COPY_LIBRARY = "import shutil, sys, tiny.{0} as library; shutil.copy(library.__file__, sys.argv[1])"


@pytest.fixture
def heavy(workspace, hip_sdk):
    """With default settings, and headers that are worth precompiling."""
    made = workspace(sdk=hip_sdk, accelerate=None)
    made.make_headers_heavy()
    return made


def drafted_marks(w, *options):
    w.run("try", *options, "--", w.python, "-c", COPY_LIBRARY.format(w.target), w.root / "drafted.so")
    return marks_in(w.root / "drafted.so")


def methods(w):
    compiles = w.json("show", w.json("status")["build"])["targets"][w.target]["compiles"]
    return {unit["source"]: unit["method"] for unit in compiles}


def processes_in(folder):
    found = psutil.process_iter(["cmdline"])
    return [each for each in found if str(folder) in " ".join(each.info["cmdline"] or ())]


def test_a_draft_is_shown_and_never_becomes_a_build(heavy):
    w = heavy
    w.rebuild()
    assert not processes_in(w.root)
    for _ in range(2):  # The second answer comes from the stamp.
        idle = w.json("try")
        assert (idle["up_to_date"], idle["against"]) == (True, 1) and "nothing to try" in idle["stderr"]
        w.rebuild()
    before = contents(w.site), contents(w.checkout / ".buildkit/builds")

    w.edit(GEMM, "MARK(1)", "MARK(101)")
    report = w.json("try")
    assert report["targets"][w.target] == {"compiled": [GEMM], "cached": [], "shortcuts": [GEMM]}
    assert [each["name"] for each in report["kernels"]] == ["gemm_kernel(int volatile*)"]
    assert "1 of 3 changed: gemm_kernel" in report["stderr"] and "there is no recording" in report["stderr"]
    assert (report["draft"], report["replay"]) == (True, None)
    assert (contents(w.site), contents(w.checkout / ".buildkit/builds")) == before
    assert not processes_in(w.root) and not list(w.work.glob("*/*/drafts/*/*"))
    assert w.json("status", code=1)["build"] == 1

    assert w.json("rebuild", "--dry-run")["targets"][w.target]["compile"] == [GEMM]
    built = w.rebuild()
    assert (built["compiled"], built["linked"], methods(w)[GEMM]) == ([GEMM], True, "kernels")
    assert [each["name"] for each in w.json("try", "--against=1")["kernels"]] == [
        "gemm_kernel(int volatile*)"
    ]


@pytest.mark.slow
def test_a_draft_is_never_stale_and_a_compile_error_is_shown_once(heavy):
    w = heavy
    assert drafted_marks(w) == {1, 2, 10, 20, 30, 40}
    for path, old, new in [
        (TUNING, 10, 110),
        ("csrc/device_only.h", 20, 120),
        (w.outside / "sdk.h", 40, 140),
    ]:
        w.edit(path, f"MARK({old})", f"MARK({new})")
        os.utime(w.checkout / path, (1e9, 1e9))
        assert {old, new} & drafted_marks(w) == {new}
    w.write("csrc/sdk.h", (w.outside / "sdk.h").read_text().replace("MARK(140)", "MARK(141)"))
    assert {140, 141} & drafted_marks(w) == {141}
    assert {110, 111} & drafted_marks(w, "--set", "TILE=MARK(111)") == {111}
    assert w.json("history")["builds"] == [] and not w.library().exists()

    w.edit(GEMM, "out[2] = TILE;", "out[2] = typo;")
    done = w.run("try", "--", "touch", w.root / "ran", code=1)
    assert done.stderr.count("undeclared identifier 'typo'") == 1 and not (w.root / "ran").exists()


SEEN = """
import json, os, subprocess, sys, tiny.ops, tiny.layers.linear as linear
child = subprocess.check_output([sys.executable, "-c", "import tiny.ops; print(tiny.ops.VALUE)"], cwd="/")
config = open(os.path.join(os.path.dirname(os.path.realpath(linear.__file__)), "config.json")).read()
print(json.dumps([tiny.ops.VALUE, int(child), config, sorted(os.listdir(tiny.__path__[0]))]))
sys.exit(7)
"""


@pytest.mark.parametrize("is_editable", [False, True])
def test_a_command_and_its_children_import_the_checkout_s_files(cpu, is_editable):
    if is_editable:
        cpu.make_editable()
    cpu.write("tiny/ops.py", "VALUE = 2\n")
    cpu.write("tiny/added.py", "")
    cpu.rebuild()
    cpu.git("checkout", "tiny/ops.py")
    (cpu.checkout / "tiny/added.py").rename(cpu.checkout / "tiny/renamed.py")
    cpu.write("tiny/layers/config.json", "tuned")
    cpu.edit(NORM, "MARK(3)", "MARK(103)")
    before = contents(cpu.site, times=True), contents(cpu.installed, times=True)
    done = cpu.run("try", "--", cpu.python, "-c", SEEN, code=7)
    *seen, names = json.loads(done.stdout)
    assert seen == [1, 1, "tuned"] and {"added.py", "renamed.py"} & set(names) == {"renamed.py"}
    assert {3, 103} & drafted_marks(cpu) == {103} and "\nwarning " not in done.stderr
    assert (contents(cpu.site, times=True), contents(cpu.installed, times=True)) == before


def test_a_command_may_run_another_copy_but_holds_no_lock_and_leaves_nothing_behind(cpu):
    cpu.rebuild()
    cpu.edit(NORM, "MARK(3)", "MARK(103)")
    isolated = cpu.run("try", "--", cpu.python, "-I", "-c", "import tiny._C")
    assert "imported nothing of the draft" in isolated.stderr
    by_path = f"import ctypes, tiny; ctypes.CDLL({str(cpu.library())!r}); print('said')"
    done = cpu.run("try", "--json", "--", cpu.python, "-c", by_path)
    assert json.loads(done.stdout)["other_copies"] == [str(cpu.library())] and "said\n" in done.stderr
    assert "another copy" in done.stderr

    (cpu.root / "hold").touch()
    load = f"'{cpu.python}' -c '{COPY_LIBRARY.format('_C')}' '{cpu.root}/drafted.so'"
    script = f"sh -c 'sleep 600; : {cpu.root}' & {cpu.hold}; {load}; kill -TERM $$"
    with cpu.start("try", "--", "sh", "-c", script) as trying:
        wait_for((cpu.root / "held").exists)
        cpu.edit(NORM, "MARK(103)", "MARK(104)")
        assert "waiting" not in cpu.rebuild()["stderr"]
        (cpu.root / "hold").unlink()
        assert trying.wait(60) == 128 + signal.SIGTERM
    assert {103, 104} & marks_in(cpu.root / "drafted.so") == {103} and not processes_in(cpu.root)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--"], "give a command"),
        (["--calls=x", "--", "true"], "not for a command"),
        (["--against=9"], "there is no build 9"),
        (["--calls=x"], "no build is pinned"),
        (["--", "no-such-program"], "cannot run no-such-program"),
    ],
)
def test_what_cannot_be_tried(cpu, arguments, words):
    assert words in cpu.run("try", *arguments, code=2).stderr


@pytest.mark.slow
def test_watch_drafts_each_save_and_makes_headers_while_it_waits(heavy, accelerator_cache):
    w = heavy
    # Only its headers are its own.
    (w.work / "cache").unlink()
    (w.work / "cache").mkdir()
    for kind in set(KINDS) - {"headers"}:
        (accelerator_cache / kind).mkdir(exist_ok=True)
        (w.work / "cache" / kind).symlink_to(accelerator_cache / kind)
    w.rebuild()
    with watching(w, words=("try", "--watch")) as watch:
        assert watch.next()["up_to_date"]
        wait_for(lambda: watch.has_said("the headers for drafts are ready"))
        headers = set(w.work.glob("cache/headers/*.gch"))
        w.append("README.md", "No build reads this.")
        w.write(TUNING, "#define TILE MARK(110)\n")
        assert watch.next()["targets"][w.target]["shortcuts"] == [GEMM]
        assert headers and set(w.work.glob("cache/headers/*.gch")) == headers
        w.write(TUNING, "#define TILE typo\n")
        assert watch.next()["error"]["kind"] == "compile"
        w.write(TUNING, "#define TILE MARK(110)\n")
        assert len(watch.next()["kernels"]) == 1
        assert w.rebuild()["build"] == 2
    assert not processes_in(w.root)


def test_watch_starts_its_command_again_for_a_save(cpu):
    code = f"import tiny.ops, time; open('{cpu.root}/ran', 'a').write(str(tiny.ops.VALUE)); time.sleep(600)"
    with watching(cpu, "--", cpu.python, "-c", code, words=("try", "--watch")) as watch:
        wait_for(lambda: (cpu.root / "ran").exists() and (cpu.root / "ran").read_text() == "1")
        cpu.write("tiny/ops.py", "VALUE = 2\n")
        wait_for(lambda: (cpu.root / "ran").read_text() == "12")
        assert watch.next()["exit_code"] == 130


@pytest.mark.slow
def test_what_a_generator_needs_takes_no_shortcut(heavy):
    """A build would keep the header that a drafted program wrote."""
    w = heavy
    w.write(
        "csrc/writer.cu",
        '#include <sdk.h>\nextern "C" int puts(const char*);\nint main() { puts("#define WRITTEN 1"); }\n',
    )
    w.cmake("""
        add_executable(writer csrc/writer.cu)
        set_source_files_properties(csrc/writer.cu PROPERTIES LANGUAGE HIP)
        set_target_properties(writer PROPERTIES HIP_ARCHITECTURES gfx90a LINKER_LANGUAGE CXX)
        add_custom_command(OUTPUT written.h COMMAND writer > written.h)
        target_sources(_rocm_C PRIVATE written.h)
        """)
    drafted = w.json("try")["targets"][w.target]
    assert "csrc/writer.cu" in drafted["compiled"] and "csrc/writer.cu" not in drafted["shortcuts"]
    assert GEMM in drafted["shortcuts"]
