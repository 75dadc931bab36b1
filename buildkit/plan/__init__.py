"""What a rebuild has to do, and why."""
