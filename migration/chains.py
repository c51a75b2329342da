"""Finds conflicts between the patches on one model, where the last WinnowAttention decides sparsity."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from .rewrite import NodeRewrite
from .rules.saved import Unconvertible
from .rules.target import TITLE, WINNOW

Edges = list[tuple[Hashable, Hashable]]


def resolve_chains(document: Any, rewrites: dict[Any, NodeRewrite]) -> dict[Any, Unconvertible]:
    """Bypass the dense patches that would undo a sparse one, and remark on the other clashes.

    Returns the nodes that must be left, since only some of their uses would have to be bypassed.
    """
    forwards = list(document.model_edges())
    backwards = [(target, origin) for origin, target in forwards]
    running = {
        node: {(use, node.id): rewrite.variants[use] for use in document.uses_that_run(node)}
        for node, rewrite in rewrites.items()
    }
    variants = {key: variant for uses in running.values() for key, variant in uses.items()}
    present = {
        (use, node.id): document.is_sparse(node, use)
        for node in document.nodes
        if node.type == WINNOW
        for use in document.uses_that_run(node)
    }
    sparse = {key for key, variant in variants.items() if variant.values["sparsity"]}
    quantised = {key for key, variant in variants.items() if variant.values["precision"] != "16-bit"}
    every_sparse = [*sparse, *filter(present.get, present)]
    after_sparse, before_sparse = _reached(every_sparse, forwards), _reached(every_sparse, backwards)
    before_dense = _reached([key for key in present if not present[key]], backwards)
    after_quantised = _reached(quantised, forwards)

    left = {}
    for node, uses in running.items():
        rewrite, dense = rewrites[node], [key for key in uses if key not in sparse]
        rewrite.before_sparse = any(key in before_sparse for key in dense)
        undoing = {key for key in dense if key in after_sparse and rewrite.known_node.loader is None}
        if undoing and any(key not in undoing and not variant.conversion.disabled for key, variant in uses.items()):
            left[node] = Unconvertible(
                f"in some uses of its subgraph it would switch off the sparsity of an earlier {TITLE}, and the others "
                f"need it. Bypass it, and give those a {TITLE} of their own"
            )
        elif undoing:
            rewrite.bypassed = True
        elif any(key in sparse and key in before_dense for key in uses):
            rewrite.remarks.append(f"A later {TITLE} switches its sparsity off: bypass that one")
        elif any(
            key in after_quantised and key not in quantised and not uses[key].conversion.disabled for key in dense
        ):
            rewrite.remarks.append(f"An earlier {TITLE} still makes attention 8-bit: bypass that one")
    return left


def _reached(starts: Iterable[Hashable], edges: Edges) -> set[Hashable]:
    """The keys that `edges` lead to from `starts`. A node's key is its use and its id."""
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
