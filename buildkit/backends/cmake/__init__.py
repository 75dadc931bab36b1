"""The backend for projects that CMake builds."""
