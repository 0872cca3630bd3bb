"""Scaling vectors to length 1."""

import numpy as np

# Shorter than any row in fp16 that is not all zeros.
_NO_LENGTH = 1e-12


def inverse_lengths(vectors: np.ndarray) -> np.ndarray:
    """Return the factor that scales each float32 vector to length 1, which is 0 for a vector of zeros."""
    lengths = np.sqrt(np.vecdot(vectors, vectors))
    return (lengths > _NO_LENGTH) / np.maximum(lengths, _NO_LENGTH)


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """Return the vectors in float32, each scaled to length 1."""
    vectors = np.ascontiguousarray(vectors, np.float32)
    return vectors * inverse_lengths(vectors)[..., None]
