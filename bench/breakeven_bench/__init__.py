"""Load generation, benchmarks and offline analysis."""
