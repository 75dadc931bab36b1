"""On the PYTHONPATH of a program that is recorded, so that each of its Python processes starts the recorder."""
