"""What a setup.py reads decides when it runs again, and what it does stays in the work dir."""

import pytest

from tests.shapes.project import Project
from tests.shapes.scripts import Generated
from tests.shapes.shapes import BOTH, BUILD_EXT, EXTENSION, KERNEL, OWN, Shape, module, setup
from tests.workspace import contents


def with_extra(expression, before=""):
    """Adds the expression's value to the kernel's."""
    extension = f"Extension('toy._C', {BOTH}, define_macros=[('EXTRA', str({expression}))])"
    return {
        "setup.py": setup(
            f"packages=['toy'], ext_modules=[{extension}]", f"import glob, os, subprocess\n{before}"
        ),
        "csrc/kernel.c": KERNEL.replace("+ TILE", "+ TILE + EXTRA"),
    }


@pytest.mark.slow
def test_it_runs_again_for_whatever_it_asked_about_and_for_nothing_else(project, in_memory):
    asks = [
        "int(os.environ.get('TOY_EXTRA', 0))",
        "int(os.environ.copy().get('TOY_COPIED', 0))",
        "os.path.exists('flags/fast')",
        f"os.path.exists('{in_memory}/sdk/include/new.h')",
        f"int(open('{in_memory}/version').read())",
        "len(glob.glob('tables/**/*.txt', recursive=True))",
        "int(open('size').read())",
        "int(os.getenv('NUM_COLOR_CHANNELS', 0))",
        "optional",
    ]
    optional = "try:\n    from toy_option import optional\nexcept ImportError:\n    optional = 0"
    p = project(changed=with_extra(" + ".join(asks), optional) | {"size": "0"})
    p.write(in_memory / "version", "0")
    p.rebuild()
    changes = [
        lambda: p.env.update(TOY_EXTRA="1"),
        lambda: p.env.update(TOY_COPIED="1"),
        lambda: p.write("flags/fast", ""),
        lambda: p.write(in_memory / "sdk/include/new.h", ""),
        lambda: p.write(in_memory / "version", "1"),
        lambda: p.write("tables/deep/a.txt", ""),
        lambda: p.write("size", "1"),
        lambda: p.env.update(NUM_COLOR_CHANNELS="1"),
        lambda: (p.site / "toy_option.py").write_text("optional = 1"),
    ]
    for count, change in enumerate(changes, 1):
        change()
        p.rebuild()
        assert p.value() == 102 + count, asks[count - 1]

    p.env |= {"UNRELATED": "1", "SHLVL": "7"}
    p.write("tables/deep/a.txt", "only its name counts")
    assert "up to date" in p.run("rebuild").stderr


def test_a_variable_that_shells_set_counts_if_the_script_asks_for_it(tmp_path, accelerator_cache):
    generated = Generated(20)
    assert "LINES" in generated.files["setup.py"]
    p = Project(tmp_path, Shape(generated.files))
    p.share_cache(accelerator_cache)
    p.pips_files(install=True)
    p.rebuild()
    assert p.rebuild(LINES="5")["build"] == 2


@pytest.mark.slow
def test_dry_run_audit_and_the_editor_work_and_extensions_come_and_go(project):
    p = project()
    p.rebuild()
    p.edit("csrc/tile.h", "2", "4")
    before = contents(p.site)
    plan = p.rebuild("--dry-run")["targets"]["_C"]
    assert (plan["configure"], plan["compile"]) == (False, ["csrc/kernel.c"]) and contents(p.site) == before
    p.rebuild()
    assert "_C: same" in p.run("audit").stderr
    assert f"{p.checkout}/csrc/kernel.c" in (p.checkout / ".buildkit/compile_commands.json").read_text()

    more = EXTENSION.replace(
        ")]", "), Extension('toy.more', ['more.c', 'csrc/kernel.c'], define_macros=[('MORE', '1')])]"
    )
    p.write("more.c", module("more"))
    p.write("setup.py", setup(more))
    p.write("csrc/tile.h", "#ifdef MORE\n#define TILE 9\n#else\n#define TILE 2\n#endif\n")
    assert set(p.rebuild()["targets"]) == {"_C", "more"}
    assert p.service("from toy import _C, more; print(_C.value(), more.value())") == "102 109"
    p.git("checkout", ".")
    assert set(p.rebuild()["targets"]) == {"_C"} and len(p.libraries()) == 1


@pytest.mark.slow
def test_it_changes_neither_the_checkout_nor_the_users_git_config(project):
    before = """import os, subprocess
subprocess.check_call(['git', 'config', '--global', '--add', 'safe.directory', '*'])
assert os.path.isdir('.git')
subprocess.check_call(['git', 'submodule', 'update', '--init'])
commit = subprocess.check_output(['git', 'rev-parse', 'HEAD'], text=True).strip()
open(os.environ['PWD'] + '/toy/version.py', 'w').write(f'COMMIT = {commit!r}')"""
    p = project(changed={"setup.py": setup(EXTENSION, before), "toy/version.py": "COMMIT = None"})
    for _ in range(2):
        p.commit()
        sources = p.sources()
        p.rebuild(PWD=str(p.checkout))
        assert p.service("import toy.version as v; print(v.COMMIT)") == p.git("rev-parse", "HEAD").strip()
        assert p.sources() == sources and not (p.root / ".gitconfig").exists()


@pytest.mark.slow
def test_a_script_that_needs_its_outputs_is_run_in_full(project, tmp_path):
    loading = "__import__('ctypes').CDLL(out)"
    own = f"""{BUILD_EXT}
class Own(build_ext):
    def build_extension(self, ext):
        super().build_extension(ext)
        out = self.get_ext_fullpath(ext.name)
        {loading}"""
    outside = {"../sdk.h": "#define TILE 2\n", "csrc/tile.h": f'#include "{tmp_path}/sdk.h"\n'}
    p = project(changed={"setup.py": setup(f"{EXTENSION}, {OWN}", own)} | outside)
    assert "setup.py uses _C." in p.rebuild()["stderr"]
    p.edit("csrc/kernel.c", "1 * 100", "3 * 100")
    p.rebuild()
    assert p.value() == 302
    p.edit("setup.py", loading, "open(out, 'rb').read(4)")
    assert "setup.py uses _C." in p.rebuild()["stderr"]
    p.edit("../sdk.h", "2", "4")
    p.rebuild()
    assert p.value() == 304 and "up to date" in p.run("rebuild").stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "build, followed",
    [
        ("make -s -C side && rm side/*.o", False),
        ("cmake -S side -B side/b -DCMAKE_ARCHIVE_OUTPUT_DIRECTORY=..; cmake --build side/b", True),
    ],
    ids=["make", "cmake"],
)
def test_a_library_that_is_built_on_the_side_follows_a_header_outside(project, tmp_path, build, followed):
    extension = f"Extension('toy._C', {BOTH}, extra_objects=['side/libside.a'])"
    side = {
        "setup.py": setup(
            f"packages=['toy'], ext_modules=[{extension}]",
            f"import os; list(map(os.system, {build.split('; ')}))",
        ),
        "csrc/tile.h": "int side(void);\n#define TILE side()\n",
        "side/side.c": f'#include "{tmp_path}/sdk.h"\nint side(void) {{ return SIDE; }}\n',
        "side/Makefile": "libside.a: side.o\n\tar rc $@ $^\n",
        "side/CMakeLists.txt": "cmake_minimum_required(VERSION 3.20)\nproject(side C)\nadd_library(side side.c)\n",
        "../sdk.h": "#define SIDE 2\n",
    }
    p = project(changed=side)
    assert ("in every rebuild" in p.rebuild()["stderr"]) != followed
    p.edit("../sdk.h", "2", "4")
    p.rebuild()
    assert p.value() == 104 and ("up to date" in p.run("rebuild").stderr) == followed
    assert ("not watched" in p.run("verify").stdout) != followed


def test_a_trial_compile_really_runs(project):
    own = f"""{BUILD_EXT}
class Own(build_ext):
    def build_extensions(self):
        found = [self.compiler.has_function(name) for name in ('abort', 'no_such_function')]
        self.extensions[0].define_macros = [('EXTRA', str(found[0] + 10 * found[1]))]
        super().build_extensions()"""
    p = project(changed=with_extra("0") | {"setup.py": setup(f"{EXTENSION}, {OWN}", own)})
    assert p.rebuild()["warnings"] == [] and p.value() == 103


@pytest.mark.slow
def test_an_old_c_file_in_the_checkout_does_not_stand_in_for_cythons(project):
    p = project("cython", editable=True)
    old = (p.checkout / "toy/_C.c").read_text()
    p.edit("toy/_C.pyx", "1 * 100", "3 * 100")
    p.rebuild()
    p.write("toy/_C.c", old + "\n")
    p.rebuild()
    assert p.value() == 302 and (p.checkout / "toy/_C.c").read_text() == old + "\n"


@pytest.mark.slow
def test_another_script_and_its_arguments(project):
    script = with_extra("extra", "import sys\nextra = 5 * ('--fast' in sys.argv)\nsys.argv.remove('--fast')")
    p = project(changed={"setup_fast.py": script["setup.py"], "csrc/kernel.c": script["csrc/kernel.c"]})
    p.configure(setup_script="setup_fast.py", setup_args="--fast")
    p.rebuild()
    assert p.value() == 107
