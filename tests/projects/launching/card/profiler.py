"""Stands in for a card's profiler and for its vendor's tools: there are two idle cards, both the CPU."""

import ctypes
from types import SimpleNamespace

import torch


def install(runtime):
    take_launches = ctypes.CDLL(runtime).take_launches
    take_launches.restype = ctypes.c_char_p

    class Profile:
        def __init__(self, **options):
            self.kineto_results = self

        def __enter__(self):
            take_launches()
            return self

        def __exit__(self, *error):
            self.launched = take_launches().decode().split()

        def events(self):
            card = SimpleNamespace(name="CUDA")
            plain = {
                "start_ns": int,
                "duration_ns": int,
                "is_user_annotation": bool,
                "device_type": lambda: card,
            }
            return [SimpleNamespace(name=name.strip, **plain) for name in self.launched]

    torch.autograd.profiler.profile = Profile
    torch.cpu.device_count, torch.cpu.current_device = lambda: 2, int
    torch.cpu.get_device_name, torch.cpu.utilization = lambda *_: "stand-in", lambda *_: 0
