"""Is an edit still right, and is it faster: recording calls, replaying them on two builds, and sweeps."""
