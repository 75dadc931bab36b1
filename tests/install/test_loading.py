"""What counts is what the service really loads: through import hooks, beside other extensions, with its helpers."""

import shutil
import subprocess

import pytest

NORM = "csrc/cpu/norm.cpp"
HOOK = """
import importlib.util, sys
class Finder:
    def find_spec(self, name, path=None, target=None):
        if file := {files!r}.get(name):
            folders = {folders!r} if name == "tiny" else None
            return importlib.util.spec_from_file_location(name, file, submodule_search_locations=folders)
sys.meta_path.insert(0, Finder())
"""
# Ops through torch's C interface, whose headers take no time to parse.
IMPORTS_A_SIBLING = """
extern "C" int PyGILState_Ensure(), PyRun_SimpleString(const char*);
extern "C" void PyGILState_Release(int);
static int imported = [] {
  int state = PyGILState_Ensure();
  if (PyRun_SimpleString("import tiny._C; tiny._C")) __builtin_abort();
  PyGILState_Release(state);
  return 0;
}();
"""
OPS = """
extern "C" int aoti_torch_library_init_fragment(const char*, const char*, unsigned, void**);
extern "C" int aoti_torch_library_def(void*, const char*);
static int registered = [] {{
  void* library;
  aoti_torch_library_init_fragment("tiny", __FILE__, 1, &library);
  if (aoti_torch_library_def(library, "{}")) __builtin_abort();
  return 0;
}}();
"""


def hook(workspace, folders, **files):
    files = {name.replace("__", "."): str(path) for name, path in files.items()}
    (workspace.site / "_tiny_editable.py").write_text(
        HOOK.format(files=files, folders=list(map(str, folders)))
    )
    (workspace.site / "_tiny_editable.pth").write_text("import _tiny_editable\n")


def test_import_hooks(cpu):
    cpu.rebuild()
    shutil.copy(cpu.library(), cpu.root / "wheel/tiny")

    # One that sends a module elsewhere is refused.
    (cpu.root / "ops.py").write_text("VALUE = 0\n")
    hook(cpu, [], tiny__ops=cpu.root / "ops.py")
    cpu.write("tiny/ops.py", "VALUE = 2\n")
    assert f"Python imports {cpu.root}/ops.py instead of" in cpu.rebuild(code=1)["error"]["message"]
    assert cpu.json("verify", "--pinned")["build"] == 1 and "2" not in (cpu.installed / "ops.py").read_text()

    # One may take Python from the checkout and the library from site-packages, and list either first.
    sources = cpu.checkout / "tiny"
    files = {"tiny": sources / "__init__.py", "tiny__ops": sources / "ops.py", "tiny___C": cpu.library()}
    cpu.edit(NORM, "MARK(3)", "MARK(103)")
    for folders in ([sources, cpu.installed], [cpu.installed, sources]):
        cpu.new_environment()
        hook(cpu, folders, **files)
        cpu.rebuild()
        imported = cpu.service("import tiny._C, tiny.ops; print(tiny._C.__file__, tiny.ops.VALUE)")
        assert imported == f"{cpu.library()} 2"
        assert 103 in cpu.marks() and not list(sources.glob("*.so"))
        cpu.run("verify", "--require", "4")
        assert cpu.json("use", "1", code=1)["error"]["kind"] == "editable"


@pytest.mark.slow
def test_an_op_that_another_extension_defines_and_a_schema_that_changes(cpu):
    import torch

    cpu.write("csrc/first.cpp", OPS.format("scale(Tensor x) -> Tensor"))
    cpu.write("csrc/second.cpp", OPS.format("shift(Tensor x) -> Tensor"))
    cpu.cmake(f"""
        target_sources(_C PRIVATE csrc/first.cpp)
        extension(_more csrc/second.cpp)
        foreach(name _C _more)
          target_link_libraries(${{name}} PRIVATE {torch.__path__[0]}/lib/libtorch_cpu.so)
        endforeach()
        """)
    cpu.rebuild("_C", "_more")
    cpu.edit("csrc/second.cpp", "shift", "scale")
    error = cpu.rebuild("_more", code=1)["error"]
    assert "_more.abi3.so and tiny._C each load alone, but not together" in error["message"]

    # This one bears the clash, so only one order of import aborts.
    cpu.edit("csrc/second.cpp", "__builtin_abort();", "return 1;")
    assert "each load alone, but not together" in cpu.rebuild("_more", code=1)["error"]["message"]
    cpu.edit("csrc/second.cpp", "return 1;", "__builtin_abort();")
    cpu.edit("csrc/first.cpp", "__builtin_abort();", "return 1;")
    assert "each load alone, but not together" in cpu.rebuild("_C", "_more", code=1)["error"]["message"]
    cpu.edit("csrc/first.cpp", "return 1;", "__builtin_abort();")

    cpu.edit("csrc/second.cpp", "scale(Tensor x)", "shift(Tensor(a!) x)")
    (warning,) = cpu.rebuild("_more", TORCHINDUCTOR_CACHE_DIR="/inductor")["warnings"]
    assert all(word in warning for word in ("tiny::shift", "/inductor", ".cache/vllm/torch_compile_cache"))
    assert "tiny::shift" in cpu.json("rollback")["warnings"][0]


def test_an_old_helper_library_on_the_search_path(cpu):
    cpu.write("csrc/helper.cpp", "#include <sdk.h>\nint helper() { return MARK(60); }\n")
    cpu.append(NORM, 'int helper();\nextern "C" int use() { return helper(); }')
    cpu.cmake("""
        add_library(helper SHARED csrc/helper.cpp)
        target_link_libraries(_C PRIVATE helper)
        set_target_properties(_C PROPERTIES INSTALL_RPATH $ORIGIN)
        install(TARGETS helper LIBRARY DESTINATION tiny COMPONENT _C)
        """)
    cpu.rebuild()
    (old := cpu.root / "old").mkdir()
    shutil.copy(cpu.installed / "libhelper.so", old)
    cpu.edit("csrc/helper.cpp", "MARK(60)", "MARK(61)")
    assert f"loads {old}/libhelper.so" in cpu.rebuild(LD_LIBRARY_PATH=str(old), code=1)["error"]["message"]
    cpu.rebuild()
    assert (
        f"loads {old}/libhelper.so"
        in cpu.json("verify", LD_LIBRARY_PATH=str(old), code=1)["error"]["message"]
    )

    command = [cpu.python, "-c", "import tiny._C; print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd="/", env={"LD_LIBRARY_PATH": str(old)}, **pipes) as service:
        service.stdout.readline()
        error = cpu.json("verify", "--pid", service.pid, "--require", "5", code=1)["error"]
    assert f"still runs build 1, from {old}/libhelper.so" in error["message"]


@pytest.mark.slow
def test_later_commands_take_the_flags_of_the_last_rebuild(hip):
    other = hip.copy("service", "second")
    hip.rebuild("--accelerate", "off", "--arch", "gfx906", "--python", other.python)
    assert "--arch gfx906" in hip.json("verify", "--require", "4")["stderr"]
    hip.write("tiny/ops.py", "VALUE = 2\n")
    hip.rebuild("--accelerate", "off", "--arch", "gfx906", "--python", other.python)
    hip.run("use", "1")
    assert hip.json("verify", code=1)["error"]["hint"].startswith(
        "To judge build 1 as it was stored, add --pinned"
    )
    hip.run("verify", "--pinned", "--require", "4")
    hip.run("restore")
    assert not other.library().exists()


def test_an_extension_may_import_another_through_its_package(cpu):
    cpu.write("csrc/more.cpp", IMPORTS_A_SIBLING)
    cpu.cmake("extension(_more csrc/more.cpp)")
    cpu.rebuild("_C")
    assert not cpu.rebuild("_C", "_more")["warnings"]
