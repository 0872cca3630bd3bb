"""The tensors in a file that `torch.save` wrote, as NumPy arrays."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from framebank.pipeline.exchange.reading.item_batches import check_size

TORCH_SUFFIXES = (".pt", ".pth")


def torch_arrays(file: Path) -> np.ndarray | dict[str, Any]:
    """Return a file's tensor, or the tensors, numbers, texts and lists of those in its dict.

    PyTorch's `weights_only` builds nothing else, so no code in the file is run.
    """
    import torch

    try:
        # The format from before PyTorch 1.6 is no zip, and cannot be mapped.
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        cause = "is damaged, or holds objects other than tensors, which are never loaded"
        raise ValueError(f"{file.name} {cause}; save a tensor, or a dict of tensors") from error

    def as_array(value: Any) -> np.ndarray | None:
        if isinstance(value, torch.Tensor):
            if value.is_floating_point() and value.dtype not in (torch.float16, torch.float32, torch.float64):
                check_size(4 * value.numel())
                value = value.float()  # NumPy has no bfloat16
            return value.numpy(force=True)
        cells = value if isinstance(value, list | tuple) else [value]
        return np.array(value) if all(isinstance(cell, str | int | float) for cell in cells) else None

    if isinstance(content, dict):
        return {str(name): array for name, value in content.items() if (array := as_array(value)) is not None}
    if (array := as_array(content)) is None:
        raise ValueError(f"{file.name} holds a {type(content).__name__}; save one tensor, as torch.stack makes")
    return array
