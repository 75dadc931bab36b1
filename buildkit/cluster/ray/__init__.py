"""The link to a Ray cluster. It runs in the service's Python, whose Ray is the cluster's."""
