"""The checkout: scanning it, copying it to local disk, and asking git about it."""
