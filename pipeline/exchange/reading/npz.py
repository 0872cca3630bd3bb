"""Looking at the arrays of .npy and .npz files without reading them."""

import io
import math
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

ARRAY_SUFFIXES = (".npy", ".npz")
# NumPy refuses a longer header too, but only after reading it.
_MAX_HEADER_BYTES = 16384


@dataclass(frozen=True)
class PackedArray:
    """An array of which only the header has been read. `np.asarray` reads the rest."""

    file: Path
    member: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        """Return the size that the array would have in memory."""
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with zipfile.ZipFile(self.file) as archive, archive.open(self.member) as stream:
            return np.asarray(npy.read_array(stream, allow_pickle=False), dtype)


def mapped_array(file: Path) -> np.ndarray:
    """Map an .npy file's array into memory."""
    try:
        # Of a Path, NumPy would first resolve every folder.
        return npy.open_memmap(str(file), "r").view(np.ndarray)
    except ValueError as error:
        if "Python objects" in str(error):
            raise ValueError(
                f"{file.name} is pickled, and is never loaded; save an array of numbers or of text"
            ) from error
        raise


def packed_arrays(file: Path) -> dict[str, Any]:
    """List the arrays of an .npz file by name."""
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for member in archive.namelist():
            if member.endswith(".npy"):
                with archive.open(member) as stream:
                    header = io.BytesIO(stream.read(_MAX_HEADER_BYTES))
                if npy.read_magic(header) == (1, 0):
                    shape, _, dtype = npy.read_array_header_1_0(header)
                else:
                    shape, _, dtype = npy.read_array_header_2_0(header)
                arrays[member.removesuffix(".npy")] = PackedArray(file, member, shape, dtype)
    return arrays
