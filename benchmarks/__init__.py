"""Benchmarks. Each prints ratios taken in one run. See `docs/reference/performance.md`."""
