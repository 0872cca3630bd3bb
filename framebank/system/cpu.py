"""Which instruction sets this processor has."""

import torch


def cpu_has(capability: str) -> bool:
    """Return whether the processor has an instruction set, or False if this release of torch cannot tell."""
    try:
        return bool(torch.cpu.get_capabilities().get(capability))
    except (AttributeError, TypeError):  # the call is gone or has changed
        return False


def cpu_has_bf16() -> bool:
    """Return whether the processor multiplies in bf16."""
    return cpu_has("avx512_bf16")
