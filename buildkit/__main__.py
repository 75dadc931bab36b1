"""`python -m buildkit`."""

from buildkit.cli import main

main()
