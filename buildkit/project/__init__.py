"""Config, presets and the toolchain, resolved into a `Project`."""
