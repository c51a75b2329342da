"""Patches on one model. Of two WinnowAttention nodes the later decides sparsity, and both go before other packs'."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from .plan import Plan
from .target import WINNOW

Edges = list[tuple[Hashable, Hashable]]


def settle_chains(document: Any, plans: dict[Any, Plan], staying: list[Any]) -> None:
    """Bypass the dense patches that would undo a sparse one, and remark on the other clashes.

    `staying` are the patches of other packs that are not converted.
    """
    forwards = list(document.model_edges())
    backwards = [(target, origin) for origin, target in forwards]
    running = {node: plan for node, plan in plans.items() if node.runs}
    present = [node for node in document.nodes if node.type == WINNOW]
    sparse = [node for node, plan in running.items() if plan.is_sparse]
    quantised = [node for node, plan in running.items() if plan.values["precision"] != "16-bit"]

    after_sparse = _reached([*sparse, *(node for node in present if node.sparsity)], forwards)
    before_dense = _reached([node for node in present if not node.sparsity], backwards)
    after_quantised = _reached(quantised, forwards)
    with_staying = _reached(staying, forwards) | _reached(staying, backwards)
    for node, plan in running.items():
        if plan.is_sparse:
            if node.key in before_dense:
                plan.remarks.append(f"A later {WINNOW} switches its sparsity off: bypass that one")
        elif node.key in after_sparse and plan.entry.loader is None:
            plan.bypassed = True
        elif node.key in with_staying and plan.values["precision"] in ("int8", "fp8"):
            plan.remarks.append("It takes the calls of another pack's patch on this model, unless precision is auto")
        elif node.key in after_quantised and plan.values["precision"] == "16-bit" and not plan.recipe.idle:
            plan.remarks.append(f"An earlier {WINNOW} still quantises attention: bypass that one")


def _reached(starts: Iterable[Any], edges: Edges) -> set[Hashable]:
    """The keys that one or more edges lead to from those of `starts` that run."""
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
