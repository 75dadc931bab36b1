"""A build that leaves its checkout: as one file for `use`, or as a wheel."""
