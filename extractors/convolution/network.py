"""Moving a convolutional network to the kernel, whichever library defines it.

torch.fx records the network's graph. Each convolution in it is then joined with the batch norm, the sum with a residual
and the activation that follow it. All else stays as it is, so each model keeps its one definition.
"""

import logging
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from framebank.extractors.base import Extractor
from framebank.extractors.convolution import layers
from framebank.extractors.convolution.layers import BatchNorm, Convolution, KernelLayer, MaxPool, TorchPool
from framebank.extractors.convolution.memory import Recycler
from framebank.extractors.linear.int16 import NOT_BUILT
from framebank.extractors.linear.layers import Activation, Affine
from framebank.extractors.linear.precision import linear_layer

log = logging.getLogger("framebank")

# Ten times stricter than the cosine of 0.999 that rows must reach, since the check sees only one picture.
_MIN_COSINE = 0.9999
_ACTIVATIONS: dict[object, Activation] = {
    **dict.fromkeys((nn.ReLU, F.relu, "relu", "relu_"), "relu"),
    **dict.fromkeys((nn.SiLU, F.silu), "silu"),
    **dict.fromkeys((nn.GELU, F.gelu), "gelu"),
}
_SUMS = (operator.add, "add", "add_")


def in_int16(model: Extractor, network: nn.Module, example: torch.Tensor) -> nn.Module | None:
    """Return a network that gives this one's outputs by the kernel. `example` is a batch of normalised pixels.

    Return None if the model's precision is another, the network cannot be traced, or the two disagree on the example.
    """
    name = model.checkpoint.card.name
    if model.precision != "int16":
        return None
    if layers.kernel is None:
        model.notices.append(f"{name}'s convolutions run in fp32, at about half the speed: {NOT_BUILT}")
        return None
    with torch.no_grad():
        try:
            fused = _Fusion(network.float()).result()
            outputs = fused(example)
        except Exception as error:  # a model's code may do anything with the tracer's stand-ins for tensors
            log.debug("the convolutions of %s stay in fp32: %s", name, error)
            return None
        if not torch.cosine_similarity(outputs.flatten(1), network(example).flatten(1)).min() >= _MIN_COSINE:
            model.notices.append(f"{name}'s convolutions run in fp32, since int16 differs too much")
            return None
    return fused


class _Tracer(fx.Tracer):
    """torch's tracer replaces methods of all modules while it runs. This one lets other threads' modules pass."""

    _one_at_a_time = threading.Lock()

    def graph_of(self, network: nn.Module) -> fx.Graph:
        with self._one_at_a_time:
            self._thread = threading.current_thread()
            return self.trace(network)

    def call_module(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_traced = threading.current_thread() is self._thread
        return super().call_module(module, forward, args, kwargs) if is_traced else forward(*args, **kwargs)

    def getattr(self, name: str, value: Any, proxies: dict[str, Any]) -> Any:
        return super().getattr(name, value, proxies) if threading.current_thread() is self._thread else value

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """Also keep whole timm's modules that cannot be traced, and its batch norms that hold their activation."""
        is_whole = isinstance(module, BatchNorm | nn.Conv2d | nn.LayerNorm | nn.GroupNorm | nn.MaxPool2d | nn.AvgPool2d)
        return is_whole or super().is_leaf_module(module, name)


class _Linear(nn.Module):
    """A linear layer and an activation in int16, as in the blocks of ConvNeXt."""

    def __init__(self, layer: nn.Linear, activation: Activation) -> None:
        super().__init__()
        bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias.detach()
        self.forward = linear_layer(Affine(layer.weight.detach(), bias), "int16", bias.device, activation=activation)


class _Fusion:
    """A network's graph, whose layers are replaced one by one."""

    def __init__(self, network: nn.Module) -> None:
        self._network = fx.GraphModule(network, _Tracer().graph_of(network))
        self._graph = self._network.graph

    def result(self) -> nn.Module:
        for node in self._graph.nodes:
            if type(self._module(node)) in (nn.Identity, nn.Dropout):
                self._remove(node, node.args[0])
        recycler = Recycler()
        for node in self._graph.nodes:
            layer = self._module(node)
            if type(layer) is nn.Linear:
                self._replace(node, _Linear(layer, self._take_activation(node)))
            elif layers.can_replace(layer):
                replacement = MaxPool(layer) if isinstance(layer, TorchPool) else self._convolution(node)
                replacement.recycler = recycler
                self._replace(node, replacement)
        # A new module holds only the layers that are still called, so the others' weights can be freed.
        return fx.GraphModule(self._network, self._graph)

    def _convolution(self, node: fx.Node) -> Convolution:
        layer = self._module(node)
        assert isinstance(layer, layers.TorchConvolution)
        convolution = Convolution(layer, self._take_norm(node))
        if residual := self._take_residual(node):
            node.args = (*node.args, residual)
            # No view of it can be in use if it only ever passed between the kernel's layers.
            others = [residual, *(user for user in residual.users if user is not node)]
            convolution.overwrites_residual = residual is not node.args[0] and all(
                other < node and isinstance(self._module(other), KernelLayer) for other in others
            )
        convolution.activation = self._take_activation(node)
        return convolution

    def _take_norm(self, node: fx.Node) -> BatchNorm | None:
        """Remove the batch norm that follows a node, and return it."""
        norm = self._module(user := _only_user(node))
        if not user or not isinstance(norm, BatchNorm) or not (norm.affine and norm.track_running_stats):
            return None
        if type(norm) in (nn.BatchNorm2d, nn.BatchNorm3d):
            self._remove(user, node)
        elif type(norm).__name__ != "BatchNormAct2d":
            return None
        elif type(norm.act) is nn.Identity:
            self._remove(user, node)
        else:
            user.target = f"{user.target}.act"
        return norm

    def _take_residual(self, node: fx.Node) -> fx.Node | None:
        """Remove the sum that follows a node, if its other term is computed earlier, and return that term."""
        user = _only_user(node)
        if not user or user.op == "call_module" or user.target not in _SUMS or user.kwargs:
            return None
        other = user.args[0] if user.args[1] is node else user.args[1]
        if not isinstance(other, fx.Node) or not other < node:
            return None
        self._remove(user, node)
        return other

    def _take_activation(self, node: fx.Node) -> Activation:
        """Remove the activation that follows a node, if the kernel has it, and return it."""
        if not (user := _only_user(node)):
            return "none"
        module = self._module(user)
        activation = _ACTIVATIONS.get(user.target if module is None else type(module), "none")
        if activation != "none":
            self._remove(user, node)
        is_tanh = "tanh" in (getattr(module, "approximate", None), user.kwargs.get("approximate"))
        return "gelu_tanh" if activation == "gelu" and is_tanh else activation

    def _module(self, node: fx.Node | None) -> nn.Module | None:
        return self._network.get_submodule(str(node.target)) if node and node.op == "call_module" else None

    def _remove(self, node: fx.Node, source: fx.Node) -> None:
        node.replace_all_uses_with(source)
        self._graph.erase_node(node)

    def _replace(self, node: fx.Node, layer: nn.Module) -> None:
        node.target = f"kernel_{node.name}"
        self._network.add_module(node.target, layer)


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None
