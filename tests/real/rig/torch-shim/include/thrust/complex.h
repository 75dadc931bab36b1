#pragma once
#include <complex>
// c10::complex names thrust:: under __HIPCC__; the ROCm kernels never use it.
namespace thrust {
using namespace std;
template <class T> struct complex : std::complex<T> {
  using std::complex<T>::complex;
  constexpr complex(const std::complex<T>& z) : std::complex<T>(z) {}
};
}
