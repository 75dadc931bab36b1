"""CMake, hipify, Ninja and ccache."""
