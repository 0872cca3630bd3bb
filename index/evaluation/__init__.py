"""The measures that evaluations report."""
