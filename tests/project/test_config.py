"""Config as people type and save it, and the command line around it."""

import re
import sys

import click
import pytest

from buildkit import __version__
from buildkit.base.errors import UsageError
from buildkit.cli.app import app
from buildkit.project.resolve import Request, resolve


@pytest.fixture
def resolved(hip, monkeypatch):
    """Resolves the project from a config's bytes, in this process."""
    for name, value in hip.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(hip.checkout / "csrc/rocm")

    def load(content, **flags):
        (hip.checkout / "buildkit.toml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return resolve(Request(None, flags))[0]

    return load


@pytest.fixture
def clean(hip, hip_sdk):
    return (
        f'preset = "rocm"\nsdk_root = "{hip_sdk}"\npython = "{hip.python}"\narch = ["gfx90a", "gfx942"]\n'
        'targets = ["_C"]\n[cmake]\nFAST = "ON"\nTILE = "64"\nLIST = "a;b"\n[env]\nDEBUG = "1"\n'
    )


def test_a_file_as_people_save_it_means_what_the_clean_one_does(hip, resolved, clean):
    def meaning(project):
        return (
            project.checkout,
            project.archs,
            project.python,
            project.cache_variables,
            project.own_env,
            project.config.targets,
        )

    expected = meaning(resolved(clean))
    assert expected[:2] == (hip.checkout, ["gfx90a", "gfx942"])
    for typed in (
        clean.replace("\n", "\r\n"),
        "\ufeff" + clean,
        clean.replace('["gfx90a", "gfx942"]', '"GFX90A;gfx942"'),
        clean.replace('["gfx90a", "gfx942"]', '" gfx942, gfx90a "'),
        clean.replace('["_C"]', '"_C"').replace('"rocm"', '"ROCm"'),
        clean.replace(str(hip.python), "~/service/bin/python"),
        clean.replace(str(hip.python), "../service/bin/python"),
        clean.replace('"ON"', "true")
        .replace('"64"', "64")
        .replace('"a;b"', '["a", "b"]')
        .replace('"1"', "true"),
    ):
        assert meaning(resolved(typed)) == expected, typed


def test_a_wrong_config_names_the_key_and_the_cause(resolved, clean):
    for typed, words in (
        ("arhc = 'gfx90a'\n" + clean, "unknown key 'arhc' Did you mean 'arch'?"),
        (clean + "[service]\nprot = 1\n", "unknown key 'service.prot' Did you mean 'port'?"),
        (clean + "[service]\nport = 'eighty'\n", "service.port: Expected `int"),
        (clean + "accelerate = 'off'\n", "'accelerate' stands under [env]"),
        ("accelerate = 'fast'\n" + clean, "Choose from: exact, kernels, off"),
        ("jobs = 0\n" + clean, "jobs is 0"),
        (clean.replace("gfx942", "sm_90"), "arch: 'sm_90' is no arch"),
        (clean.replace('"rocm"', '"rcom"'), "Did you mean 'rocm'?"),
        (clean.replace('"rocm"', "“rocm”"), r"preset = \u201crocm"),
        (clean.encode("utf-16"), "Save it as UTF-8"),
        (clean.replace("service/bin", "gone/bin"), "gone/bin/python does not exist"),
        (re.sub('sdk_root = ".*"', 'sdk_root = "/nowhere"', clean), "sdk_root is /nowhere"),
        (re.sub('sdk_root = ".*"', 'sdk_root = "."', clean), "has no compiler"),
        ("package = 'absent'\n" + clean, "'absent' is not installed"),
    ):
        with pytest.raises(UsageError) as caught:
            resolved(typed)
        assert words in f"{caught.value.message} {caught.value.hint}"


def test_flags_win_over_variables_over_the_file_over_the_preset(resolved, clean, monkeypatch):
    assert resolved(clean).cache_variables["CMAKE_BUILD_TYPE"] == "Release"
    assert resolved(clean.replace("FAST", "CMAKE_BUILD_TYPE")).cache_variables["CMAKE_BUILD_TYPE"] == "ON"
    monkeypatch.setenv("BUILDKIT_ARCH", "gfx906")
    assert resolved(clean).archs == ["gfx906"]
    assert resolved(clean, arch="gfx908").archs == ["gfx908"]


def test_usage_errors_are_one_message_with_a_fix(cpu):
    for arguments, options, kind in (
        (["rebiuld"], {}, "usage"),
        (["rebuild", "-j0"], {}, "usage"),
        (["--config", "absent.toml", "rebuild"], {}, "config"),
        (["rebuild"], {"cwd": cpu.outside}, "no-project"),
        (["rebuild"], {"CXX": "absent++"}, "missing-compiler"),
        (["rebuild", "--python", "/bin/true"], {}, "missing-python"),
    ):
        error = cpu.json(*arguments, code=2, **options)["error"]
        assert error["kind"] == kind and error["hint"]


def test_a_node_ignores_a_checkout_that_it_happens_to_run_in(resolved, clean):
    here = resolved(clean)
    flags = {"arch": "gfx90a", "python": here.python.executable, "preset": "rocm"}
    request = Request(None, flags, needs_checkout=False, package=here.package, of_node=here.preset)
    assert here.has_checkout and not resolve(request)[0].has_checkout


def test_init_writes_what_is_detected_and_overwrites_nothing(hip, hip_sdk):
    path = hip.checkout / "buildkit.toml"
    path.unlink()
    detectable = {"ROCM_PATH": str(hip_sdk), "VIRTUAL_ENV": str(hip.root / "service")}
    assert hip.json("init", **detectable)["missing"] == ["arch"]
    path.write_text(text := path.read_text().replace("# arch", "arch"))
    assert hip.json("status", code=1)["choices"]["sdk_root"] == str(hip_sdk)
    assert hip.json("init", code=2)["error"]["kind"] == "exists" and path.read_text() == text


def test_every_command_has_an_example():
    def walk(command):
        yield command
        context = click.Context(command)
        for name in command.list_commands(context) if isinstance(command, click.Group) else ():
            yield from walk(command.get_command(context, name))

    commands = list(walk(app))
    assert len(commands) > 20
    assert [
        command.callback for command in commands if not re.search(r"Examples?:\s+buildkit", command.help)
    ] == []


def test_version_completion_and_no_color(cpu):
    assert __version__ in cpu.run("--version").stdout
    cpu.rebuild("--name", "tile-64")
    for words, expected in (("reb", "rebuild"), ("use ti", "tile-64"), ("rebuild _", "_C")):
        completing = {"_BUILDKIT_COMPLETE": "bash_complete", "COMP_WORDS": f"buildkit {words}"}
        assert cpu.run(**completing, COMP_CWORD=str(len(words.split()))).stdout == f"plain,{expected}\n"
    on_terminal = [
        sys.executable,
        "-c",
        "import pty, sys; pty.spawn([sys.executable, '-m', 'buildkit', 'status'])",
    ]
    assert "\x1b[" in cpu.run(command=on_terminal).stdout
    assert "\x1b[" not in cpu.run(command=on_terminal, NO_COLOR="1").stdout
