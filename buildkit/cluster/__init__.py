"""All that knows of other nodes. `node/` is what they run, and `ray/` runs in the service's Python."""
