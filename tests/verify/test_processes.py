"""Gate 5 and the warning by pid, on real processes that map a real library."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from buildkit.install import loaded, old_processes
from buildkit.model.gate import conclude
from buildkit.verify.service import Services

PRELUDE = """
import ctypes, mmap, os, socket, sys, time
from setproctitle import setproctitle
def load(): return ctypes.CDLL(sys.argv[1])
def stay(*words): print(*words or ["ready"], flush=True); time.sleep(600)
"""


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """1 and 2 differ in code. 3 and 4 differ in a variable's value alone, and have no build ID."""
    folder = tmp_path_factory.mktemp("versions")
    kinds = [(2, 1, "sha1"), (3, 1, "sha1"), (4, 1, "none"), (4, 5, "none")]
    for number, (factor, value, build_id) in enumerate(kinds, 1):
        source = f"int value = {value}; int scale(int x) {{ return x * {factor} + value; }}"
        command = [
            "gcc",
            "-xc",
            "-",
            "-shared",
            "-fPIC",
            f"-Wl,--build-id={build_id}",
            "-o",
            folder / str(number),
        ]
        subprocess.run(command, input=source, text=True, check=True)
    return {number: folder / str(number) for number in (1, 2, 3, 4)}


class Site:
    def __init__(self, root, versions, spawn):
        self.package, self.versions, self.spawn = root / "site/toy", versions, spawn
        self.package.mkdir(parents=True)
        (self.package / "__init__.py").touch()
        self.library = self.package / "_C.abi3.so"
        self.install(1)

    def install(self, version):
        os.replace(shutil.copy(self.versions[version], self.package / "new"), self.library)
        self.installed_at = time.time()
        time.sleep(0.03)

    def start(self, code="load(); stay()", library=None):
        child = self.spawn(sys.executable, "-c", PRELUDE + code, library or self.library)
        time.sleep(0.03)
        return child

    def scene(self):
        libraries = [str(self.library)]
        extension = loaded.Extension(
            libraries, str(self.package), self.installed_at, lambda _: self.versions.items()
        )
        return Services(extension, libraries)

    def gate(self, pids=(), port=None):
        return conclude(5, self.scene().running(pids, port))

    def warnings(self):
        return old_processes.warnings(
            [str(self.library)],
            9,
            self.installed_at,
            str(self.package),
            known=lambda _: self.versions.items(),
        )


@pytest.fixture
def site(tmp_path, versions, spawn):
    return Site(tmp_path, versions, spawn)


def says(gate, status, *parts):
    assert gate.status == status, gate
    assert any(all(part in line for part in parts) for line in gate.evidence), gate


def test_no_process_is_no_proof(site):
    says(site.gate(), "unproven", "no process")


def test_a_replaced_library_fails_by_pid_and_names_the_build(site):
    child = site.start()
    says(site.gate(), "pass", f"pid {child.pid}")
    assert site.warnings() == []
    site.install(2)
    says(site.gate(), "fail", f"pid {child.pid}", "still runs build 1")
    (warning,) = site.warnings()
    assert f"pid {child.pid}" in warning and "still runs build 1" in warning


def test_identical_bytes_pass_though_the_file_is_deleted(site):
    site.install(2)
    child = site.start()
    site.install(2)
    with open(f"/proc/{child.pid}/maps") as maps:
        assert "_C.abi3.so (deleted)" in maps.read()
    says(site.gate(), "pass", f"pid {child.pid}")


@pytest.mark.parametrize("moved", ["toy/_C.abi3.so.bak", "toy.bak/_C.abi3.so", "~oy/_C.abi3.so"])
def test_a_library_that_was_moved_away_is_still_seen(site, moved):
    child = site.start()
    os.renames(site.library, site.package.parent / moved)
    site.install(2)
    says(site.gate(), "fail", f"pid {child.pid}", "still runs build 1")
    assert len(site.warnings()) == 1


def test_other_code_in_memory_fails_though_path_and_inode_match(site):
    """The state that overlayfs leaves when a mapped file is copied over, made without the right to mount."""
    child = site.start(
        "address = ctypes.cast(load().scale, ctypes.c_void_p).value\n"
        "ctypes.CDLL(None).mprotect(ctypes.c_void_p(address & ~4095), 4096, 7)\n"
        "ctypes.memset(address, 0x90, 1); stay()"
    )
    says(site.gate(), "fail", f"pid {child.pid}", "by its memory")


def test_a_change_to_a_variable_alone_never_passes(site):
    site.install(3)
    site.start()
    site.install(4)
    assert site.gate().status != "pass"


def test_python_files_replaced_under_a_process(site):
    child = site.start()
    (site.package / "layers.py").touch()
    site.installed_at = time.time()
    says(site.gate(), "fail", f"pid {child.pid}", "started before toy/layers.py changed")


def test_without_the_right_to_read_memory_the_inode_decides(site, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(loaded, "_in_memory", refuse)
    monkeypatch.setattr(loaded, "_by_mapped_file", lambda *_: (None, ""))
    site.start()
    says(site.gate(), "pass", "by its inode")
    os.utime(site.library)
    says(site.gate(), "unproven", "not all of it may be read")
    site.install(2)
    says(site.gate(), "fail", "by its inode")


def test_a_process_that_we_may_not_look_at_is_unproven(site):
    child = site.start("load(); ctypes.CDLL(None).prctl(4, 0); stay()")
    code = (
        "from buildkit.install import loaded; from buildkit.verify import service\n"
        f"extension = loaded.Extension([{str(site.library)!r}], {str(site.package)!r}, 0, lambda _: ())\n"
        f"print(*service.Services(extension, extension.libraries).running([{child.pid}], None))"
    )
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []
    said = subprocess.check_output([*powerless, sys.executable, "-c", code], text=True)
    assert f"status='unproven', text='we may not look at pid {child.pid}" in said
    assert "'fail'" not in said and "'pass'" not in said

    # That it is there says nothing of the card, and must not stop a benchmark.
    code = code.replace(f"running([{child.pid}], None)", "idle(None, [])")
    said = subprocess.check_output([*powerless, sys.executable, "-c", code], text=True)
    assert "as another user's: " in said and "'unproven'" not in said


def test_another_installation_counts_only_when_it_is_the_named_service(site, tmp_path):
    (tmp_path / "other/toy").mkdir(parents=True)
    child = site.start(library=shutil.copy(site.library, tmp_path / "other/toy"))
    assert site.gate().status == "unproven"
    says(site.gate([child.pid]), "fail", "another installation")


def test_every_listener_must_have_it_loaded(site, port):
    says(site.gate(port=port), "fail", "nothing listens")
    listen = f"server = socket.create_server(('127.0.0.1', {port}), reuse_port=True); "
    site.start(listen + "load(); stay()")
    assert site.gate(port=port).status == "pass"
    lacking = site.start(listen + "stay()")
    says(site.gate(port=port), "fail", f"pid {lacking.pid}", "has not loaded _C.abi3.so")


def test_every_worker_must_have_it_loaded(site):
    child = site.start(
        "if not os.fork(): setproctitle('TOY::Worker_TP1'); stay(os.getpid())\nload(); os.wait()"
    )
    says(site.gate([child.pid]), "fail", f"pid {child.said} (TOY::Worker_TP1) has not loaded")
    says(site.gate([2**22 + 1]), "fail", "there is no process")


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("--nnodes 2 --node-rank 0", "unproven"),
        ("-dp 4 --data_parallel_size_local=2", "unproven"),
        ("--distributed-executor-backend ray", "unproven"),
        ("--headless", "unproven"),
        ("--config {config}", "unproven"),
        ("-n 1 -dp 2 -dpl 2 --distributed-executor-backend mp", "pass"),
    ],
)
def test_a_service_that_spans_nodes_is_not_proven_by_this_one(site, tmp_path, options, status):
    (config := tmp_path / "serve.yaml").write_text("\ufeffnnodes: '2'  # two\r\n")
    child = site.start(f"load(); setproctitle('vllm serve model {options.format(config=config)}'); stay()")
    for gate in (site.gate([child.pid]), site.gate()):
        assert gate.status == status and ("[cluster]" in gate.hint) == (status == "unproven")


def test_an_orphaned_engine_fails_even_under_a_subreaper(site):
    child = site.start(
        "ctypes.CDLL(None).prctl(36, 1)\n"
        "if not os.fork():\n"
        "    load()\n"
        "    if not os.fork(): setproctitle('TOY::EngineCore'); stay(os.getppid(), os.getpid())\n"
        "time.sleep(600)"
    )
    server, engine = map(int, child.said.split())
    assert site.gate([server]).status == "pass"
    os.kill(server, signal.SIGKILL)
    while next(process for process in site.scene().table if process.pid == engine).parent != child.pid:
        time.sleep(0.01)
    says(site.gate(), "fail", f"pid {engine} (TOY::EngineCore) is an orphan")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("load()", "has the extension loaded"),
        ("setproctitle('python3 /venv/bin/toy serve model')", "belongs to a service"),
        ("setproctitle('python3 /venv/bin/toy bench serve')", "is a benchmark driver"),
        ("server = socket.create_server(('127.0.0.1', {port}))", "listens on port"),
        ("card = open('{node}')", "holds"),
    ],
)
def test_idle(site, port, tmp_path, code, reason):
    def about(child):
        findings = site.scene().idle(port, [f"{tmp_path}/card*"])
        return [finding for finding in findings if f"pid {child.pid} " in finding.text]

    (tmp_path / "card0").touch()
    assert not about(site.start("setproctitle('less toy serve.log'); stay()"))
    (finding,) = about(site.start(code.format(port=port, node=tmp_path / "card0") + "; stay()"))
    assert finding.status == "fail" and reason in finding.text


def test_with_no_such_process_the_warning_imports_nothing(tmp_path):
    code = (
        "import os, sys, typing, buildkit.install; before = set(sys.modules)\n"
        "from buildkit.install import old_processes\n"
        f"print(old_processes.warnings(['{tmp_path}/toy/_C.so'], 1, 0, '{tmp_path}/toy'),"
        " sorted(set(sys.modules) - before))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True)
        == "[] ['buildkit.install.old_processes']\n"
    )
