"""Timed runs, kept out of the tests. docs/benchmarks.md has their figures."""
