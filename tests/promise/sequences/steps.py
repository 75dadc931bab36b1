"""The things that happen to a project between two rebuilds. Each takes a `Day`, and chooses by its `random`."""

import os
import re
import shutil

from tests.forks import Fault

HEADERS = [
    "csrc/tuning.h",
    "csrc/rocm/tuning.h",
    "csrc/cpu/tuning.h",
    "csrc/device_only.h",
    "csrc/cuda_compat.h",
]
MARKED = [
    *HEADERS,
    *("csrc/rocm/gemm.cu", "csrc/rocm/attention.cu", "csrc/cpu/norm.cpp", "csrc/plugins/deep/plugin.cpp"),
    *(f"tools/{name}" for name in ("patch.sh", "generate.sh", "table.txt", "tile.txt", "blob.txt")),
]
MODULES = ["tiny/ops.py", "tiny/extra.py", "tiny/layers/linear.py", "tiny/more/deep.py"]


def edit(day):
    w, choose = day.w, day.random.choice
    path = choose([*filter(os.path.exists, (w.checkout / name for name in MARKED)), w.outside / "sdk.h"])
    before = path.stat().st_mtime_ns
    path.write_text(re.sub(r"MARK\(\d+\)", f"MARK({choose([100, 101])})", path.read_text(), count=1))
    if mtime := choose([None, before, 10**18]):
        os.utime(path, ns=(before, mtime))


def edit_cmake(day):
    pattern, values = day.random.choice(
        [
            (r"(?<=set\(ONCE )\d+", ["50", "102"]),
            (r"(?<=set\(TAG )\w+", ["v1", "v2", "v1", "v2", "none"]),
            (r"\A.*", ["# one", "# another", "# one", "a_typo()"]),
        ]
    )
    text = (day.w.checkout / "more.cmake").read_text()
    day.w.write("more.cmake", re.sub(pattern, day.random.choice(values), text, count=1))


def shadow_a_header(day):
    path = day.random.choice(HEADERS[1:3])
    _toggle(day.w.checkout / path, day.w.checkout / path, "#define TILE MARK(104)\n")


def start_or_stop_a_lookup(day):
    w = day.w
    folder, name = day.random.choice(
        [
            (w.outside / "optional", "optional.h"),
            (w.checkout / "vendor", "optional.h"),
            (w.checkout / "switch", "on"),
            (w.checkout / "csrc/plugins", "deep/plugin.cpp"),
            (w.checkout / "csrc/unused", "copy.cu"),
        ]
    )
    _toggle(folder, folder / name, "#include <sdk.h>\nint plugin = MARK(105);\n")


def delete_or_bring_back(day):
    path = day.w.checkout / day.random.choice(
        [*MODULES, "csrc/tuning.h", "csrc/cuda_compat.h", "tools/table.txt"]
    )
    if path.exists():
        path.unlink()
    else:
        go_back(day)


def go_back(day):
    day.w.git("checkout", "start", "--", ".")


def write_python(day):
    day.w.write(day.random.choice(MODULES), f"VALUE = {day.random.randrange(4)}\n")


def switch_branch(day):
    day.w.commit()
    day.w.git("checkout", "-q", "other" if "* main" in day.w.git("branch") else "main")


def change_a_setting(day):
    settings = [{"cmake": {"CMAKE_CXX_FLAGS_RELEASE": flags}} for flags in ("-O1", None)]
    settings += [{"accelerate": mode} for mode in ("off", "exact", "kernels")]
    settings += [{"arch": archs} for archs in (["gfx90a"], ["gfx906", "gfx90a"]) if "arch" in day.w.settings]
    day.w.configure(**day.random.choice(settings))


def change_the_environment(day):
    if command := day.random.choice([["rollback"], ["use", "1"], ["restore"], ["gc", "--keep", "0"], None]):
        assert day.w.run(*command, code=None).returncode in (0, 2)
    else:
        day.w.install_wheel()


def go_to_a_copy(day):
    """Of the checkout or of the environment; or back to one that was left."""
    if len(day.workspaces) < 3:
        part = "checkout" if len(day.workspaces) == 1 else "service"
        day.workspaces.append(day.workspaces[0].copy(part, f"{part}-copy"))
    day.w = day.random.choice([each for each in day.workspaces if each is not day.w])


def interrupt_a_rebuild(day):
    day.random.choice([edit, edit_cmake])(day)
    kind = day.random.choice(["kill", "interrupt", "full"])
    day.w.run("rebuild", fault=Fault(kind, str(day.w.root), day.random.randint(1, 90)), code=None)


def damage_the_work_dir(day):
    """Each kind of file is as likely as any other, however many there are of it."""
    kinds = {}
    for path in sorted(day.w.work.glob(f"{day.w.checkout.name}-????????/**/*")):
        if path.is_file() and not path.is_symlink():
            kinds.setdefault(
                "in a repository" if ".git" in path.parts else path.suffix or path.name, []
            ).append(path)
    for kind in day.random.sample(sorted(kinds), min(len(kinds), 4)):
        path, how = (
            day.random.choice(kinds[kind]),
            day.random.choice(["empty", "halve", "zero", "flip", "delete"]),
        )
        data, status = path.read_bytes(), path.stat()
        middle = len(data) // 2
        day.story.append(f"  {how} {path}")
        if how == "delete":
            path.unlink()
            continue
        flipped = data[:middle] + bytes(byte ^ 1 for byte in data[middle : middle + 1]) + data[middle + 1 :]
        path.chmod(status.st_mode | 0o200)
        path.write_bytes(
            {"empty": b"", "halve": data[:middle], "zero": bytes(len(data)), "flip": flipped}[how]
        )
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _toggle(top, path, text):
    if top.is_dir():
        shutil.rmtree(top)
    elif top.exists():
        top.unlink()
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


WEIGHTS = {
    edit: 5,
    edit_cmake: 2,
    shadow_a_header: 1,
    start_or_stop_a_lookup: 2,
    delete_or_bring_back: 1,
    go_back: 2,
    write_python: 1,
    switch_branch: 1,
    change_a_setting: 1,
    change_the_environment: 2,
    go_to_a_copy: 1,
    interrupt_a_rebuild: 2,
    damage_the_work_dir: 2,
}
