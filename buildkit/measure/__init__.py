"""A against B: the turns, the noise, and the figures that benchmarks and profilers give."""
