"""A header with the libraries' templates instantiated is used only by a source that cannot change them."""

import re
import subprocess

import pytest

from buildkit.compile import receipt
from buildkit.compile.methods.clang.instantiated import bitstream, making
from tests.compile import later_code
from tests.compile.checks import assert_as_plain, assert_same_code, jobs_of
from tests.compile.generated import programs
from tests.compile.generated.runner import NO_VERDICT, Runner

REFUSED = "instantiates the libraries' templates in every compile"
UNCHECKED = [
    NO_VERDICT,
    (making.friends, "defined_by_instantiating", lambda _: None),
    (making, "OWN_INITIALISER", re.compile(b"never")),
]


def compiled(runner, case, patches=()):
    """How the object differs from the bare compiler's, and its notes."""
    library, source = case.texts(5)
    files = {
        "../library/library.h": programs.RUNTIME + library,
        "src/main.cpp": f"#include <library.h>\n{source}",
    }
    found = runner.check(files, [runner.clang[0], "-std=gnu++17", "-O2"], "main.cpp", ["kernels"], patches)
    assert not runner.methods["refused by both"]
    return found, [] if found else receipt.load(runner.build / "ours.o").notes


@pytest.mark.long
@pytest.mark.every_clang
def test_code_within_reach_of_a_library_s_template_gets_the_plain_header(tmp_path, clang):
    runner = Runner(tmp_path, clang)
    results = {name: compiled(runner, case) for name, case in later_code.WITHIN_REACH.items()}
    assert {name: each for name, each in results.items() if each[0] or REFUSED not in "".join(each[1])} == {}


@pytest.mark.long
def test_without_the_checks_each_of_those_comes_out_wrong(tmp_path, clang):
    runner = Runner(tmp_path, clang)
    assert [
        name for name, case in later_code.WITHIN_REACH.items() if not compiled(runner, case, UNCHECKED)[0]
    ] == []


@pytest.mark.every_clang
def test_other_code_gets_the_templates_instantiated(tmp_path, clang):
    runner = Runner(tmp_path, clang)
    results = {name: compiled(runner, case) for name, case in later_code.OUT_OF_REACH.items()}
    assert results == dict.fromkeys(results, ([], []))
    assert list(runner.cache.glob("headers/*.names"))


@pytest.fixture
def project(work):
    library, source = later_code.OUT_OF_REACH["new names"].texts(5)
    work.write(work.library / "library.h", programs.RUNTIME + library)
    work.write("k.hip", f"#include <large.h>\n#include <library.h>\n{source}")
    work.configure("kernels", ccache=False)
    return work


def edit(work, old, new):
    path = work.src / "k.hip"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_large_opening_is_precompiled_after_the_build_and_an_overload_is_still_noticed(project):
    assert project.compile(project.hip(), "k.hip").method == "kernels"
    assert not project.entries("headers")
    project.work_ahead()
    made = project.entries("headers")
    assert len(project.entries("headers", "*.names")) == 2

    edit(project, "+ 5", "+ 6")
    assert project.compile(project.hip(), "k.hip").notes == []
    assert project.entries("headers") == made
    assert_same_code(project, project.hip(), "k.hip")

    edit(project, "struct Late {};", later_code.BETTER.replace("VALUE", "9"))
    (note,) = project.compile(project.hip(), "k.hip").notes
    assert REFUSED in note and "choose" in note
    assert_same_code(project, project.hip(), "k.hip")

    edit(project, "BOTH inline int choose", "namespace mine { BOTH inline int choose")
    edit(project, "return 9; }", "return 9; } }")
    assert project.compile(project.hip(), "k.hip").notes == []
    assert_same_code(project, project.hip(), "k.hip")


def test_a_compiler_whose_declarations_cannot_be_read_still_gets_exact(project):
    compiler, *flags = project.hip()
    fork = project.script(
        "clang-fork",
        f"""case "$*" in
        *"-###"*) "{compiler}" "$@" 2>&1 | sed "s|^ [^ ]* .-cc1. | \\"$0\\" \\"-cc1\\" |" >&2;;
        *-ast-dump*) "{compiler}" "$@" | sed s/FunctionTemplateDecl/UnheardOfDecl/;;
        *) exec "{compiler}" "$@";;
        esac""",
    )
    (note,) = assert_as_plain(project, "exact", [fork, *flags], "k.hip").notes
    assert "self-test" in note and REFUSED in note
    assert project.entries("headers", "*.gch") and not project.entries("headers", "*.names")


def test_the_third_compile_without_a_header_makes_it(project):
    counts = []
    for value in (6, 7, 8):
        edit(project, f"+ {value - 1}", f"+ {value}")
        project.compile(project.hip(), "k.hip")
        counts.append(len(project.entries("headers", "*.gch")))
    assert counts == [0, 0, 2]


def test_an_error_reads_as_a_plain_compile_s_and_costs_no_header(project):
    project.compile(project.hip(), "k.hip")
    project.work_ahead()
    made = project.entries("headers")
    edit(project, "struct Late {};", "int late = missing;")
    done = project.run(project.hip(), "k.hip")
    expected = project.plain(project.hip(), "k.hip")[0].stderr
    assert done.returncode == 1 and done.stderr.splitlines()[:3] == expected.splitlines()[:3]
    assert project.entries("headers") == made


def test_a_header_that_comes_to_shadow_another_is_checked_too(project):
    project.write("include/late.h", "")
    project.write("first/other.h", "")
    edit(project, "struct Late {};", "struct Late {};\n#include <late.h>")
    project.compile(project.hip(), "k.hip")
    project.work_ahead()
    project.write("first/late.h", later_code.BETTER.replace("VALUE", "9"))
    (note,) = project.compile(project.hip(), "k.hip").notes
    assert REFUSED in note
    assert_same_code(project, project.hip(), "k.hip")


@pytest.mark.either_clang
def test_a_warning_in_a_library_s_template_reads_as_a_plain_compile_s(project):
    project.write(
        project.root / "shared/noisy.h", "template <class T> int noisy(T t) { t == 1; return 0; }\n"
    )
    edit(project, "#include <library.h>", "#include <noisy.h>\n#include <library.h>")
    edit(project, "struct Late {};", "int late = noisy(1);")
    command = project.hip(), "k.hip", f"-I{project.root}/shared"
    project.compile(*command)
    project.work_ahead()
    edit(project, "+ 5", "+ 6")
    assert project.compile(*command).notes == [] and project.entries("headers", "*.names")
    assert "noisy.h:1" in project.stderr and project.stderr == project.plain(*command)[0].stderr


def test_only_an_edit_that_may_declare_something_is_checked(project):
    project.compile(project.hip(), "k.hip")
    project.work_ahead()
    counts = []
    for old, new in [
        ("on_host() { return", "on_host() {\n  return 2 *"),
        ("struct Late {};", "struct Later {};"),
    ]:
        edit(project, old, new)
        counts.append(sum("-ast-dump" in job for job in jobs_of(project, project.hip(), "k.hip")))
        assert_same_code(project, project.hip(), "k.hip")
    assert counts == [0, 2]


@pytest.mark.every_clang
def test_a_host_call_that_a_kernel_reaches_through_a_library_s_template_is_an_error(project):
    project.write(project.library / "apply.h", "template <class F> BOTH int apply(F f) { return f(); }\n")
    edit(project, "#include <library.h>", "#include <library.h>\n#include <apply.h>")
    late = "int elsewhere();\nstruct Call { BOTH int operator()() { return 0; } };\n"
    edit(project, "struct Late {};", late + "__global__ void calls(int* x) { *x = apply(Call()); }")
    project.compile(project.hip(), "k.hip")
    project.work_ahead()
    edit(project, "operator()() { return 0;", "operator()() { return elsewhere();")
    done = project.run(project.hip(), "k.hip")
    assert project.entries("headers", "*.names") and "reference to __host__ function" in done.stderr
    assert done.stderr == project.plain(project.hip(), "k.hip")[0].stderr


@pytest.mark.every_clang
def test_clang_loads_no_function_of_a_hidden_list(tmp_path, clang):
    (tmp_path / "many.h").write_text("".join(f"inline void f{number}() {{}}\n" for number in range(500)))
    front_end = [clang[0], "-cc1", "-x", "hip"]
    subprocess.run([*front_end, "-emit-pch", "many.h", "-o", "many.pch"], cwd=tmp_path, check=True)

    def loaded():
        command = [*front_end, "-include-pch", "many.pch", "-dump-deserialized-decls", "/dev/null"]
        done = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
        return done.stdout.count("Function")

    bitstream.hide(str(tmp_path / "many.pch"), b"NO_SUCH_RECORD")
    assert loaded() >= 500
    bitstream.hide(str(tmp_path / "many.pch"), making.TO_CHECK_AT_THE_END)
    assert loaded() < 50
