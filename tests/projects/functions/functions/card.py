"""Stands in for Triton's driver of a gfx942. Kernels are really compiled, and torch does what they would."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget


def launch(*arguments):
    out, x = arguments[9:11]
    out.copy_(x * 2 + 1)


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=int,
        get_current_stream=int,
        get_current_target=lambda: GPUTarget("hip", "gfx942", 64),
        launcher_cls=lambda *_: launch,
        utils=SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": 1 << 16},
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=int,
        ),
    )
)
