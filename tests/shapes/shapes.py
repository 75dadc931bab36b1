"""One small project for each way of building. In each, a module's `value()` gives KERNEL * 100 + TILE."""

from collections.abc import Sequence
from typing import NamedTuple

KERNEL = '#include "tile.h"\nint kernel(void) { return 1 * 100 + TILE; }\n'
TILE = "#define TILE 2\n"


def module(name):
    return f"""\
#include <Python.h>
int kernel(void);
static PyObject *value(PyObject *self, PyObject *none) {{ return PyLong_FromLong(kernel()); }}
static PyMethodDef methods[] = {{{{"value", value, METH_NOARGS, 0}}, {{0}}}};
static struct PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "{name}", 0, -1, methods}};
PyMODINIT_FUNC PyInit_{name}(void) {{ return PyModule_Create(&definition); }}
"""


def setup(arguments, before=""):
    return f"from setuptools import *\n{before}\nsetup(name='toy-project', version='1.4', {arguments})\n"


def cmake(text):
    return (
        "cmake_minimum_required(VERSION 3.20)\nproject(toy C)\n"
        f"find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)\n{text}\n"
    )


def scikit_build(settings=""):
    return (
        '[build-system]\nrequires = ["scikit-build-core"]\nbuild-backend = "scikit_build_core.build"\n'
        f'[project]\nname = "toy-project"\nversion = "1.4"\n[tool.scikit-build]\n{settings}\n'
    )


class Shape(NamedTuple):
    files: dict
    # Python code that prints the value.
    ask: str = "from toy import _C; print(_C.value())"
    kernel: str = "csrc/kernel.c"
    header: str = "csrc/tile.h"
    # Where the project lies in the repository.
    folder: str = ""
    # Whether Cython and scikit-build-core are installed. setuptools loads both, which doubles each run of it.
    plugins: bool = False
    # Python files that have a WORD, each with its module.
    words: Sequence = ()


SOURCES = {"csrc/kernel.c": KERNEL, "csrc/tile.h": TILE, "csrc/module.c": module("_C")}
PACKAGE = SOURCES | {"toy/__init__.py": "WORD = 'old'\n"}
BOTH = "['csrc/module.c', 'csrc/kernel.c']"
EXTENSION = f"packages=['toy'], ext_modules=[Extension('toy._C', {BOTH})]"
LIBRARY = "Python_add_library(_C MODULE WITH_SOABI csrc/module.c csrc/kernel.c)\n"
BUILD_EXT = "import os, subprocess, sys\nfrom setuptools.command.build_ext import build_ext\n"
OWN = "cmdclass={'build_ext': Own}"
DRIVES_CMAKE = f"""{BUILD_EXT}
class Own(build_ext):
    def build_extension(self, ext):
        out = os.path.dirname(os.path.abspath(self.get_ext_fullpath(ext.name)))
        os.makedirs(self.build_temp, exist_ok=True)
        arguments = ['-DCMAKE_LIBRARY_OUTPUT_DIRECTORY=' + out, '-DPython_EXECUTABLE=' + sys.executable]
        arguments += ['-D', 'SCALE=' + os.environ.get('TOY_SCALE', '100'), '-DCMAKE_BUILD_TYPE=MinSizeRel']
        subprocess.check_call(['cmake', os.getcwd(), *arguments], cwd=self.build_temp)
        subprocess.check_call(['cmake', '--build', '.'], cwd=self.build_temp)
"""
OWN_NINJA = f"""{BUILD_EXT}
import sysconfig
class Own(build_ext):
    def build_extension(self, ext):
        out = os.path.abspath(self.get_ext_fullpath(ext.name))
        os.makedirs(self.build_temp, exist_ok=True)
        lines = ['rule cc', f'  command = cc -O1 -fPIC -I{{sysconfig.get_path("include")}} -c $in -o $out']
        lines += ['rule link', '  command = cc -shared $in -o $out']
        lines += [f'build {{n}}.o: cc {{os.path.abspath(path)}}' for n, path in enumerate(ext.sources)]
        with open(self.build_temp + '/own.ninja', 'w') as stream:
            print(*lines, f'build {{out}}: link 0.o 1.o', sep='\\n', file=stream)
        subprocess.check_call(['ninja', '-C', self.build_temp, '-f', 'own.ninja'])
        subprocess.check_call(['strip', '--strip-debug', out])
"""

SHAPES = {
    "extension": Shape(
        PACKAGE
        | {
            "setup.py": setup(
                "packages=find_packages(), ext_modules=[Extension('toy._C', sorted(glob.glob('csrc/*.c')))]",
                "import glob",
            )
        }
    ),
    "abi3 from the table in pyproject.toml": Shape(
        SOURCES
        | {
            "src/toy/__init__.py": "",
            "pyproject.toml": '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
            '[project]\nname = "toy-project"\nversion = "1.4"\n[tool.setuptools]\n'
            f'ext-modules = [{{name = "toy._C", sources = {BOTH}, py-limited-api = true}}]\n',
        }
    ),
    "top-level module": Shape(
        SOURCES
        | {
            "csrc/module.c": module("toy_cuda"),
            "toy_helper.py": "WORD = 'old'\n",
            "setup.py": setup(f"py_modules=['toy_helper'], ext_modules=[Extension('toy_cuda', {BOTH})]"),
        },
        "import toy_cuda; print(toy_cuda.value())",
        words=[("toy_helper.py", "toy_helper")],
    ),
    "two packages, and a module with a static library": Shape(
        PACKAGE
        | {
            "other/__init__.py": "WORD = 'old'\n",
            "csrc/top.c": module("toy_top"),
            "setup.py": setup(
                "packages=['toy', 'other'], libraries=[('kernels', {'sources': ['csrc/kernel.c']})], "
                "ext_modules=[Extension('other._C', ['csrc/module.c']), Extension('toy_top', ['csrc/top.c'])]"
            ),
        },
        "import toy_top, other._C; assert toy_top.value() == other._C.value(); print(toy_top.value())",
        words=[("other/__init__.py", "other"), ("toy/__init__.py", "toy")],
    ),
    "cython": Shape(
        {
            "toy/__init__.py": "",
            "toy/tile.h": TILE,
            "toy/_C.pyx": 'cdef extern from "tile.h":\n    int TILE\ndef value():\n    return 1 * 100 + TILE\n',
            "setup.py": setup(
                "packages=['toy'], ext_modules=cythonize([Extension('toy._C', ['toy/_C.pyx'], "
                "extra_compile_args=['-O0', '-g0'])])",
                "from Cython.Build import cythonize",
            ),
        },
        kernel="toy/_C.pyx",
        header="toy/tile.h",
        plugins=True,
    ),
    "its own Ninja file": Shape(
        PACKAGE | {"setup.py": setup(f"{EXTENSION}, {OWN}", OWN_NINJA)}, plugins=True
    ),
    "a subfolder that reaches above": Shape(
        {
            "common/kernel.c": KERNEL,
            "common/tile.h": TILE,
            "kernels/toy/__init__.py": "",
            "kernels/module.c": module("_C"),
            "kernels/pyproject.toml": scikit_build('wheel.packages = ["toy"]\nwheel.install-dir = "toy"'),
            "kernels/CMakeLists.txt": cmake(
                "Python_add_library(_C MODULE WITH_SOABI module.c ../common/kernel.c)\n"
                "install(TARGETS _C DESTINATION .)"
            ),
        },
        kernel="common/kernel.c",
        header="common/tile.h",
        folder="kernels",
        plugins=True,
    ),
    "scikit-build-core, with one component in two packages": Shape(
        PACKAGE
        | {
            "other/__init__.py": "",
            "csrc/kernel.c": KERNEL.replace("+ TILE", "+ TILE + (MINOR - 4) + (GIVEN - 7)"),
            "pyproject.toml": scikit_build(
                'wheel.packages = ["toy", "other"]\ncmake.define.GIVEN = "7"\ncmake.source-dir = "native"\n'
                'cmake.build-type = "MinSizeRel"\ninstall.components = ["python"]\ninstall.strip = false'
            ),
            "native/CMakeLists.txt": cmake(
                LIBRARY.replace("csrc/", "../csrc/")
                + 'string(REGEX REPLACE ".*[.]" "" minor "${SKBUILD_PROJECT_VERSION}")\n'
                "target_compile_definitions(_C PRIVATE MINOR=${minor} GIVEN=${GIVEN})\n"
                "set(CMAKE_INSTALL_PREFIX ../elsewhere)\n"
                "install(TARGETS _C DESTINATION toy COMPONENT python)\n"
                "install(TARGETS _C DESTINATION ${SKBUILD_PLATLIB_DIR}/other COMPONENT python)\n"
                "install(FILES ../csrc/tile.h DESTINATION include COMPONENT headers)"
            ),
        },
        "import toy._C, other._C; assert toy._C.value() == other._C.value(); print(toy._C.value())",
        plugins=True,
    ),
    "setup.py drives CMake": Shape(
        PACKAGE
        | {
            "csrc/kernel.c": KERNEL.replace("+ TILE", "+ TILE + (SCALE - 100)"),
            "setup.py": setup(
                f"packages=['toy'], ext_modules=[Extension('toy._C', [])], {OWN}", DRIVES_CMAKE
            ),
            "CMakeLists.txt": cmake(LIBRARY + "target_compile_definitions(_C PRIVATE SCALE=${SCALE})"),
        }
    ),
    "CMake with no install rule": Shape(
        PACKAGE
        | {
            "setup.py": setup("packages=['toy'], package_data={'toy': ['*.so']}"),
            "CMakeLists.txt": "cmake_minimum_required(VERSION 3.20)\nproject(toy C)\n"
            "add_library(kernels SHARED csrc/kernel.c)\n"
            "set_target_properties(kernels PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/toy)\n",
        },
        "import ctypes, toy; print(ctypes.CDLL(toy.__path__[0] + '/libkernels.so').kernel())",
    ),
}
# Its build runs in full each time.
MESON = Shape(
    PACKAGE
    | {
        "pyproject.toml": '[build-system]\nrequires = ["meson-python"]\nbuild-backend = "mesonpy"\n'
        '[project]\nname = "toy-project"\nversion = "1.4"\n',
        "meson.build": "project('toy', 'c')\npy = import('python').find_installation(pure: false)\n"
        f"py.extension_module('_C', {BOTH}, install: true, subdir: 'toy')\n"
        "py.install_sources('toy/__init__.py', subdir: 'toy')\n",
    },
    plugins=True,
)
