// Spares each test the C++ library's <cmath>, which is most of this compile.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <Python.h>

#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
#define QUOTE(name) #name
#define TEXT(name) QUOTE(name)

PyMODINIT_FUNC INIT(NAME)() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, TEXT(NAME)};
  return PyModule_Create(&module);
}
