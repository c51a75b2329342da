"""Follows a model downstream. The later of two WinnowAttention nodes decides sparsity, so order matters."""

from collections import defaultdict
from collections.abc import Hashable, Iterable


def downstream(starts: Iterable[Hashable], edges: Iterable[tuple[Hashable, Hashable]]) -> set[Hashable]:
    """Everything that one or more edges lead to from `starts`."""
    following = defaultdict(list)
    for origin, target in edges:
        following[origin].append(target)
    reached: set[Hashable] = set()
    pending = list(starts)
    while pending:
        targets = following.pop(pending.pop(), [])
        reached.update(targets)
        pending += targets
    return reached
