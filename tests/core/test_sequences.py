"""After any sequence of changes, rebuild fails as a clean build does, or installs the code that one gives.

The oracle is bare CMake in a new folder, with no cache and nothing of buildkit. SEQUENCE_STEPS=500
runs it long, and SEQUENCE_SEED tries other sequences.
"""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from itertools import count
from pathlib import Path

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from buildkit.binary.compare import compare
from tests.workspace import contents

STEPS = int(os.environ.get("SEQUENCE_STEPS", "24"))
SEED = int(os.environ.get("SEQUENCE_SEED", "1"))
TOOLS = Path(sys.executable).parent
SOURCES = [
    "csrc/rocm/gemm.cu",
    "csrc/rocm/attention.cu",
    "csrc/tuning.h",
    "csrc/device_only.h",
    "csrc/cuda_compat.h",
]
# Where a header may lie and still be found, or shadow another.
PLACES = ["csrc/tuning.h", "csrc/rocm/tuning.h", "csrc/device_only.h", "csrc/rocm/device_only.h"]
MODULES = ["tiny/ops.py", "tiny/extra.py", "tiny/layers/linear.py", "tiny/more/deep.py"]
MARKS = st.integers(100, 103)
THEN_REBUILD = st.sampled_from([True, False])


def sources(folder):
    return {path: data for path, (data, *_) in contents(folder).items() if not path.endswith((".pyc", ".so"))}


def clean_build(workspace, sdk, folder):
    """The library, or None if the build fails."""
    shutil.copytree(workspace.checkout, folder / "src", ignore=shutil.ignore_patterns(".git", ".buildkit"))
    variables = workspace.settings["cmake"] | {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_HIP_COMPILER": sdk / "lib/llvm/bin/clang++",
        "CMAKE_HIP_COMPILER_ROCM_ROOT": sdk,
        "CMAKE_HIP_PLATFORM": "amd",
        "CMAKE_HIP_ARCHITECTURES": "gfx90a",
        "Python_EXECUTABLE": workspace.python,
        "VLLM_TARGET_DEVICE": "rocm",
    }
    env = {"PATH": f"{TOOLS}:{os.environ['PATH']}", "ROCM_PATH": str(sdk)}
    env["PYTORCH_ROCM_ARCH"] = ";".join(workspace.settings["arch"])
    for arguments in (
        ["-GNinja", "-Ssrc", "-Bbuild", *(f"-D{name}={value}" for name, value in variables.items() if value)],
        ["--build", "build", "--target", "_rocm_C"],
    ):
        if subprocess.run([TOOLS / "cmake", *arguments], cwd=folder, env=env, capture_output=True).returncode:
            return None
    return folder / "build/_rocm_C.abi3.so"


def test_any_sequence_of_changes_installs_what_a_clean_build_gives(workspace, hip_sdk, tmp_path, capsys):
    tally, oracle, numbers = Counter(), {}, count()

    class Session(RuleBasedStateMachine):
        @initialize(accelerate=st.sampled_from(["kernels", "exact", "off"]))
        def start(self, accelerate):
            self.w = workspace(f"w{next(numbers)}", sdk=hip_sdk, accelerate=accelerate)
            self.w.make_headers_heavy()
            self.w.git("branch", "other")
            self.check()

        def existing(self, paths):
            return [path for path in paths if (self.w.checkout / path).exists()]

        def stepped(self, then_rebuild):
            tally["steps"] += 1
            if then_rebuild:
                self.check()

        @rule(
            which=st.integers(0, 20),
            mark=MARKS,
            times=st.sampled_from(["now", "old", "kept"]),
            go=THEN_REBUILD,
        )
        def edit(self, which, mark, times, go):
            files = [
                *(self.w.checkout / path for path in self.existing(SOURCES + PLACES)),
                self.w.outside / "sdk.h",
            ]
            path = files[which % len(files)]
            before = path.stat().st_mtime_ns
            path.write_text(re.sub(r"MARK\(\d+\)", f"MARK({mark})", path.read_text(), count=1))
            if times != "now":
                os.utime(path, ns=(before, before if times == "kept" else 10**18))
            self.stepped(go)

        @rule(which=st.integers(0, 1), copy=st.booleans(), go=THEN_REBUILD)
        def move_or_shadow_a_header(self, which, copy, go):
            pair = PLACES[2 * which : 2 * which + 2]
            source = next(iter(self.existing(pair)), None)
            target = pair[source == pair[0]]
            text = (
                (self.w.checkout / source).read_text()
                if source
                else "#define TILE MARK(9)\n#define WAVE MARK(9)\n"
            )
            self.w.write(target, re.sub(r"MARK\(\d+\)", "MARK(104)", text) if copy else text)
            if source and not copy:
                (self.w.checkout / source).unlink()
            self.stepped(go)

        @rule(path=st.sampled_from([*PLACES, *MODULES, "csrc/cuda_compat.h"]), go=THEN_REBUILD)
        def delete_or_bring_back(self, path, go):
            if self.existing([path]):
                (self.w.checkout / path).unlink()
            else:
                self.w.git("checkout", "v1.0", "--", "csrc", "tiny")
            self.stepped(go)

        @rule(path=st.sampled_from(MODULES), value=MARKS, go=THEN_REBUILD)
        def write_python(self, path, value, go):
            self.w.write(path, f"VALUE = {value}\n")
            self.stepped(go)

        @rule(go=THEN_REBUILD)
        def switch_branch(self, go):
            self.w.commit()
            self.w.git("checkout", "-q", "other" if "* main" in self.w.git("branch") else "main")
            self.stepped(go)

        @rule(
            setting=st.sampled_from(
                [
                    *({"arch": archs} for archs in (["gfx90a"], ["gfx906", "gfx90a"])),
                    *({"cmake": {"CMAKE_HIP_FLAGS_RELEASE": flags}} for flags in ("-O1", None)),
                    *({"accelerate": mode} for mode in ("off", "exact", "kernels")),
                ]
            ),
            go=THEN_REBUILD,
        )
        def configure(self, setting, go):
            self.w.configure(**setting)
            self.stepped(go)

        @rule(
            command=st.sampled_from([["rollback"], ["use", "1"], ["restore"], ["gc", "--keep", "1"], None]),
            go=THEN_REBUILD,
        )
        def change_the_environment(self, command, go):
            if command:
                assert self.w.run(*command, code=None).returncode in (0, 2)
            else:
                self.w.install_wheel()
            self.stepped(go)

        def check(self):
            w = self.w
            state = (
                sources(w.checkout / "csrc"),
                sources(w.outside),
                w.settings["arch"],
                w.settings["cmake"].get("CMAKE_HIP_FLAGS_RELEASE"),
            )
            key = repr([sorted(part.items()) if isinstance(part, dict) else part for part in state])
            if key not in oracle:
                oracle[key] = clean_build(w, hip_sdk, tmp_path / f"clean{len(oracle)}")
            before = contents(w.installed)
            report = w.rebuild(code=0 if oracle[key] else 1)
            tally["rebuilds"] += 1
            if oracle[key]:
                comparison = compare(w.library(), oracle[key])
                assert comparison.same and comparison.kernels, comparison
                assert sources(w.installed) == sources(w.checkout / "tiny")
            else:
                tally["failed as the clean build did"] += 1
                assert report["error"]["kind"] == "compile" and contents(w.installed) == before

    for round_ in count():
        run_state_machine_as_test(
            seed(SEED * 1000 + round_)(Session),
            settings=settings(
                # Hypothesis starts each run with its simplest example, which is no sequence at all.
                max_examples=2 if STEPS < 100 else 4,
                stateful_step_count=min(STEPS, 50),
                deadline=None,
                database=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            ),
        )
        if tally["steps"] >= STEPS:
            break
    with capsys.disabled():
        print(f"\nsequences: {dict(tally)}, against {len(oracle)} clean builds")
    assert tally["rebuilds"] >= STEPS // 4
