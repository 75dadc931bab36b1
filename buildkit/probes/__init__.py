"""Scripts that the service's Python runs. They import nothing of buildkit."""
