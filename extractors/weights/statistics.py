"""The mean and standard deviation of a model whose checkpoints differ in them, and their place in its digest.

A digest tells what made a feature's rows. A bare SHA-256 implies the statistics that `_implied` gives, since stores
hold such rows. Where the card chooses others, their name goes before it, as in `imagenet.771c4135...`.
"""

from dataclasses import replace

from framebank.extractors.base import Checkpoint, Statistics, loading


def sha256_in(digest: str) -> str:
    """Return a digest without the name of any statistics."""
    return digest.rpartition(".")[2]


def with_statistics(checkpoint: Checkpoint, stored_digest: str) -> Checkpoint:
    """Name the card's statistics in a checkpoint's digest, unless a store has made rows from these files already."""
    if not checkpoint.card.statistics:
        return checkpoint
    if sha256_in(stored_digest) == checkpoint.digest:
        return replace(checkpoint, digest=stored_digest)
    with loading(checkpoint.card.name, checkpoint.path):
        name, implied = _by_card(checkpoint).name, _implied(checkpoint)
    return checkpoint if name == implied else replace(checkpoint, digest=f"{name}.{checkpoint.digest}")


def statistics_of(checkpoint: Checkpoint) -> Statistics:
    """Return the statistics that a checkpoint's digest stands for."""
    name = checkpoint.digest.rpartition(".")[0] or _implied(checkpoint)
    return next(statistics for statistics in checkpoint.card.statistics if statistics.name == name)


def _by_card(checkpoint: Checkpoint) -> Statistics:
    from framebank.extractors.weights.state import read_state

    state = read_state(checkpoint.weights)
    *particular, usual = checkpoint.card.statistics
    fitting = (one for one in particular if one.tensor in state or checkpoint.digest.startswith(one.sha256))
    return next(fitting, usual)


def _implied(checkpoint: Checkpoint) -> str:
    """Name the statistics of irCSN's rows under a bare digest. Stored rows depend on this, so it must never change."""
    from framebank.extractors.weights.state import read_file, read_state

    if "blocks.0.conv.weight" in read_state(checkpoint.weights):
        return "pytorchvideo"
    return "imagenet" if "meta" in read_file(checkpoint.path) else "vmz"
