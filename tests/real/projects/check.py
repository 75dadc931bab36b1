"""For each real project: is the code pip's, do its tests pass on our build, and does an edit arrive?"""

import argparse
import contextlib
import json
import shlex
import shutil
import statistics
import sys
import time
from pathlib import Path

from real import PROJECTS, Installed, call

from buildkit.binary.compare import compare

RUNS = 3
# Prints those of the files that `import` finds, and that hold the text.
HOLDERS = """
import importlib.util, sys
text, *modules = sys.argv[1:]
origins = (importlib.util.find_spec(module).origin for module in modules)
print(*(path for path in origins if text.encode() in open(path, "rb").read()))
"""


@contextlib.contextmanager
def edited(source, old=None, new=None):
    """By default it gives a new text, which is then in the source's object."""
    before, text = source.read_bytes(), f"edit-{time.time_ns()}"
    mark = f'\n__attribute__((used, retain)) static const char mark[] = "{text}";\n'
    number = str(time.time_ns() // 1000 % 10**6)
    source.write_bytes(
        before.replace(old.encode(), new.replace("NEW", number).encode()) if old else before + mark.encode()
    )
    assert source.read_bytes() != before
    try:
        yield text
    finally:
        source.write_bytes(before)


def built_libraries(p):
    """Those that pip made, by their paths in site-packages."""
    record = next(p.site.glob(f"*-{p.project.version}*.dist-info/RECORD")).read_text()
    return [path for line in record.splitlines() if (path := line.partition(",")[0]).endswith(".so")]


def check(p):
    report = json.loads(p.buildkit("rebuild", "--json"))
    libraries, functions = built_libraries(p), 0
    ours = {Path(target["installed"]) for target in report["targets"].values()}
    assert ours == {p.site / path for path in libraries}, f"pip made {libraries}, and buildkit {ours}"
    for path in libraries:
        comparison = compare(p.root / "pip's" / path, p.site / path, ("pip's", "ours"))
        assert comparison.same, f"{path}: {[*comparison.differences, *comparison.unproven][:5]}"
        functions += comparison.functions

    found = [f"{functions} functions equal", *([own_tests(p)] if p.project.test else [])]
    modules = [path.partition(".")[0].replace("/", ".") for path in libraries]
    with edited(p.checkout / p.project.source) as text:
        p.buildkit("rebuild")
        assert call(p.python, "-c", HOLDERS, text, *modules, env=p.env).strip(), "the edit did not arrive"
    found.append("the edit arrived")
    if p.project.data:
        source, installed = p.project.data
        with edited(p.checkout / source) as text:
            p.buildkit("rebuild")
            assert text in (p.site / installed).read_text(), f"the edit of {source} did not arrive"
        found.append(f"so did that of {source}")
    return "; ".join([*found, str(report["warnings"] or "no warning")])


def own_tests(p):
    """They run away from the checkout, whose package would win the import."""
    shutil.rmtree(away := p.root / "tests", ignore_errors=True)
    away.mkdir()
    for name in p.project.test_files:
        (shutil.copytree if (p.checkout / name).is_dir() else shutil.copy)(p.checkout / name, away / name)
    return call(p.python, *shlex.split(p.project.test), cwd=away, env=p.env).strip().rpartition("\n")[2]


def seconds(action):
    start = time.monotonic()
    action()
    return time.monotonic() - start


def speed(p):
    """Each side has a ccache of its own, and each edit is new to both."""
    shutil.rmtree(plain := p.root / "plain", ignore_errors=True)
    shutil.copytree(p.checkout, plain, ignore=shutil.ignore_patterns(".buildkit"))
    env = p.env | {"PATH": f"/usr/lib/ccache:{p.env['PATH']}", "CCACHE_DIR": str(p.root / "plain-ccache")}
    sides = {
        "plain": (plain, lambda: call(p.python, "setup.py", "build_ext", "--inplace", cwd=plain, env=env)),
        "rebuild": (p.checkout, lambda: p.buildkit("rebuild")),
        "try": (p.checkout, lambda: p.buildkit("try")),
    }
    idle, edits = ({name: [] for name in sides} for _ in range(2))
    for name, (_, build) in sides.items():
        build()
        build()
        idle[name] = [seconds(build) for _ in range(RUNS)]
    # In turns, since a machine's speed drifts. The first round makes the draft's headers, and is shown apart.
    for _ in range(RUNS + 1):
        for name, (folder, build) in sides.items():
            with edited(folder / p.project.source, *p.project.edit):
                edits[name].append(seconds(build))
    print(f"nothing to do {idle}, edits {edits}", file=sys.stderr, flush=True)
    cases = {
        "nothing to do": (idle["plain"], idle["rebuild"]),
        "an edit under rebuild": (edits["plain"][1:], edits["rebuild"][1:]),
        "under try": (edits["plain"][1:], edits["try"][1:]),
        "the first try": (edits["plain"][:1], edits["try"][:1]),
    }
    lines = []
    for case, (theirs, ours) in cases.items():
        a, b = statistics.median(theirs), statistics.median(ours)
        lines.append(f"{case}: {a:.2f} s against {b:.2f} s, {a / b:.2f}x (worst {a / max(ours):.2f}x)")
    return "; ".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROJECTS))
    parser.add_argument("--speed", action="store_true")
    parser.add_argument(
        "--rig", type=Path, help="that of vLLM 0.18.1: --speed then times a HIP extension too"
    )
    options, failed = parser.parse_args(), False
    on_rocm = [name for name in PROJECTS if name.endswith("+rocm")]
    usual = (
        ["torchlpc", *on_rocm * bool(options.rig)]
        if options.speed
        else [n for n in PROJECTS if n not in on_rocm]
    )
    for name in options.names or usual:
        try:
            result = (speed if options.speed else check)(
                Installed(options.folder.resolve(), name, options.rig and options.rig.resolve())
            )
        except (AssertionError, RuntimeError) as error:
            result, failed = f"FAILED: {error}", True
        print(f"{name} {PROJECTS[name].version} ({PROJECTS[name].shape}): {result}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
