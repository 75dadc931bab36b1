"""What Ninja runs for each compile: it asks ccache, and writes a receipt of all that the compile read."""
