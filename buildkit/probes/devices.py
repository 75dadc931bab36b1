"""Lists the devices that torch sees, with their archs."""

import importlib
import json
import sys

import torch

if __name__ == "__main__":
    question = json.load(sys.stdin)
    for module in question["imports"]:
        importlib.import_module(module)
    backend = getattr(torch, question["type"])
    devices = []
    for index in range(backend.device_count() if hasattr(backend, "get_device_properties") else 0):
        # DTK's torch has been seen to hang on anything but an integer here.
        card = backend.get_device_properties(index)
        # CUDA builds have gcnArchName too, holding the card's name.
        arch = card.gcnArchName.split(":")[0] if torch.version.hip else f"{card.major}.{card.minor}"
        devices.append({"name": card.name, "arch": arch})
    answer = {"devices": devices, "cxx11_abi": bool(torch.compiled_with_cxx11_abi())}
    print("\nbuildkit-answer", json.dumps(answer))
