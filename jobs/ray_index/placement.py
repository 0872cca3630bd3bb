"""Assigning an index's sub-indexes to nodes by their memory."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from framebank.errors import FramebankError

WITHOUT_GPUS = {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}
"""The runtime environment of what reserves no GPU. Ray would show it all, though it has promised them to others."""


class SubindexUnavailable(FramebankError):
    """Some sub-indexes are on no node, so there is no answer. A later query tries to load them again."""


class Node(NamedTuple):
    """A machine of the cluster, with the memory and the cores that its Ray was given."""

    id: str
    address: str
    memory_bytes: int
    cores: int


def assigned(
    subindex_bytes: Mapping[str, int], nodes: Sequence[Node], used_bytes: Mapping[Node, int]
) -> dict[Node, list[str]] | None:
    """Assign sub-indexes to nodes, so that all fill about the same share of their memory. None if they do not fit."""
    used, by_node = Counter(used_bytes), defaultdict(list)
    for subindex, size in sorted(subindex_bytes.items(), key=lambda item: -item[1]):
        with_room = [node for node in nodes if used[node] + size <= node.memory_bytes]
        if not with_room:
            return None
        emptiest = min(with_room, key=lambda node: (used[node] + size) / node.memory_bytes)
        used[emptiest] += size
        by_node[emptiest].append(subindex)
    return dict(by_node)
