"""For the tests' workers: looking for garbage is a third of what it takes to import torch and exit."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
