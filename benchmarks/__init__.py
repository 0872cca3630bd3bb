"""Speed, as ratios within one run. docs/results.md has the figures."""
