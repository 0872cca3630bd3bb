"""Programs that measure speed, as ratios within one run, and quality. docs/results.md has the figures.

Real videos and annotations are read from ../shared/data, or from the folder that FRAMEBANK_BENCHMARK_DATA names.
tests/benchmarks/test_smoke.py runs each program at a tiny size.
"""
