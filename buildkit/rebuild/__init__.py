"""From the checkout to an installed build. Start at `pipeline`."""
