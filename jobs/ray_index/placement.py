"""Dealing an index's parts to nodes by their memory."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from framebank.errors import FramebankError


class PartsUnavailable(FramebankError):
    """Some parts of an index are on no node, so there is no answer. A later query tries to load them again."""


class Node(NamedTuple):
    """A machine of the cluster, with the memory and the cores that its Ray was given."""

    id: str
    address: str
    memory_bytes: int
    cores: int


def placed(
    part_bytes: Mapping[str, int], nodes: Sequence[Node], used_bytes: Mapping[Node, int]
) -> dict[Node, list[str]] | None:
    """Deal parts to nodes so that all fill about the same share of their memory. Return None if they do not fit."""
    used, parts_of_node = Counter(used_bytes), defaultdict(list)
    for part, size in sorted(part_bytes.items(), key=lambda item: -item[1]):
        with_room = [node for node in nodes if used[node] + size <= node.memory_bytes]
        if not with_room:
            return None
        emptiest = min(with_room, key=lambda node: (used[node] + size) / node.memory_bytes)
        used[emptiest] += size
        parts_of_node[emptiest].append(part)
    return dict(parts_of_node)
