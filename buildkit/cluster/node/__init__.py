"""What a node of the cluster runs. It is the same installer and the same gates, with no checkout."""
