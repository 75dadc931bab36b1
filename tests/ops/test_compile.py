"""`ops compile`, and `ops repro` for what does not compile."""

import shutil
import subprocess
from pathlib import Path

import pytest

from buildkit.measure.catalogue import Catalogue
from buildkit.ops import causes
from buildkit.ops.causes import Binding
from tests.workspace import contents


@pytest.fixture
def project(workspace):
    return workspace(project=Path(__file__).parent / "project")


def statuses(report):
    return {op["name"]: op["status"] for op in report["ops"]}


@pytest.mark.slow
def test_an_error_in_a_shared_header_is_named_once_and_ranked_first(project):
    project.edit("csrc/include/convert.h", "return x;", "return half_to_float(x);")
    project.edit("csrc/activation.cpp", "x * x;", "x * x")
    before = contents(project.installed)

    done = project.run("ops", "compile", "--html", "page.html", code=1)
    shown = done.stdout + done.stderr
    assert (shown.count("convert.h"), shown.count("half_to_float")) == (1, 1)
    assert "blocks 3 operators in 2 files: undeclared name (shared header)" in shown
    assert '<span class="badge red">_C::rms_norm</span>' in (project.checkout / "page.html").read_text()

    report = project.json("ops", "compile", code=1)
    assert report["targets"] == [{"name": "_C", "built": False}, {"name": "_extra", "built": True}]
    assert statuses(report) == {
        "_C::paged_attention_v1": "shared header",
        "_C::rms_norm": "shared header",
        "_C::fused_add_rms_norm": "shared header",
        "_C::silu_and_mul": "own error",
        "_C_cache_ops::swap_blocks": "compiled",
        "_C::gelu_new": "compiled",
        "_C::awq_gemm": "no code",
        "_extra::top_k": "compiled",
    }
    header, own = report["causes"]
    assert header["places"] == ["csrc/include/convert.h:2"]
    assert header["included_via"] == ["csrc/attention.cpp:1", "csrc/include/reduce.h:2"]
    assert (own["kind"], own["places"]) == ("syntax error", ["csrc/activation.cpp:2"])

    project.write("plan.toml", "[operators]")
    refusal = project.json("ops", "accept", "plan.toml", "--gate", "G2", code=1)
    assert "_C::silu_and_mul does not compile: csrc/activation.cpp:2" in "".join(
        refusal["gates"][1]["failures"]
    )

    project.git("checkout", "csrc")
    assert set(statuses(project.json("ops", "compile")).values()) == {"compiled", "no code"}
    assert contents(project.installed) == before

    # It compiles, but the service does not have it. A pattern, unlike a name, does not require it.
    project.write("plan.toml", '[operators]\ncore = ["_C::rms_nor?"]')
    sizes = ["--size=tokens=8", "--size=length=8", "--size=matrix=8"]
    refusal = project.json("ops", "accept", "plan.toml", "--gate", "G2", *sizes, code=1)
    assert "_C::rms_norm is red: missing" in "".join(refusal["gates"][1]["failures"])


def test_a_failed_link_blocks_the_whole_target(project):
    project.append("CMakeLists.txt", "target_link_libraries(_extra PRIVATE vendorblas)")
    report = project.json("ops", "compile", "_extra", code=1)
    assert statuses(report) == {"_extra::top_k": "link"}
    assert "-lvendorblas" in report["causes"][0]["message"]


def test_a_compile_failure_is_reproduced_without_the_project(project, tmp_path):
    project.edit("csrc/include/convert.h", "return x;", "return half_to_float(x);")
    project.run("ops", "compile", code=1)
    report = project.json("ops", "repro", "_C::rms_norm", "-o", tmp_path / "out")
    assert report["kind"] == "compile"
    assert sorted(contents(tmp_path / "out")) == ["command.txt", "errors.txt", "norm.cpp.ii", "repro.sh"]
    assert "compiles" in project.run("ops", "repro", "csrc/cache.cpp", code=2).stderr
    shutil.rmtree(project.checkout)
    shutil.rmtree(project.work)
    done = subprocess.run([tmp_path / "out/repro.sh"], capture_output=True, text=True)
    assert (done.returncode, "half_to_float" in done.stderr) == (1, True)


@pytest.mark.slow
def test_hip_errors_name_the_users_files_and_survive_preprocessing(hip, tmp_path):
    hip.append("csrc/tuning.h", "#ifdef __HIP_DEVICE_COMPILE__\nconstexpr int lanes = wave_size;\n#endif")
    line = len((hip.checkout / "csrc/tuning.h").read_text().splitlines()) - 1
    (cause,) = hip.json("ops", "compile", "_rocm_C", code=1)["causes"]
    assert (cause["scope"], cause["places"]) == ("shared header", [f"csrc/tuning.h:{line}"])
    done = hip.run("ops", "repro", cause["files"][0], "-o", tmp_path / "out")
    assert "warning" not in done.stderr
    assert "wave_size" in subprocess.run([tmp_path / "out/repro.sh"], capture_output=True, text=True).stderr


MACRO = "{0}:3:1: error: expected ';'\nwarp.h:9:2: note: expanded from macro 'SHUFFLE'"


@pytest.mark.parametrize(
    ("output", "kind", "scope", "count"),
    [
        ("{0}:1:10: fatal error: 'hipcub/hipcub.hpp' file not found", "missing header", "missing header", 1),
        ("{0}:4:2: error: use of undeclared identifier '__syncwarp'", "undeclared name", "own error", 1),
        ("{0}:4:2: error: expected expression", "syntax error", "own error", 2),
        ('{0}:4: error: identifier "foo" is undefined', "undeclared name", "own error", 1),
        (MACRO, "syntax error", "shared header", 1),
        ("/opt/dtk/include/hip.h:7:1: error: redefinition of 'half'", "redefinition", "toolchain", 1),
        ("clang++: error: invalid target ID 'gfx936'", "unsupported arch", "toolchain", 1),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_30'", "unsupported arch", "toolchain", 1),
        ("clang++: error: unable to execute command: Killed", "out of memory", "toolchain", 1),
        ("error: local memory (80000) exceeds limit (65536) in '{0}'", "resource limit", "own error", 2),
        ("<inline asm>:1:2: error: invalid instruction", "unsupported instruction", "own error", 1),
        ("", "other", "toolchain", 1),
    ],
)
def test_two_files_that_fail_alike(output, kind, scope, count):
    steps = [
        causes.BuildStep("_C", file, False, causes.errors(output.format(file).splitlines(), Path.cwd()))
        for file in ("a.cu", "b.cu")
    ]
    report = causes.analyse([], steps, {"_C": [Binding("_C::a", ["a.cu"], ["a.cu"])]}, Catalogue())
    assert [(cause.kind, cause.scope) for cause in report.causes] == [(kind, scope)] * count
    assert report.causes[0].blocks == ["_C::a"]
