"""After any sequence of changes to a setuptools project, rebuild installs what a clean setup.py build gives.

SEQUENCES and SEQUENCE_SEED are as for tests/promise/sequences.
"""

import os
import random
import shutil
import subprocess

import pytest

from buildkit.binary.compare import compare
from tests.shapes.shapes import setup

SEQUENCES = int(os.environ.get("SEQUENCES", "0"))
FIRST = int(os.environ.get("SEQUENCE_SEED", "0"))
SCRIPT = """import glob, os
macros = [('FROM_FILE', open('size.txt').read()), ('FROM_ENV', os.getenv('TOY_SIZE', '0'))]
open('generated.h', 'w').write(f'#define PARTS {len(glob.glob("csrc/part*.c"))}')
extension = Extension('toy._C', sorted(glob.glob('csrc/*.c')), ['first', '.', 'last'], macros)
extension.extra_compile_args = ['-O1']"""
FILES = {
    "setup.py": setup("packages=find_packages(), ext_modules=[extension]", SCRIPT),
    "size.txt": "0",
    "last/depth.h": "#define DEPTH 0\n",
    "csrc/kernel.c": '#include "tile.h"\n#include <depth.h>\n#include <generated.h>\n'
    "int kernel(void) { return TILE + 10 * DEPTH + 100 * FROM_FILE + 1000 * FROM_ENV + 10000 * PARTS; }\n",
}


def keeping_its_time(p, path, text):
    status = (p.checkout / path).stat()
    p.write(path, text)
    os.utime(p.checkout / path, ns=(status.st_atime_ns, status.st_mtime_ns))


def damage(p, n):
    found = sorted(path for path in (p.root / "work").glob("checkout-*/cpu/[bs]*/**/*") if path.is_file())
    found = [path for path in found if path.suffix in (".o", ".so", ".h", ".c", ".json", ".ninja")]
    if found:
        found[n * 7 % len(found)].write_text("damaged")


def toggle(p, path, text):
    (p.checkout / path).unlink() if (p.checkout / path).exists() else p.write(path, text)


STEPS = {
    "header": lambda p, n: p.write("csrc/tile.h", f"#define TILE {n}\n"),
    "header, same time": lambda p, n: keeping_its_time(p, "last/depth.h", f"#define DEPTH {n}\n"),
    "shadow": lambda p, n: toggle(p, "first/depth.h", f"#define DEPTH {n}\n"),
    "source": lambda p, n: toggle(p, f"csrc/part{n % 2}.c", f"int part{n % 2}(void) {{ return {n}; }}\n"),
    "error": lambda p, n: p.write("csrc/tile.h", "#error no\n"),
    "data": lambda p, n: keeping_its_time(p, "size.txt", str(n)),
    "variable": lambda p, n: p.env.update(TOY_SIZE=str(n)),
    "flags": lambda p, n: p.env.update(CFLAGS=["-O0", "-fno-plt", "-g"][n % 3]),
    "script": lambda p, n: p.write("setup.py", FILES["setup.py"].replace("-O1", f"-O{n % 3}")),
    "python": lambda p, n: p.write("toy/__init__.py", f"WORD = {n}\n"),
    "undo": lambda p, n: (p.git("checkout", "."), p.git("clean", "-qfd", "-e", ".buildkit")),
    "commit": lambda p, n: p.commit(),
    "use": lambda p, n: p.run("use", "1"),
    "restore": lambda p, n: p.run("restore"),
    "damage": damage,
}


def clean_build(p):
    shutil.rmtree(copy := p.root / "clean", ignore_errors=True)
    shutil.copytree(p.checkout, copy, ignore=shutil.ignore_patterns(".git", ".buildkit"))
    command = [p.python, "setup.py", "build_ext", "--inplace"]
    subprocess.run(command, cwd=copy, env=p.env, capture_output=True)
    return next(copy.glob("toy/*.so"), None)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST, FIRST + (SEQUENCES or 1)))
def test_any_sequence_of_changes_installs_what_setup_py_gives(project, seed):
    p, chance = project(changed=FILES), random.Random(seed)
    p.commit()
    p.rebuild()
    for _ in range(50 if SEQUENCES else 20):
        print(name := chance.choice(list(STEPS)), n := chance.randrange(10))
        STEPS[name](p, n)
        if chance.random() < 0.5:
            expected = clean_build(p)
            print(p.run("rebuild", code=0 if expected else 1).stderr)
            if expected:
                comparison = compare(p.site / p.libraries()[0], expected)
                assert comparison.same, comparison
                assert (p.site / "toy/__init__.py").read_text() == (
                    p.checkout / "toy/__init__.py"
                ).read_text()
