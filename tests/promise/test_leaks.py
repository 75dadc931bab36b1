"""A secret is in no output, no export, and no file that others can read."""

import os
import zipfile
from pathlib import Path

import pytest

from buildkit.cli.app import app

NORM = "csrc/cpu/norm.cpp"
IN_A_FILE, IN_A_VARIABLE, IN_AN_ARGUMENT, PRIVATE = (f"hf_planted{number}Token" for number in range(4))
TOKENS = (IN_A_FILE, IN_A_VARIABLE, IN_AN_ARGUMENT, PRIVATE)


def readable_by_others(folder):
    for path in Path(folder).iterdir():
        if not path.is_symlink() and path.stat().st_mode & 0o044:
            yield from readable_by_others(path) if path.is_dir() else [path]


def unpacked(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.slow
def test_planted_tokens_get_nowhere(cpu, alone):
    planted = [cpu.checkout / name for name in (".env", "notes.txt", "tiny/.env", "csrc/.env")]
    for path in planted:
        path.write_text(f"HF_TOKEN={IN_A_FILE}\n")
    cpu.env["HF_TOKEN"] = IN_A_VARIABLE
    cpu.env["CXXFLAGS"] = f"-DAPI_KEY={IN_A_VARIABLE}"
    cpu.configure(pass_env=["HF_TOKEN"])
    cpu.cmake('message(STATUS "logging in with $ENV{HF_TOKEN} and ${HUB_TOKEN}")')
    cpu.append(NORM, "#define SIZE 1")
    define = ["-D", f"HUB_TOKEN={IN_AN_ARGUMENT}"]
    program = ["--", "env", f"HUB_TOKEN={IN_AN_ARGUMENT}", cpu.python, "-Pc", "import tiny._C"]
    program += ["--api-key", IN_AN_ARGUMENT]
    tour = [
        *(["doctor"], ["init"], ["rebuild", *define], ["name", 1, "first"], ["status"], ["history"]),
        *(["rebuild", "--set=SIZE=2"], ["show", 1, "--html", "page.html"], ["diff", 1, 2], ["kernels"]),
        *(["export", 1], ["export", 2], ["export", 1, "--wheel"], ["use", 1], ["rollback"], ["audit"]),
        *(
            ["try", *define, *program],
            ["record", *program],
            ["record", "--list"],
            ["verify"],
            ["run", *program],
        ),
        *(["compare", 1, 2, "--runs=2", *program], ["sweep", "--set=SIZE=2", "--runs=2", *program]),
        *(["compare", 1, 2, "--", "false", *program[1:]], ["bench", "configure", "--runs=1"]),
        *(["ops", "compile"], ["watch", "no-such-target", "--poll=x"], ["gc"], ["restore"]),
    ]
    every = set(app.list_commands(None))
    assert {words[0] for words in tour} == every
    for words in tour:
        done = cpu.run(*words, code=0 if words[0] in ("rebuild", "export", "try", "sweep") else None)
        assert not any(token in done.stdout + done.stderr for token in TOKENS), words
    exports = [*cpu.checkout.glob("tiny*.buildkit"), *cpu.checkout.glob("*.whl")]
    assert len(exports) == 3
    public = {*readable_by_others(cpu.checkout), *readable_by_others(cpu.site), *exports} - set(planted)
    assert [path for path in public if any(token.encode() in unpacked(path) for token in TOKENS)] == []


def test_a_private_file_stays_private_and_an_export_holds_no_other(cpu):
    cpu.append("csrc/tuning.h", '#include "private.h"')
    for name, text in {"csrc/private.h": f"// {PRIVATE}", "tiny/private.py": f"# {PRIVATE}"}.items():
        cpu.write(name, text)
        (cpu.checkout / name).chmod(0o600)
    cpu.rebuild()
    first = cpu.json("export", 1)
    cpu.write("trace.json", os.urandom(50_000).hex())
    cpu.edit(NORM, "MARK(3)", "MARK(30)")
    cpu.rebuild()
    second = cpu.json("export", 2)
    assert second["size"] < 1.2 * first["size"]
    assert PRIVATE.encode() in unpacked(Path(second["path"]))
    assert [path for path in readable_by_others(cpu.checkout) if PRIVATE.encode() in unpacked(path)] == []
