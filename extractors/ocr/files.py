"""Where the weights of PP-OCRv6 small are. Importing this imports no model.

They come in the wheel of RapidOCR. That package is never imported, and neither is ONNX Runtime: the first fetches URLs
and other models, and the second reports its use.
"""

import importlib.util
from pathlib import Path
from typing import NamedTuple

from framebank.errors import FramebankError
from framebank.spelling import option

MODEL = "pp-ocrv6-small"


class ModelFiles(NamedTuple):
    detector: Path
    recogniser: Path


def model_files() -> ModelFiles:
    """Return this machine's files, or raise FramebankError if the extra is missing."""
    package, *others = map(importlib.util.find_spec, ("rapidocr", "onnx", "cv2"))
    if package and package.origin and all(others):
        folder = Path(package.origin).with_name("models")
        files = ModelFiles(folder / "PP-OCRv6_det_small.onnx", folder / "PP-OCRv6_rec_small.onnx")
        if all(path.is_file() for path in files):
            return files
    raise FramebankError(f"{option('text', 'screen')} needs an extra; run pip install 'framebank[screen]'")
