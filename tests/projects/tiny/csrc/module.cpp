// This much of the stable ABI spares each test <Python.h>, which takes as long as the rest of its build.
#ifndef Py_PYTHON_H
struct PyModuleDef { long base[5]; const char* name; void* rest[7]; };
extern "C" void* PyModule_Create2(PyModuleDef*, int abi);
#define PyModule_Create(definition) PyModule_Create2(definition, 3)
#define PyModuleDef_HEAD_INIT {1}
#define PyMODINIT_FUNC extern "C" __attribute__((visibility("default"))) void*
#endif

#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
#define QUOTE(name) #name
#define TEXT(name) QUOTE(name)

PyMODINIT_FUNC INIT(NAME)() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, TEXT(NAME)};
  return PyModule_Create(&module);
}
