"""What all backends share: running a Ninja file through the shim, so that nothing in it is stale."""
