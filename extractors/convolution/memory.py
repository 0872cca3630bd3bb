"""The arrays that the kernel fills."""

import math
import threading
import weakref

import numpy as np

_LINE_FLOATS = 16
# From this size on, glibc always gives memory back to the system when it is freed.
_LARGE_FLOATS = (32 << 20) // 4


def new_array(shape: tuple[int, ...]) -> np.ndarray:
    """Return an array that begins at a cache line. Unlike torch, NumPy asks for huge pages, which fault in faster."""
    memory = np.empty(math.prod(shape) + _LINE_FLOATS, np.float32)
    first = -memory.ctypes.data // 4 % _LINE_FLOATS
    return memory[first : first - _LINE_FLOATS].reshape(shape)


class Recycler:
    """Uses the memory of a network's large outputs again, since fresh pages can take longer than the layer itself."""

    def __init__(self) -> None:
        self._spares: list[np.ndarray] = []
        self._taking = threading.Lock()

    def array(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return an array whose memory comes back here once nothing refers to it."""
        size = math.prod(shape)
        if size < _LARGE_FLOATS:
            return new_array(shape)
        memory = self._take(size)
        # Views of an array that was made from a buffer keep that array alive, and not only the memory's owner.
        array = np.frombuffer(memory.data, np.float32, size)
        weakref.finalize(array, self._spares.append, memory)
        return array.reshape(shape)

    def _take(self, size: int) -> np.ndarray:
        """Return the smallest spare that fits. If none does, all are freed, so no more are kept than were in use."""
        with self._taking:
            fitting = [(len(spare), place) for place, spare in enumerate(self._spares) if len(spare) >= size]
            if fitting:
                return self._spares.pop(min(fitting)[1])
            self._spares.clear()
        return new_array((size,))
