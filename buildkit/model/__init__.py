"""The frozen values that the steps hand on. No I/O."""
