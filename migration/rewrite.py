"""Decides what one old node becomes, whichever format it is saved in. Nothing here edits a workflow."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from .rules.conversion import Conversion
from .rules.loaders import beyond_core, core_inputs
from .rules.saved import Linked, SavedValues, Unconvertible
from .rules.table import PROMOTED_AS, KnownNode
from .rules.target import DEFAULTS, TITLE
from .text import one_line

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
    """What an input gets over a link, or from a promoted widget."""

    values: Mapping[Any, Any] = field(default_factory=dict)  # in each use of the node. Empty if computed at run time
    rewritable: bool = False  # they sit in promoted widgets that serve nothing else
    lost: bool = False  # a frontend that lacked the old node has dropped them


@dataclass(eq=False)
class Variant:
    """The old node converted with the values that it has in some of its uses."""

    old: SavedValues
    outputs_used: int
    conversion: Conversion
    values: dict[str, Any]  # of WinnowAttention, and of a core loader. Some may be Linked
    kept_for: list[str]  # the features for which an old loader stays


@dataclass
class NodeRewrite:
    known_node: KnownNode
    variants: dict[Any, Variant]  # by use: a node in a subgraph has one for each instance
    kept_for: list[str]
    values: dict[str, Any]  # for the new nodes' own widgets
    rewired: dict[str, str] = field(default_factory=dict)  # old input -> the new one that takes its link
    recoded: dict[str, dict[Any, Any]] = field(default_factory=dict)  # old input -> its promoted values, old to new
    promoted: list[str] = field(default_factory=list)  # new inputs that differ by use, with no old one to follow
    cut: list[str] = field(default_factory=list)  # old inputs whose links go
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
    def distinct(self) -> list[Variant]:
        return list(dict.fromkeys(self.variants.values()))


class NothingToConvert(Unconvertible):
    """A loader that leaves attention alone."""


def check_outputs(known_node: KnownNode, outputs_used: int) -> None:
    if known_node.loader is None and outputs_used > 1:
        raise Unconvertible(f"a second output is in use, and {TITLE} has only the model")


def plan_rewrite(
    known_node: KnownNode,
    values: Mapping[str, Any],
    feeds: Mapping[str, Feed],
    outputs_used: int,
    uses: Collection[Any],
) -> NodeRewrite:
    """Convert the node with the values of each use, and find one wiring that serves them all."""
    if lost := [name for name, feed in feeds.items() if feed.lost]:
        raise lost_values(lost)
    values = {name: value for name, value in values.items() if value is not None}
    known = [name for name, feed in feeds.items() if feed.values]
    unknown = feeds.keys() - known
    cases = {use: tuple(feeds[name].values[use] for name in known) for use in uses}
    by_case = {
        case: convert_values(
            known_node, SavedValues(values | dict(zip(known, case, strict=True)), feeds, unknown), outputs_used
        )
        for case in dict.fromkeys(cases.values())
    }
    variants = list(by_case.values())
    if known_node.loader and all(variant.conversion.disabled for variant in variants):
        raise NothingToConvert(f"it leaves attention alone, so there is nothing to convert. It needs {known_node.pack}")

    kept_for = list(dict.fromkeys(feature for variant in variants for feature in variant.kept_for))
    rewrite = NodeRewrite(known_node, {use: by_case[case] for use, case in cases.items()}, kept_for, {})
    for new in DEFAULTS if kept_for else list(variants[0].values):
        if any(variant.values[new] != variants[0].values[new] for variant in variants):
            for variant in variants:  # a link cannot serve only some uses
                if isinstance(link := variant.values[new], Linked):
                    variant.values[new] = variant.old.get(link.name)
        value = variants[0].values[new]
        rewrite.values[new] = value
        if isinstance(value, Linked):
            rewrite.rewired[value.name] = new
            rewrite.values[new] = _under_link(value, new, values.get(value.name), feeds[value.name])
    for name, feed in feeds.items():
        if name not in rewrite.rewired and not (feed.rewritable and _recode(rewrite, name, values.get(name))):
            if not (known_node.loader and rewrite.kept_for) or name in known_node.loader.switch_off:
                rewrite.cut.append(name)

    if foreign := [one_line(name) for name in rewrite.cut if name in unknown and not known_node.has_input(str(name))]:
        raise Unconvertible(f"no known version of it has the linked input {', '.join(foreign)}")
    for new in rewrite.values:
        if new not in rewrite.rewired.values() and any(each.values[new] != rewrite.values[new] for each in variants):
            rewrite.promoted.append(new)
    return rewrite


def lost_values(names: list[str]) -> Unconvertible:
    return Unconvertible(
        f"ComfyUI dropped the value of {', '.join(map(one_line, names))} while the node was missing. "
        "Reopen the original file and convert that"
    )


def convert_values(known_node: KnownNode, old: SavedValues, outputs_used: int) -> Variant:
    conversion = known_node.rule(old)
    variant = Variant(old, outputs_used, conversion, DEFAULTS | conversion.inputs, [])
    if known_node.loader:
        variant.kept_for = beyond_core(known_node.loader, old, outputs_used)
        if not variant.kept_for:
            variant.values |= core_inputs(known_node.loader, old)
    return variant


def _under_link(link: Linked, new: str, own: Any, feed: Feed) -> Any:
    """The widget's value counts where an instance has none, or the node that feeds it is muted."""
    default = DEFAULTS.get(new, "")
    if link.value is None:
        return own if is_scalar(own) and isinstance(own, str) == isinstance(default, str) else default
    return own if own in feed.values.values() else link.value


def _recode(rewrite: NodeRewrite, name: str, own: Any) -> bool:
    """Keep `name` promoted as a new input, if its value alone decides that input's."""
    new = PROMOTED_AS.get(name)
    if new is None or new in rewrite.rewired.values():
        return False
    table: dict[Any, Any] = {}
    for variant in rewrite.distinct:
        value = variant.values[new]
        if isinstance(value, Linked) or table.setdefault(variant.old.values[name], value) != value:
            return False
    rewrite.rewired[name], rewrite.recoded[name] = new, table
    if is_scalar(own) and own in table:
        rewrite.values[new] = table[own]
    return True
