"""Decides what one old node becomes, whichever format it is saved in. Nothing here edits a workflow."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .rules.conversion import Conversion
from .rules.loaders import beyond_core, core_inputs
from .rules.saved import Linked, SavedValues, Unconvertible
from .rules.table import PROMOTED_AS, KnownNode
from .rules.target import DEFAULTS, TITLE
from .text import one_line

MAX_VARIANTS = 256  # combinations of values that the instances of a subgraph give one node
# These nodes only hold a value, which can therefore be read through a link.
PRIMITIVES = (
    "PrimitiveNode",
    "PrimitiveBoolean",
    "PrimitiveInt",
    "PrimitiveFloat",
    "PrimitiveString",
    "PrimitiveStringMultiline",
    "BOOLConstant",
    "INTConstant",
    "FloatConstant",
    "StringConstant",
)


def is_scalar(value: Any) -> bool:
    return isinstance(value, (str, int, float))


@dataclass(frozen=True)
class Feed:
    """The values that an input gets over a link, or from a promoted widget."""

    values: tuple[Any, ...] = ()  # several if instances of a subgraph differ; none if computed at run time
    rewritable: bool = False  # they sit in promoted widgets that serve nothing else
    shared: bool = False  # they sit in promoted widgets that serve other nodes too
    lost: bool = False  # a frontend that lacked the old node has dropped them


@dataclass
class NodeRewrite:
    known_node: KnownNode
    conversion: Conversion
    kept_for: list[str]  # the features for which an old loader stays
    values: dict[str, Any]  # of WinnowAttention, and of a core loader
    rewired: dict[str, str] = field(default_factory=dict)  # old input -> the new one that takes its link
    recoded: dict[str, dict[Any, Any]] = field(default_factory=dict)  # old input -> its promoted values, old to new
    cut: list[str] = field(default_factory=list)  # old inputs whose links go
    densities: list[Any] = field(default_factory=list)  # one for each combination of fed values
    remarks: list[str] = field(default_factory=list)
    bypassed: bool = False
    before_sparse: bool = False  # a later node on the same model decides sparsity

    @property
    def inputs(self) -> dict[str, Any]:
        return {name: self.values[name] for name in DEFAULTS}

    @property
    def loader_inputs(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name not in DEFAULTS}

    @property
    def is_sparse(self) -> bool:
        return bool(self.values["sparsity"]) or "sparsity" in self.rewired.values()


class NothingToConvert(Unconvertible):
    """A loader that leaves attention alone."""


def check_outputs(known_node: KnownNode, outputs_used: int) -> None:
    if known_node.loader is None and outputs_used > 1:
        raise Unconvertible(f"a second output is in use, and {TITLE} has only the model")


def plan_rewrite(
    known_node: KnownNode, values: Mapping[str, Any], feeds: Mapping[str, Feed], outputs_used: int
) -> NodeRewrite:
    """Convert the node once for each combination of fed values, and find one wiring that serves them all."""
    if lost := [one_line(name) for name, feed in feeds.items() if feed.lost]:
        raise Unconvertible(
            f"ComfyUI dropped the value of {', '.join(lost)} while the node was missing. Reopen the original file "
            "and convert that. If you no longer have it, disconnect that input, to use the node's own saved value"
        )
    known = {name: feed.values for name, feed in feeds.items() if feed.values}
    if math.prod(map(len, known.values())) > MAX_VARIANTS:
        raise Unconvertible(f"the instances of its subgraph give it over {MAX_VARIANTS} combinations of values")
    values = {name: value for name, value in values.items() if value is not None}
    cases = [dict(zip(known, case, strict=True)) for case in itertools.product(*known.values())]
    unknown = feeds.keys() - known.keys()
    variants = [_variant(known_node, SavedValues(values | case, feeds, unknown), outputs_used) for case in cases]
    if known_node.loader and all(variant.conversion.disabled for variant in variants):
        raise NothingToConvert(f"it leaves attention alone, so there is nothing to convert. It needs {known_node.pack}")

    conversions = [variant.conversion for variant in variants]
    conversion = Conversion(
        conversions[0].inputs,
        tuple(dict.fromkeys(package for conversion in conversions for package in conversion.needs)),
        list(dict.fromkeys(difference for conversion in conversions for difference in conversion.differences)),
        all(conversion.disabled for conversion in conversions),
    )
    rewrite = NodeRewrite(known_node, conversion, variants[0].kept_for, dict(variants[0].values))
    rewrite.densities = [variant.values["density"] for variant in variants if not variant.conversion.disabled]
    for new, value in variants[0].values.items():
        if isinstance(value, Linked):
            rewrite.rewired[value.name] = new
            rewrite.values[new] = DEFAULTS.get(new, values.get(value.name, "")) if value.value is None else value.value
    for name, feed in feeds.items():
        if name not in rewrite.rewired and not (feed.rewritable and _recode(rewrite, name, cases, variants)):
            if not (known_node.loader and rewrite.kept_for) or name in known_node.loader.switch_off:
                rewrite.cut.append(name)

    if foreign := [one_line(name) for name in rewrite.cut if name in unknown and not known_node.has_input(str(name))]:
        raise Unconvertible(f"no known version of it has the linked input {', '.join(foreign)}")
    recoded = {rewrite.rewired[name] for name in rewrite.recoded}
    fixed = [{new: value for new, value in variant.values.items() if new not in recoded} for variant in variants]
    # Cutting a shared link can leave one reader, which a second migration would convert. Refuse, to be idempotent.
    contested = any(name in PROMOTED_AS and len(known.get(name, ())) > 1 and feeds[name].shared for name in rewrite.cut)
    if contested or any(other != fixed[0] for other in fixed):
        varying = ", ".join(one_line(name) for name, fed in known.items() if len(fed) > 1)
        raise Unconvertible(
            f"the instances of its subgraph differ in {varying}, in a way that no promoted input of {TITLE} "
            "can follow. Give them the same value, or unpack them, and try again"
        )
    return rewrite


def _variant(known_node: KnownNode, old: SavedValues, outputs_used: int) -> NodeRewrite:
    conversion = known_node.rule(old)
    rewrite = NodeRewrite(known_node, conversion, [], DEFAULTS | conversion.inputs)
    if known_node.loader:
        rewrite.kept_for = beyond_core(known_node.loader, old, outputs_used)
        if not rewrite.kept_for:
            rewrite.values |= core_inputs(known_node.loader, old)
    return rewrite


def _recode(rewrite: NodeRewrite, name: str, cases: list[dict[str, Any]], variants: list[NodeRewrite]) -> bool:
    """Keep `name` promoted as a new input, if its value alone decides that input's."""
    new = PROMOTED_AS.get(name)
    if new is None or new in rewrite.rewired.values():
        return False
    table: dict[Any, Any] = {}
    for case, variant in zip(cases, variants, strict=True):
        value = variant.values[new]
        if isinstance(value, Linked) or table.setdefault(case[name], value) != value:
            return False
    rewrite.rewired[name], rewrite.recoded[name] = new, table
    return True
