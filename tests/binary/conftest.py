"""Compiles small libraries with the real compilers."""

import hashlib
import itertools
import subprocess

import pytest


@pytest.fixture(scope="session")
def compile_library(shared, hip_sdk):
    """Each library is made once for all workers, in a folder of its own; `compiler` is hip, clang or gcc."""
    clang = hip_sdk / "lib/llvm/bin/clang++"
    commands = {
        "hip": [clang, f"--rocm-path={hip_sdk}", "-x", "hip", "-nogpuinc", "-nogpulib", "-no-hip-rt"],
        "clang": [clang],
        "gcc": ["g++"],
    }
    # All that the sources need of HIP's headers, which take seconds to parse.
    prelude = """
        #define __global__ __attribute__((global))
        #define __device__ __attribute__((device))
        #define __shared__ __attribute__((shared))
        #define LANE __builtin_amdgcn_workitem_id_x()
        struct dim3 { unsigned x, y, z; };
        extern "C" int hipLaunchKernel(const void*, dim3, dim3, void**, unsigned long, void*);
    """

    def compile_library(compiler, sources, *flags):
        if compiler == "hip" and not any(flag.startswith("--offload-arch") for flag in flags):
            flags += ("--offload-arch=gfx90a",)
        key = hashlib.sha256(repr((compiler, sources, flags)).encode()).hexdigest()[:16]
        with shared(f"library-{key}") as folder:
            library, paths = folder / "library.so", []
            if not library.exists():
                for number, source in enumerate([sources] if isinstance(sources, str) else sources):
                    paths.append(folder / f"unit{number}.cpp")
                    paths[-1].write_text((prelude if compiler == "hip" else "") + source)
                command = [*commands[compiler], "-O2", "-fPIC", "-shared", *flags]
                subprocess.run([*command, *paths, "-o", library], check=True)
        return library

    return compile_library


@pytest.fixture(scope="session")
def with_section(tmp_path_factory, compile_library):
    """A library whose named section holds these bytes."""
    root, numbers = tmp_path_factory.mktemp("sections"), itertools.count()

    def with_section(name, content):
        blob = root / f"{next(numbers)}.bin"
        blob.write_bytes(content)
        library, plain = blob.with_suffix(".so"), compile_library("gcc", "int answer() { return 42; }")
        subprocess.run(["objcopy", f"--add-section={name}={blob}", plain, library], check=True)
        return library

    return with_section
