"""Exporting a head's embeddings."""

from framebank.options.exchange import ExportOptions


def export_head(options: ExportOptions) -> int:
    """Write the embeddings that a head gives the videos or shots of a store. Returns how many."""
    raise NotImplementedError
