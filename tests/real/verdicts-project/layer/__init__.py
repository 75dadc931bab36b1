"""A layer of a model, served as vLLM would serve it."""
