"""Numbers that users set in environment variables."""

import math
import os

from framebank.errors import FramebankError


def setting(name: str, default: float) -> float:
    """Return the number in an environment variable."""
    text = os.environ.get(name) or str(default)
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise FramebankError(f"{name} must be a number such as {default:g}, not {text!r}")
