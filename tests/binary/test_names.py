"""Kernels' names, from a real compiler and a real demangler."""

import subprocess

import pytest

from buildkit.binary.names import demangle, family, signature

SOURCE = """
#include <type_traits>
template <class T> struct Vector { static constexpr bool exists = true; static constexpr int size = 4; };
namespace vllm {
template <class T, int width> std::enable_if_t<(width > 0) && Vector<T>::exists> fused(T*, int) {}
template <class T, int width> std::enable_if_t<Vector<T>::size < width || (width >> 1) >= 2> narrow(T*) {}
template <class T> auto deduced(T* x) -> decltype(void(x[0] < x[1])) {}
template <class T, class F> void apply(void (*)(T), F) {}
namespace { [[gnu::used]] void hidden(_Float16*) {} }
}
void gemm_reference(char*, int) {}
extern "C" void plain() {}
template void vllm::fused<float, 8>(float*, int);
template void vllm::narrow<unsigned char, 8>(unsigned char*);
template void vllm::deduced<long long>(long long*);
void launch() { vllm::apply<int>(nullptr, [](float) {}); }
"""
EXPECTED = {
    "vllm::fused": "vllm::fused<float, 8>",
    "vllm::narrow": "vllm::narrow<unsigned char, 8>",
    "vllm::deduced": "vllm::deduced<long long>",
    "vllm::hidden": "vllm::hidden",
    "gemm_reference": "gemm_reference",
    "plain": "plain",
    "launch": "launch",
}


@pytest.mark.parametrize("compiler", ["g++", "clang++-19"])
def test_a_name_is_the_same_from_its_mangled_and_its_demangled_form(compiler, tmp_path):
    subprocess.run(
        [compiler, "-xc++", "-c", "-", "-o", tmp_path / "k.o"], input=SOURCE, text=True, check=True
    )
    mangled = subprocess.check_output(["nm", "-j", "--defined-only", tmp_path / "k.o"], text=True).split()
    plain = demangle(mangled)
    assert set(map(family, mangled)) == {*EXPECTED, "vllm::apply"}
    assert list(map(family, plain)) == list(map(family, mangled))
    for name in plain:
        if not name.startswith("_Z") and family(name) in EXPECTED:
            assert signature(name) == signature(f"{name} [clone .kd]") == EXPECTED[family(name)]
