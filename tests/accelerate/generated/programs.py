"""A program and its edits, from a seed."""

import random
from typing import NamedTuple

from tests.accelerate.generated import features

RUNTIME = """#pragma once
#ifdef __HIP__
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define BOTH __attribute__((host, device))
#define KERNEL(name, value) __global__ void name(int* x) { *x = value; }
struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void*, dim3, dim3, void**, unsigned long, struct ihipStream_t*);
extern "C" int __hipPushCallConfiguration(dim3, dim3, unsigned long = 0, struct ihipStream_t* = 0);
extern "C" int hipMemcpyToSymbol(const void*, const void*, unsigned long);
#elif defined(__CUDACC__)
#define BOTH __host__ __device__
#define KERNEL(name, value) __global__ void name(int* x) { *x = value; }
#define hipMemcpyToSymbol cudaMemcpyToSymbol
#define __builtin_amdgcn_s_barrier __syncthreads
#else
#define BOTH
#define KERNEL(name, value)
#endif
"""
GUARDS = [("#pragma once\n", ""), ("#ifndef NAME_H\n#define NAME_H\n", "#endif\n")]
TWO_ARCHS = "-gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=[sm_90,compute_90]"
INLINE_ALL = ["-mllvm", "-amdgpu-early-inline-all=true", "-mllvm", "-amdgpu-function-calls=false"]


class Part(NamedTuple):
    feature: object
    seed: int
    value: int
    home: str  # The file that gets its early code.


class Program(NamedTuple):
    language: str  # hip, cuda, clang or gcc
    flags: list
    parts: list
    layout: int
    blank_lines: int = 0

    @property
    def source(self):
        return {"hip": "main.hip", "cuda": "main.cu"}.get(self.language, "main.cpp")

    def files(self):
        """By path from the work dir; `../library` lies outside it."""
        pick = random.Random(self.layout).choice
        code = dict.fromkeys(["library", "header", "source", "before", "between", "late"], "")
        for part in self.parts:
            piece = part.feature(random.Random(part.seed).choice, f"f{part.seed}", part.value)
            code[part.home] += piece.early + "\n"
            for slot in ("before", "between", "late"):
                code[slot] += getattr(piece, slot)

        def guarded(name, text):
            start, end = pick(GUARDS)
            return start.replace("NAME", name) + text + end

        # The last library has no guard, so it shows how often it was included.
        opening = f"{code['before']}#include <runtime.h>\n#include <library.h>\n{code['between']}"
        opening += pick(["", "#include <again.h> // counted\n"])
        place, padding = pick(["source", "header", "nested"]), "\n" * self.blank_lines
        first = {"source": "", "header": opening, "nested": '#include "inner/opening.h"\n'}[place]
        hipified = pick(["", '#include "runtime.h"\n'])
        header = hipified + guarded("OWN", first + padding + code["header"])
        source = f'// A generated program.\n{padding}{opening * (place == "source")}#include "own.h"\n'
        source += pick(["", '#include "own.h"\n']) + f"{code['source']}#include <again.h>\n{code['late']}"
        return {
            "../library/runtime.h": RUNTIME,
            "../library/library.h": guarded("LIBRARY", code["library"]),
            "../library/again.h": "#ifdef AGAIN\nint included_again = 1;\n#endif\n#define AGAIN\n",
            "src/inner/opening.h": guarded("OPENING", opening),
            "src/own.h": header,
            f"src/{self.source}": source,
        }


def versions(seed, edits, language=None):
    """The program, and then what each edit makes of it."""
    chance = random.Random(seed)
    language = language or chance.choice(["hip"] * 4 + ["clang", "gcc"])

    def new_part():
        feature = chance.choice({"hip": features.HIP, "cuda": features.CUDA}.get(language, features.CXX))
        home = chance.choice(["library", "library", "header", "source"])
        return Part(feature, chance.randrange(1 << 30), chance.randrange(2, 9), home)

    options = [["-O2", "-O3"], ["-std=gnu++17", "-std=gnu++20"], ["", "", "", "-g", "-gline-tables-only"]]
    options += [["", "", "", "-ffast-math"]]
    if language == "hip":
        options += [[f"--offload-arch={arch}" for arch in ("gfx90a", "gfx90a", "gfx906", "gfx1030")]]
        options += [["", "", " ".join(INLINE_ALL)], ["", "", "", "--offload-new-driver"]]
    if language == "cuda":
        options = [
            ["-O2", "-O3"],
            ["-std=c++17", "-std=c++20"],
            ["", "", "-g", "-lineinfo"],
            ["", "--use_fast_math"],
        ]
        options += [["-arch=sm_80", "-arch=sm_90", TWO_ARCHS, f"{TWO_ARCHS} --threads 2"]]
    flags = " ".join(map(chance.choice, options)).split()
    if language == "gcc":
        flags = [flag.replace("-gline-tables-only", "-g1") for flag in flags]
    program = Program(
        language, flags, [new_part() for _ in range(chance.randint(2, 4))], chance.randrange(1 << 30)
    )
    if edits and language in ("hip", "clang"):
        program = program._replace(
            parts=[*program.parts, Part(features.after_a_template, seed + (1 << 30), 2, "library")]
        )
    if edits and language == "hip":
        extra = random.Random(-seed).choice(features.ACROSS_KERNELS)
        program = program._replace(parts=[*program.parts, Part(extra, seed + (1 << 31), 2, "library")])
        # An edit that some pass may make nothing of.
        dormant = Part(features.dormant_code, seed, 2, chance.choice(["header", "source"]))
        yield program._replace(parts=[*program.parts, dormant])
        program = program._replace(parts=[*program.parts, dormant._replace(value=3)])
    yield program
    for _ in range(edits):
        parts, at = list(program.parts), chance.randrange(len(program.parts))
        edit = chance.choice(["value", "value", "add", "replace", "lines"])
        if edit == "value":
            parts[at] = parts[at]._replace(value=parts[at].value + 1)
        elif edit != "lines":
            parts[at : at + (edit == "replace")] = [new_part()]
        program = program._replace(parts=parts, blank_lines=program.blank_lines + 3 * (edit == "lines"))
        yield program
