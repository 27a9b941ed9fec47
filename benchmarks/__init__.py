"""Measures accuracy, cost and growth, and writes the results into docs/benchmarks.md."""
