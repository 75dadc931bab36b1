"""Gate 5 finds each cache where its owner keeps it, and its command clears only the cache."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from buildkit.install import jit_caches
from buildkit.verify import jit

TORCH = "from torch._inductor.runtime.cache_dir_utils import default_cache_dir; print(default_cache_dir())"


def findings(monkeypatch, home, package):
    work = SimpleNamespace(path=home / "work/cpu")
    project = SimpleNamespace(package=package, package_place=home / "site" / package, work=work)
    monkeypatch.setattr(jit, "last_edit", lambda *_: (2**31, "settings.py"))
    return list(
        jit.judge(SimpleNamespace(project=project), None, {"HOME": str(home), "TMPDIR": str(home)}, [])
    )


@pytest.mark.parametrize(
    ("package", "entries", "status"),
    [
        ("vllm", [".cache/vllm/torch_compile_cache/ab/rank_0_0/inductor_cache/fxgraph/x.bin"], "unproven"),
        ("vllm", [".cache/vllm/rocm_segmented_attention/triton/AB/kernel.ttir"], "fail"),
        ("aiter", ["site/aiter/jit/build/module_x/build/module_x.so", "site/aiter/jit/module_x.so"], "fail"),
        ("aiter", [".aiter/jit/build/module_x/build/module_x.so", ".aiter/jit/module_x.so"], "fail"),
    ],
)
def test_an_older_entry_is_found_and_cleared(tmp_path, monkeypatch, package, entries, status):
    others = [tmp_path / "site/aiter/jit/core.py", tmp_path / ".cache/vllm/assets/image.png"]
    for path in (*others, *(tmp_path / each for each in entries)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'loc("/site/{package}/kernel.py")')
    (finding,) = findings(monkeypatch, tmp_path, package)
    assert finding.status == status
    subprocess.run(re.search("`(rm .*)`", finding.fix)[1], shell=True, check=True)
    assert all(map(os.path.exists, others)) and not any((tmp_path / each).exists() for each in entries)
    assert not findings(monkeypatch, tmp_path, package)


@pytest.mark.slow
def test_torch_compile_s_folder_is_the_one_that_torch_names(tmp_path):
    env = {"TMP": str(tmp_path), "USER": "corp\\ann"}
    (cache,) = (each for each in jit_caches.CACHES if each.owner == "torch.compile")
    (ours,) = jit_caches.folders_of(cache, env, SimpleNamespace(package_place=""))
    assert subprocess.check_output([sys.executable, "-c", TORCH], env=env, text=True) == f"{ours}\n"
