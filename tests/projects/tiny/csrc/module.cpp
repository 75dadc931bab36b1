#include <Python.h>

#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
#define QUOTE(name) #name
#define TEXT(name) QUOTE(name)

PyMODINIT_FUNC INIT(NAME)() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, TEXT(NAME)};
  return PyModule_Create(&module);
}
