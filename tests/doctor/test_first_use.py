"""`doctor`, editors and the build's page."""

import html.parser
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from buildkit.project import advice

GEMM = "csrc/rocm/gemm.cu"


def findings(report, status):
    return {check["message"]: check["fix"] for check in report["checks"] if check["status"] == status}


def test_doctor_compiles_a_kernel_and_gives_each_finding_its_fix(hip):
    healthy = hip.json("doctor")
    names = {check["name"] for check in healthy["checks"]}
    assert {
        "sdk",
        "compiler",
        "devices",
        "torch",
        "cmake",
        "ninja",
        "ccache",
        "disks",
        "memory",
        "git",
        "leftovers",
    } <= names
    assert any("compiles a kernel for gfx90a" in message for message in findings(healthy, "ok"))
    assert not (hip.checkout / ".buildkit").exists()

    hip.configure(arch="gfx936", cmake={"CMAKE_CXX_FLAGS": "-D_GLIBCXX_USE_CXX11_ABI=0"})
    shutil.copytree(hip.installed, hip.root / "elsewhere/tiny")
    (hip.site / "zz.pth").write_text(str(hip.root / "elsewhere"))
    (hip.site / "~iny").mkdir()
    hip.library().write_text("not a library")
    shutil.rmtree(hip.checkout / ".git")
    sick = hip.json("doctor", code=1)
    found = findings(sick, "error") | findings(sick, "warning")
    assert all(found.values())
    for words in (
        "invalid target ID",
        "other C++ ABI",
        "another copy",
        "~iny",
        "does not load",
        "not a git repository",
    ):
        assert any(words in message for message in found), words


@pytest.mark.slow
def test_doctor_goes_on_without_an_sdk(hip):
    hip.configure(sdk_root="/nowhere")
    screen = hip.run("doctor", code=1).stdout
    assert "/nowhere" in screen and "fix: " in screen and "ccache" in screen


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("_C.abi3.so: undefined symbol: _ZN3c104impl3cow23materialize_cow_storageE", "another torch"),
        ("_C.abi3.so: undefined symbol: _Z7missingi", "was not compiled"),
        ("AttributeError: '_OpNamespace' '_rocm_C' object has no attribute 'LLMM1'", "swallowed"),
        ("clang++: error: unable to execute command: Killed", "memory"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "memory"),
        ("fatal: unable to access 'x': Could not resolve host", "TRITON_KERNELS_SRC_DIR"),
        ("Compatibility with CMake < 3.5 has been\n  removed from CMake.", "CMAKE_POLICY_VERSION_MINIMUM"),
        ("error: cannot find ROCm device library; provide its path", "bitcode"),
        ("CMAKE_HIP_COMPILER is set to the hipcc wrapper:", "clang++"),
        ("fatal: detected dubious ownership in repository", "safe.directory"),
    ],
)
def test_known_failures_are_explained(output, words):
    assert words in advice.explain(output)


def test_rebuild_and_doctor_explain_real_failures(cpu):
    cpu.edit("CMakeLists.txt", "VERSION 3.26", "VERSION 2.8")
    failed = cpu.rebuild(code=1)
    assert "CMAKE_POLICY_VERSION_MINIMUM" in failed["error"]["hint"]
    assert cpu.json("doctor", "--explain", failed["log"], code=1)["error"]["hint"] == failed["error"]["hint"]
    cpu.git("checkout", ".")
    cpu.wrap_compiler("kill -9 $$")
    assert "lack of memory" in cpu.rebuild(code=1)["error"]["hint"]


def check_that_clangd_understands_the_cu_file(hip):
    entries = json.loads((hip.checkout / ".buildkit/compile_commands.json").read_text())
    assert {str(hip.checkout / GEMM), str(hip.checkout / "csrc/cpu/norm.cpp")} <= {
        entry["file"] for entry in entries
    }

    def check():
        command = [
            "clangd-19",
            "--compile-commands-dir=.buildkit",
            f"--check={GEMM}",
            "--check-locations=false",
        ]
        return subprocess.run(command, cwd=hip.checkout, capture_output=True, text=True).stderr

    assert "0 errors" in check()
    hip.edit("csrc/tuning.h", "MARK(10)", "typo")
    assert "undeclared identifier 'typo'" in check()
    hip.git("checkout", ".")


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_clangd_and_the_page_show_the_build_and_users_text_stays_text(hip):
    hip.rebuild()
    check_that_clangd_understands_the_cu_file(hip)
    hip.edit(GEMM, "MARK(1);", "MARK(101);  // </pre><script>alert(1)</script>")
    hip.write("tiny/<img src=x>.py", "")
    sha256 = hip.rebuild()["sha256"]
    page = Page(Path(hip.json("show", "2", "--html")["html"]).read_text())
    assert not page.tags & {"script", "img", "link"}
    for words in (
        "</pre><script>alert(1)</script>",
        "<img src=x>.py",
        sha256,
        "gemm_kernel",
        "7  results",
        f"compile {GEMM}",
    ):
        assert words in page.text
    assert "bias_kernel" not in page.text.partition("Patch")[0]
