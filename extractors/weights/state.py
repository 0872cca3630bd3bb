"""Reading checkpoints without running their code, and loading them strictly."""

import argparse
import itertools
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import load_file

from framebank.errors import FramebankError
from framebank.extractors.linear.layers import Affine

State = dict[str, torch.Tensor]
Module = TypeVar("Module", bound=torch.nn.Module)

# The keys under which training frameworks keep the tensors.
_CONTAINERS = ("model", "module", "state_dict", "model_state", "model_state_dict")


def read_file(path: Path) -> dict[str, Any]:
    """Return a checkpoint file's content, memory-mapped where the format allows, so unused tensors are never read."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        # Training scripts save their options beside the weights. A Namespace is only data.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except pickle.UnpicklingError as error:
        raise FramebankError(f"{path}: is not a checkpoint of plain tensors, and nothing else is unpickled") from error
    except Exception as error:  # a damaged file fails in any layer of either reader
        raise FramebankError(f"{path}: cannot be read as a checkpoint: {str(error)[:200]}") from error


def read_state(paths: Sequence[Path]) -> State:
    """Return the tensors of one or more shards by name, without the wrappers that training put around them."""
    state: State = {}
    for path in paths:
        content = read_file(path)
        content = next((content[key] for key in _CONTAINERS if isinstance(content.get(key), dict)), content)
        state |= {name.removeprefix("module."): tensor for name, tensor in content.items()}
    return state


def renamed(state: State, rules: Iterable[tuple[str, str]], discard: str = "$^") -> State:
    """Return the state without the tensors whose names match `discard`, and with the others renamed.

    Each rule is a regular expression and its replacement, and the rules are applied in order.
    """
    state = {name: tensor for name, tensor in state.items() if not re.search(discard, name)}
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def take(state: State, prefix: str) -> State:
    """Remove the tensors under a prefix, and return them without it."""
    return {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}


def count_of(state: State, prefix: str) -> int:
    """Return how many numbered blocks lie under a prefix, as in `layers.0.`, `layers.1.`."""
    return len({name.removeprefix(prefix).partition(".")[0] for name in state if name.startswith(prefix)})


def check_nothing_left(state: State) -> None:
    """Raise ValueError if the state still holds a tensor, which then belongs to no layer of the model."""
    if state:
        raise ValueError(f"the tensor {min(state)} is unexpected")


class TensorReader:
    """Hands out a checkpoint's tensors in fp32, each once, so that unread ones can be reported."""

    def __init__(self, state: State) -> None:
        self._unread = state

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._unread.pop(name).float()

    def affine(self, name: str) -> Affine:
        """Read the weight and bias of the layer with this name."""
        return Affine(self[f"{name}.weight"], self[f"{name}.bias"])

    def qkv(self, name: str) -> Affine:
        """Read the joined projections of the attention with this name. BEiT's and EVA's have no bias for keys."""
        if f"{name}.q_bias" not in self:
            return self.affine(f"{name}.qkv")
        query, value = self[f"{name}.q_bias"], self[f"{name}.v_bias"]
        return Affine(self[f"{name}.qkv.weight"], torch.cat([query, torch.zeros_like(query), value]))

    def check_all_read(self) -> None:
        """Raise ValueError if the checkpoint has a tensor that was never read."""
        check_nothing_left(self._unread)


def built(make_module: Callable[[], Module], state: State) -> Module:
    """Build a module for inference from exactly these tensors. No weight is ever initialised at random."""
    with torch.device("meta"):
        module = make_module()
    # Some checkpoints lack BatchNorm's step counters, which inference never reads.
    counters = {name: torch.tensor(0) for name in module.state_dict() if name.endswith("num_batches_tracked")}
    missing, unexpected = module.load_state_dict(counters | state, strict=False, assign=True)
    if missing:
        raise ValueError(f"the tensor {missing[0]} is missing")
    check_nothing_left({name: state[name] for name in unexpected})
    _fill_derived_buffers(module)
    return module.eval().requires_grad_(False)


def _fill_derived_buffers(module: torch.nn.Module) -> None:
    """Compute the buffers that checkpoints leave out because they follow from the architecture."""
    for submodule in module.modules():
        for name, buffer in list(submodule.named_buffers(recurse=False)):
            if buffer.is_meta:
                setattr(submodule, name, torch.empty_like(buffer, device="cpu"))
                if name == "position_ids":
                    submodule.get_buffer(name).copy_(torch.arange(buffer.shape[-1]))
                elif name in ("token_type_ids", "k_bias"):
                    submodule.get_buffer(name).zero_()
                else:
                    submodule.init_non_persistent_buffers()  # type: ignore[operator]
    assert not any(tensor.is_meta for tensor in itertools.chain(module.parameters(), module.buffers()))


def linear_from(state: State, prefix: str) -> torch.nn.Linear:
    """Remove a linear layer's tensors from the state, and return the layer."""
    tensors = take(state, f"{prefix}.")
    if "weight" not in tensors:
        raise ValueError(f"the tensor {prefix}.weight is missing")
    weight = tensors["weight"]
    return built(lambda: torch.nn.Linear(in_features=weight.shape[1], out_features=len(weight)), tensors)
