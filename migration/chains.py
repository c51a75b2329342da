"""Finds conflicts between the patches on one model, where the last WinnowAttention decides sparsity."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from .rewrite import NodeRewrite
from .rules.target import TITLE, WINNOW

Edges = list[tuple[Hashable, Hashable]]


def resolve_chains(document: Any, rewrites: dict[Any, NodeRewrite]) -> None:
    """Bypass the dense patches that would undo a sparse one, and remark on the other clashes."""
    forwards = list(document.model_edges())
    backwards = [(target, origin) for origin, target in forwards]
    running = {node: rewrite for node, rewrite in rewrites.items() if node.runs}
    present = [node for node in document.nodes if node.type == WINNOW]
    sparse = [node for node, rewrite in running.items() if rewrite.is_sparse]
    quantised = [node for node, rewrite in running.items() if rewrite.values["precision"] != "16-bit"]

    sparse += [node for node in present if node.sparsity]
    after_sparse, before_sparse = _reached(sparse, forwards), _reached(sparse, backwards)
    before_dense = _reached([node for node in present if not node.sparsity], backwards)
    after_quantised = _reached(quantised, forwards)
    for node, rewrite in running.items():
        rewrite.before_sparse = node.key in before_sparse
        if rewrite.is_sparse:
            if node.key in before_dense:
                rewrite.remarks.append(f"A later {TITLE} switches its sparsity off: bypass that one")
        elif node.key in after_sparse and rewrite.known_node.loader is None:
            rewrite.bypassed = True
        elif (
            node.key in after_quantised and rewrite.values["precision"] == "16-bit" and not rewrite.conversion.disabled
        ):
            rewrite.remarks.append(f"An earlier {TITLE} still makes attention 8-bit: bypass that one")


def _reached(starts: Iterable[Any], edges: Edges) -> set[Hashable]:
    """The keys of the nodes that `edges` lead to, starting from each of `starts` that is not bypassed or muted."""
    following = defaultdict(list)
    for origin, target in edges:
        following[origin].append(target)
    reached: set[Hashable] = set()
    pending = [node.key for node in starts if node.runs]
    while pending:
        targets = following.pop(pending.pop(), [])
        reached.update(targets)
        pending += targets
    return reached
