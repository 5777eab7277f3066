"""The parts of `benchmarks.rough_day`."""
