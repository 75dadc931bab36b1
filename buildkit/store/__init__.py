"""What `.buildkit/` holds: records and files."""
