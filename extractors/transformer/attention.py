"""Attention among the tokens of each picture or text of a batch.

Both functions take queries, keys and values, each as (batch, token, channel). If fewer than three tensors are given,
the last has the remaining projections side by side. A `mask` is true where a query sees a key, or is added to the
scores.
"""

import numpy as np
import torch
import torch.nn.functional as F

from framebank.extractors.linear import int16


def torch_attention(*projections: torch.Tensor, heads: int, mask: torch.Tensor | None = None) -> torch.Tensor:
    """Return the attention by torch, on any device and in any dtype."""
    *separate, last = projections
    joined = 3 - len(separate)
    by_head = [projection.unflatten(-1, (heads, -1)).transpose(1, 2) for projection in separate]
    last = last.unflatten(-1, (joined * heads, -1)).transpose(1, 2)
    by_head += last.chunk(joined, 1) if joined > 1 else [last]
    query, key, value = by_head
    return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)


def kernel_attention(*projections: torch.Tensor, heads: int, mask: torch.Tensor | None = None) -> torch.Tensor:
    """Return the attention by framebank's C extension, of contiguous fp32 tensors.

    Keys and values must be in one tensor, and a mask must have a number for each head, query and key.
    """
    queries, keys_and_values = projections[0].numpy(), projections[-1].numpy()
    (pictures, query_count, _), (_, key_count, joined_width) = queries.shape, keys_and_values.shape
    out = np.empty((pictures, query_count, joined_width // (4 - len(projections))), np.float32)
    bias = b"" if mask is None else mask.numpy()
    sizes = (pictures, query_count, key_count, heads)
    int16.kernel.attend_all(
        queries, keys_and_values, bias, out, *sizes, str(int16.instruction_set()), torch.get_num_threads()
    )
    return torch.from_numpy(out)
