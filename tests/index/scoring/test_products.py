"""The checksums that search compares rows with."""

import numpy as np
import pytest

from framebank.index.scoring.products import checks
from framebank.pipeline.store.row_reader import PickedRows, row_checks


@pytest.mark.parametrize("width", [3, 4, 6, 36, 512])
def test_the_checks_of_scattered_rows_are_numpys(width):
    random = np.random.default_rng(0)
    # A shard's rows need not be aligned to words.
    matrix = random.integers(1 << 16, size=1 + 5000 * width, dtype=np.uint16)[1:].view(np.float16).reshape(-1, width)
    numbers = np.flatnonzero(random.random(5000) < 0.6)
    np.testing.assert_array_equal(checks(PickedRows(matrix, numbers)), row_checks(matrix[numbers]))
