"""A seeded generator of projects whose build scripts do what real ones do, and of edits to them."""

import random
import textwrap

FEATURES = []
SCRIPT = """\
import glob, os, shutil, subprocess, sys
from setuptools import Extension, find_namespace_packages, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

macros, options, extensions = [], dict(packages=find_packages()), []
{top}

class Py(build_py):
    def run(self):
        super().run()
{after_py}

class Ext(build_ext):
    def build_extension(self, ext):
        out = os.path.abspath(self.get_ext_fullpath(ext.name))
        os.makedirs(os.path.dirname(out), exist_ok=True)
{before_ext}
        super().build_extension(ext)
{after_ext}

extensions += [Extension(f"toy.{{name}}", sorted(glob.glob(f"{sources}/{{name}}/*.c")), ["include", "."], macros)
               for name in {names}]
setup(name="toy-project", version="1.4", ext_modules=extensions, cmdclass=dict(build_py=Py, build_ext=Ext),
      **options)
"""


class Generated:
    """Each library has one function, which returns the sum of `terms`."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.files = {"toy/__init__.py": "", "toy/layer.py": "N = 0\n", "include/tile.h": "#define TILE 1\n"}
        self.env, self.terms, self.includes = {}, ["TILE"], ["tile.h"]
        self.code = {place: [] for place in ("top", "after_py", "before_ext", "after_ext")}
        self.sources = chance.choice(["csrc", "toy/csrc"])
        self.names = ["_a", "_b"][: chance.randint(1, 2)]
        # Each is given the project and a new number.
        self.edits = {}
        self.features = chance.sample(FEATURES, chance.randint(1, 4))
        for feature in self.features:
            feature(self)
        self.own_edits = list(self.edits)

        body = "".join(f"#include <{name}>\n" for name in self.includes)
        body += f"int value(void) {{ return {' + '.join(self.terms)} + 0; }}\n"
        self.files |= {f"{self.sources}/{name}/main.c": body for name in self.names}
        indents = {"top": ""}
        parts = {
            place: textwrap.indent("\n".join(lines), indents.get(place, " " * 8))
            for place, lines in self.code.items()
        }
        self.files["setup.py"] = SCRIPT.format(sources=self.sources, names=self.names, **parts)
        self.edits_file(
            f"{self.sources}/_a/main.c", body.replace("+ 0", "+ {}").replace("{ ", "{{ ").replace(" }", " }}")
        )
        self.edits_file(f"{self.sources}/_a/more.c", "int more(void) {{ return {}; }}\n")
        self.edits_file("include/tile.h", "#define TILE {}\n")
        self.edits_file("toy/layer.py", "N = {}\n")
        self.edits_file("toy/new/__init__.py", "N = {}\n")
        self.edits["delete toy/layer.py"] = lambda p, n: (p.checkout / "toy/layer.py").unlink(missing_ok=True)

    def run(self, place, code):
        self.code[place].append(textwrap.dedent(code).strip("\n"))

    def macro(self, name, expression):
        self.run("top", f"macros.append(('{name}', str({expression})))")
        self.terms.append(name)

    def file(self, path, template="{}\n"):
        self.files[path] = template.format(0)
        self.edits_file(path, template)

    def edits_file(self, path, template="{}\n"):
        self.edits[path] = lambda p, n: p.write(path, template.format(n))

    def variable(self, name):
        self.edits[f"${name}"] = lambda p, n: p.env.update({name: str(n)})

    def next_edit(self):
        return self.chance.choice((self.chance.random() < 0.6 and self.own_edits) or list(self.edits))


def feature(function):
    FEATURES.append(function)
    return function


@feature
def copied_configs(g):
    g.file("configs/tuned.json")
    g.edits_file("configs/new.json")
    g.run("after_py", "shutil.copytree('configs', self.build_lib + '/toy/configs', dirs_exist_ok=True)")


@feature
def one_copy_over_another(g):
    g.file("vendor/table.py", "N = {}\n")
    g.file("toy/table.py", "N = {}\n")
    g.run("after_py", "shutil.copy('vendor/table.py', self.build_lib + '/toy')")


@feature
def namespace_package(g):
    g.file("toy_plugin/deep/ops.py", "N = {}\n")
    g.edits_file("toy_plugin/other/ops.py", "N = {}\n")
    g.run("top", "options['packages'] = find_namespace_packages(include=['toy', 'toy.new', 'toy_plugin*'])")


@feature
def package_data(g):
    g.file("toy/data/a.json")
    g.file("toy/data/notes.txt")
    g.edits_file("toy/data/b.json")
    if g.chance.random() < 0.5:
        g.run("top", "options['package_data'] = {'toy': ['data/*.json']}")
    else:
        g.files["MANIFEST.in"] = "recursive-include toy *.json\n"
        g.edits["MANIFEST.in"] = lambda p, n: p.write("MANIFEST.in", "graft toy/data\n")
        g.run("top", "options['include_package_data'] = True")


@feature
def entry_points(g):
    g.file("plugins.txt", "p{} = toy:register\n")
    g.edits["no plugins"] = lambda p, n: p.write("plugins.txt", "")
    g.run(
        "top", "options['entry_points'] = {'vllm.general_plugins': open('plugins.txt').read().splitlines()}"
    )


@feature
def generated_version(g):
    g.file("VERSION")
    g.run("top", "open('toy/version.py', 'w').write('V = ' + open('VERSION').read())")


@feature
def commit_stamp(g):
    g.edits["commit"] = lambda p, n: p.commit()
    g.run("top", "open('toy/commit.txt', 'wb').write(subprocess.check_output(['git', 'rev-parse', 'HEAD']))")
    g.run("after_py", "shutil.copy('toy/commit.txt', self.build_lib + '/toy')")


@feature
def generated_header(g):
    g.file("size.txt")
    g.run("top", "open('size.h', 'w').write('#define SIZE ' + open('size.txt').read())")
    g.includes.append("size.h")
    g.terms.append("SIZE")


@feature
def header_per_extension(g):
    g.file("base.txt")
    g.run(
        "before_ext",
        "open('config.h', 'w').write(f'#define OWN ({ord(ext.name[-1])} + {int(open(\"base.txt\").read())})')",
    )
    g.includes.append("config.h")
    g.terms.append("OWN")


@feature
def staged_header_that_is_shipped_too(g):
    g.file("api/api.h", "#define API {}\n")
    g.run("top", "shutil.copy('api/api.h', 'staged.h')")
    g.run("after_py", "shutil.copy('api/api.h', self.build_lib + '/toy')")
    g.includes.append("staged.h")
    g.terms.append("API")


@feature
def variable(g):
    name = g.chance.choice(["NUM_COLOR_CHANNELS", "TERMS", "LANGUAGES", "MAX_JOBS", "LINES"])
    g.variable(name)
    g.macro("ASKED", f"os.environ.get('{name}', 1)")


@feature
def variables_by_prefix(g):
    g.variable("TOY_WITH_X")
    g.macro("WITH", "sum(int(v) for k, v in os.environ.items() if k.startswith('TOY_WITH_'))")


@feature
def tool(g):
    g.file("../outside/flags.txt")
    g.macro("TOLD", "int(subprocess.check_output(['cat', os.environ['OUTSIDE'] + '/flags.txt']))")


@feature
def generator_program(g):
    g.file("tools/make_table.py", "open('table.h', 'w').write('#define TABLE {}')\n")
    g.run("top", "subprocess.check_call([sys.executable, 'tools/make_table.py'])")
    g.includes.append("table.h")
    g.terms.append("TABLE")


@feature
def helper_module(g):
    g.file("helpers.py", "WIDTH = {}\n")
    g.macro("WIDTH", "__import__('runpy').run_path('helpers.py')['WIDTH']")


@feature
def removed_variable(g):
    g.file("../outside/cpath/shadow.h", "#define SHADOW 1{}\n")
    g.file("last/shadow.h", "#define SHADOW {}\n")
    g.env["CPATH"] = "{outside}/cpath"
    g.run("top", "os.environ.pop('CPATH', None)\nos.environ['C_INCLUDE_PATH'] = 'last'")
    g.includes.append("shadow.h")
    g.terms.append("SHADOW")


@feature
def checksum_of_the_library(g):
    g.run("after_ext", "open(out + '.sum', 'w').write(str(sum(open(out, 'rb').read())))")


@feature
def stripped(g):
    g.run("after_ext", "subprocess.check_call(['strip', out])")


@feature
def static_library(g):
    g.file("side/part.c", "int part(void) {{ return {}; }}\n")
    g.run("top", "options['libraries'] = [('part', {'sources': ['side/part.c']})]")
    g.files["include/part.h"] = "int part(void);\n"
    g.includes.append("part.h")
    g.terms.append("part()")


@feature
def optional_extension(g):
    g.files["optional.c"] = '#include "include/maybe.h"\nint value(void) { return MAYBE; }\n'
    g.files["include/maybe.h"] = g.chance.choice(["#error no\n", "#define MAYBE 0\n"])
    g.edits_file("include/maybe.h", "#define MAYBE {}\n")
    g.edits["break the optional one"] = lambda p, n: p.write("include/maybe.h", "#error no\n")
    g.run("top", "extensions.append(Extension('toy._optional', ['optional.c'], optional=True))")


@feature
def cmake_on_the_side(g):
    g.file("native/kernel.c", "int value(void) {{ return {} + VARIANT + FROM_FILE; }}\n")
    g.file("native/number.txt")
    g.files["native/CMakeLists.txt"] = (
        "cmake_minimum_required(VERSION 3.20)\nproject(native C)\nadd_library(native SHARED kernel.c)\n"
        "file(STRINGS number.txt number)\n"
        "target_compile_definitions(native PRIVATE VARIANT=${VARIANT} FROM_FILE=${number})\n"
    )
    g.run(
        "after_py",
        f"""
        for variant in range({g.chance.randint(1, 2)}):
            tree = f'build/native{{variant}}'
            subprocess.check_call(['cmake', '-S', 'native', '-B', tree, f'-DVARIANT={{variant}}'])
            subprocess.check_call(['cmake', '--build', tree])
            shutil.copy(tree + '/libnative.so', f'{{self.build_lib}}/toy/libnative{{variant}}.so')
        """,
    )
