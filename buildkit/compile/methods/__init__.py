"""The ways to compile one source. `api` says what each must offer; `accelerator`, above, chooses."""
