"""What Ninja runs around each compile. Imports nothing else of buildkit."""
