"""The way to the other nodes of a Ray cluster: what is asked of them, and the link that carries it."""
