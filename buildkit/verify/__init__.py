"""The seven gates, from the edited source to the benchmark's results."""
